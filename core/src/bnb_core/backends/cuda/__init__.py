"""Kernel launchers. They trust their arguments, which `bnb_core.ops` has checked."""
