"""Optimizer steps on an NVIDIA GPU."""
