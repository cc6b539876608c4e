"""LLM.int8 on an NVIDIA GPU."""
