// The operands that all kernels of the 4-bit product share: out[m, n] = x[m, k] * W[experts, n, k]^T + bias.
// The weight's `custom_codebook`, unless null, replaces a kernel's `codebook`. For `starts`, see token_tile.cuh.
#pragma once

#include "common/bias.cuh"
#include "common/scales.cuh"
#include "matmul4/token_tile.cuh"

namespace bnb {

using table::Product;
using table::Weight;

}  // namespace bnb
