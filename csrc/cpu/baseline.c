// The part that any CPU of the platform can run: it tells which levels may be called.
#include "table.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool all(u32 word, u32 bits) { return (word & bits) == bits; }

EXPORT i32 bnb_features(void) {
  u32 a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
  // The registers that the operating system saves between threads.
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!all(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !all(b, bit_AVX2)) return 0;
  const bool avx512 =
      all(saved, 0xe0) && all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) && all(c, bit_AVX512VNNI);
  const bool amx = avx512 && all(saved, 3 << 17) && all(d, 1 << 22);
  return 1 << FEATURE_AVX2 | avx512 << FEATURE_AVX512 | amx << FEATURE_AMX;
}
#else
EXPORT i32 bnb_features(void) { return 1 << FEATURE_NEON; }
#endif

// Compilers call these two even in a library that links to nothing.
typedef u8 __attribute__((vector_size(16), aligned(1))) Chunk;

void* memcpy(void* restrict to, const void* restrict from, __SIZE_TYPE__ count) {
  u64 i = 0;
  for (; i + sizeof(Chunk) <= count; i += sizeof(Chunk)) *(Chunk*)((u8*)to + i) = *(const Chunk*)((const u8*)from + i);
  for (; i < count; ++i) ((u8*)to)[i] = ((const u8*)from)[i];
  return to;
}

void* memset(void* to, int value, __SIZE_TYPE__ count) {
  u64 i = 0;
  for (; i + sizeof(Chunk) <= count; i += sizeof(Chunk)) *(Chunk*)((u8*)to + i) = (u8)value + (Chunk){0};
  for (; i < count; ++i) ((u8*)to)[i] = value;
  return to;
}

#ifdef _WIN32
// Windows calls this when it loads the library. The compiler asks for the variable wherever floats are used.
int DllMainCRTStartup(void* module, u32 reason, void* reserved) { return 1; }
int _fltused;
#endif
