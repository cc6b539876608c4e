"""Whole models: finding their layers, quantizing them and explaining them."""
