"""Compiles the kernel table with NVRTC and packs the result into a plugin."""
