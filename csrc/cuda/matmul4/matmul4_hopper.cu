// The tensor-core 4-bit product for sm_90a. See matmul4_tile.cuh and matmul4_ring.cuh for its contract.
#include "matmul4/matmul4_mma.cuh"
#include "matmul4/matmul4_ring.cuh"
#include "matmul4/matmul4_wgmma.cuh"

namespace bnb {

template <typename T, int kTokens, int kGranule, int kWarpRows>
DEVICE void matmul4_tma(const TensorMap& x, const TensorMap& packed, const Product<T>& p,
                        const Array<f32, 16>& codebook, f32 gain, f32* partials, const Geometry& g) {
  multiply_tile<MmaMultiplier>(Tile<T, kTokens, kGranule, kWarpRows, 1>{p, codebook, gain, partials, g}, x, packed);
}

template <typename T, int kTokens, int kGranule, int kWarpRows>
DEVICE void matmul4_wgmma(const TensorMap& x, const TensorMap& packed, const Product<T>& p,
                          const Array<f32, 16>& codebook, f32 gain, f32* partials, const Geometry& g) {
  multiply_tile<WgmmaMultiplier>(Tile<T, kTokens, kGranule, kWarpRows, 4>{p, codebook, gain, partials, g}, x, packed);
}

}  // namespace bnb
