"""The 4-bit product on int8 tensor cores."""
