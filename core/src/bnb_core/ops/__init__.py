"""Operators: each checks its arguments, then runs a kernel or the reference.

Importing a module of this package registers its operators as `torch.ops.bnb_core.*`.
"""
