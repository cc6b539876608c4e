"""Loads and launches the kernels of a plugin."""
