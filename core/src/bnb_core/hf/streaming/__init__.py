"""Quantizes and measures checkpoints with only a block or two in memory."""
