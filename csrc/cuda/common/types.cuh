// Scalar types and their conversions. The kernels include no toolkit header, so NVRTC alone builds them.
#pragma once

#define DEVICE __device__ __forceinline__

namespace bnb {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// An array passed to a kernel by value.
template <typename T, int kCount>
struct Array {
  T items[kCount];
  DEVICE const T& operator[](int i) const { return items[i]; }
};

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;

DEVICE f32 widen(f32 x) { return x; }
DEVICE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE f32 widen(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// Rounds to nearest, ties to even.
template <typename T>
DEVICE T narrow(f32 x) {
  if constexpr (kSame<T, f32>) {
    return x;
  } else if constexpr (kSame<T, f16>) {
    T y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  } else {
    T y;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return y;
  }
}

// Two 16-bit values in one word, `low` at the lower address.
template <typename T>
DEVICE u32 narrow_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
#endif
}

template <typename T>
DEVICE void widen_pair(u32 pair, f32& low, f32& high) {
  low = widen(T{u16(pair)});
  high = kSame<T, bf16> ? __uint_as_float(pair & 0xffff0000u) : widen(T{u16(pair >> 16)});
}

// The bits of |x|. They order as the magnitudes do, with NaN on top, so an integer maximum keeps a NaN.
DEVICE u32 magnitude_bits(f32 x) { return __float_as_uint(x) & 0x7fffffffu; }

}  // namespace bnb
