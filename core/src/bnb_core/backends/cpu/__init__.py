"""Runs the kernels of the CPU plugin."""
