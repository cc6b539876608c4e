"""Quantizes to 4 bits so that a model's results change least on inputs that the user gives."""
