"""Where other libraries and old pickles look for the products."""

from bnb_core.functional import MatMul4Bit, MatMul8bitLt, MatmulLtState, matmul, matmul_4bit

__all__ = ["MatMul4Bit", "MatMul8bitLt", "MatmulLtState", "matmul", "matmul_4bit"]
