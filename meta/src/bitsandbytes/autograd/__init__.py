"""The products that have gradients."""

from . import _functions as _functions
