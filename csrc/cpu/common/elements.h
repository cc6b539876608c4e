// Reads and writes tensors of float16, bfloat16 or float32 as floats. Writing rounds to nearest, ties to even.
#pragma once

#include "simd/simd.h"

INLINE i64 element_size(int dtype) { return dtype == DTYPE_FLOAT32 ? 4 : 2; }
INLINE void* element_at(const void* tensor, int dtype, i64 index) { return (u8*)tensor + index * element_size(dtype); }

INLINE Floats from_halves(Halves v, int dtype) {
  return dtype == DTYPE_FLOAT16 ? from_f16(v) : (Floats)(__builtin_convertvector(v, Uints) << 16);
}

// The nearest bfloat16 in the upper half of each lane.
INLINE Uints nearest_bf16(Floats v) {
  return (Uints)choose_ints(v == v, (Ints)((Uints)v + 0x7fff + ((Uints)v >> 16 & 1)), splat_int(0x7fc00000));
}

INLINE Halves to_halves(Floats v, int dtype) {
  return dtype == DTYPE_FLOAT16 ? to_f16(v) : __builtin_convertvector(nearest_bf16(v) >> 16, Halves);
}

// What writing and reading back would give.
INLINE Floats rounded_to(Floats v, int dtype) {
  if (dtype == DTYPE_FLOAT32) return v;
  return dtype == DTYPE_FLOAT16 ? from_f16(to_f16(v)) : (Floats)(nearest_bf16(v) & 0xffff0000);
}

INLINE Floats read_vector(const void* tensor, int dtype, i64 index) {
  if (dtype == DTYPE_FLOAT32) return load((const f32*)tensor + index);
  return from_halves(*(const Halves*)((const u16*)tensor + index), dtype);
}

INLINE void write_vector(void* tensor, int dtype, i64 index, Floats v) {
  if (dtype == DTYPE_FLOAT32) return store((f32*)tensor + index, v);
  *(Halves*)((u16*)tensor + index) = to_halves(v, dtype);
}

INLINE f32 read_one(const void* tensor, int dtype, i64 index) {
  if (dtype == DTYPE_FLOAT32) return ((const f32*)tensor)[index];
  return from_halves((Halves){((const u16*)tensor)[index]}, dtype)[0];
}

INLINE void write_one(void* tensor, int dtype, i64 index, f32 value) {
  if (dtype == DTYPE_FLOAT32) {
    ((f32*)tensor)[index] = value;
  } else {
    ((u16*)tensor)[index] = to_halves(splat(value), dtype)[0];
  }
}

// Runs a statement in which DTYPE is a constant, so that no loop in it branches on the dtype.
#define WITH_DTYPE(dtype, ...)            \
  if ((dtype) == DTYPE_FLOAT32) {         \
    enum { DTYPE = DTYPE_FLOAT32 };       \
    __VA_ARGS__;                          \
  } else if ((dtype) == DTYPE_BFLOAT16) { \
    enum { DTYPE = DTYPE_BFLOAT16 };      \
    __VA_ARGS__;                          \
  } else {                                \
    enum { DTYPE = DTYPE_FLOAT16 };       \
    __VA_ARGS__;                          \
  }

// Reads `count` elements from `first` on, and follows them with zeros up to `padded`, a multiple of LANES.
OUTLINE void read_floats(const void* tensor, int dtype, i64 first, i64 count, f32* out, i64 padded) {
  const i64 whole = count & -LANES;
  WITH_DTYPE(dtype, for (i64 i = 0; i < whole; i += LANES) store(out + i, read_vector(tensor, DTYPE, first + i)))
  for (i64 i = whole; i < padded; i += LANES) store(out + i, splat(0));
  for (i64 i = whole; i < count; ++i) out[i] = read_one(tensor, dtype, first + i);
}

OUTLINE void write_floats(void* tensor, int dtype, i64 first, i64 count, const f32* values) {
  const i64 whole = count & -LANES;
  WITH_DTYPE(dtype, for (i64 i = 0; i < whole; i += LANES) write_vector(tensor, DTYPE, first + i, load(values + i)))
  for (i64 i = whole; i < count; ++i) write_one(tensor, dtype, first + i, values[i]);
}
