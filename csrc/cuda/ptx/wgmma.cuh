// Hopper's asynchronous warpgroup products (sm_90a only).
#pragma once

#include "common/types.cuh"

// The accumulators of an instruction, as placeholders and as operands of an asm statement.
#define BNB_SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define BNB_SUMS_32 BNB_SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define BNB_SUMS_48 BNB_SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define BNB_SUMS_64 BNB_SUMS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define BNB_SUMS_80 BNB_SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define BNB_SUMS_96 BNB_SUMS_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define BNB_SUMS_112 BNB_SUMS_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define BNB_SUMS_128 BNB_SUMS_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BNB_BIND_4(kind, d, i) kind(d[i][0]), kind(d[i][1]), kind(d[i][2]), kind(d[i][3])
#define BNB_BIND_8(kind, d, i) BNB_BIND_4(kind, d, i), BNB_BIND_4(kind, d, i + 1)
#define BNB_BIND_16(kind, d, i) BNB_BIND_8(kind, d, i), BNB_BIND_8(kind, d, i + 2)
#define BNB_BIND_32(kind, d, i) BNB_BIND_16(kind, d, i), BNB_BIND_16(kind, d, i + 4)
#define BNB_BIND_48(kind, d, i) BNB_BIND_32(kind, d, i), BNB_BIND_16(kind, d, i + 8)
#define BNB_BIND_64(kind, d, i) BNB_BIND_48(kind, d, i), BNB_BIND_16(kind, d, i + 12)
#define BNB_BIND_80(kind, d, i) BNB_BIND_64(kind, d, i), BNB_BIND_16(kind, d, i + 16)
#define BNB_BIND_96(kind, d, i) BNB_BIND_80(kind, d, i), BNB_BIND_16(kind, d, i + 20)
#define BNB_BIND_112(kind, d, i) BNB_BIND_96(kind, d, i), BNB_BIND_16(kind, d, i + 24)
#define BNB_BIND_128(kind, d, i) BNB_BIND_112(kind, d, i), BNB_BIND_16(kind, d, i + 28)

namespace bnb {

// Describes rows of 128 bytes in shared memory, whose 16-byte chunks are swizzled by row % 8.
// The first row is 1024-byte aligned; `address` may lie up to 96 bytes into it.
DEVICE u64 describe_operand(u32 address) { return u64(0x40000040u) << 32 | (0x10000u | address >> 4 & 0x3fff); }

// Orders this warpgroup's writes to registers before the products that follow.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Waits for all products, and keeps the compiler from reading the sums any earlier.
template <typename Sum, int kTiles>
DEVICE void wait_for_sums(Sum (&sums)[kTiles][4]) {
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    if constexpr (kSame<Sum, i32>) {
      asm volatile("" : BNB_BIND_4("+r", sums, i)::"memory");
    } else {
      asm volatile("" : BNB_BIND_4("+f", sums, i)::"memory");
    }
  }
}

// sums (64 x 8 kTiles, fp32) += a (64x16, in registers) * b^T. Each warp holds 16 rows, laid out as for mma.
template <typename T, int kTiles>
DEVICE void wgmma_64xNx16(f32 (&sums)[kTiles][4], const u32 (&a)[4], u64 b) {
#define BNB_WGMMA(type, n, count, inputs)                                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" BNB_SUMS_##count "}, " inputs    \
                                                                                                     ", 1, 1, 1, 0;" \
               : BNB_BIND_##count("+f", sums, 0)                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define BNB_WGMMA_OF(type)                                    \
  if constexpr (kTiles == 4) {                                \
    BNB_WGMMA(type, 32, 16, "{%16,%17,%18,%19}, %20");        \
  } else if constexpr (kTiles == 8) {                         \
    BNB_WGMMA(type, 64, 32, "{%32,%33,%34,%35}, %36");        \
  } else if constexpr (kTiles == 12) {                        \
    BNB_WGMMA(type, 96, 48, "{%48,%49,%50,%51}, %52");        \
  } else if constexpr (kTiles == 16) {                        \
    BNB_WGMMA(type, 128, 64, "{%64,%65,%66,%67}, %68");       \
  } else if constexpr (kTiles == 20) {                        \
    BNB_WGMMA(type, 160, 80, "{%80,%81,%82,%83}, %84");       \
  } else if constexpr (kTiles == 24) {                        \
    BNB_WGMMA(type, 192, 96, "{%96,%97,%98,%99}, %100");      \
  } else if constexpr (kTiles == 28) {                        \
    BNB_WGMMA(type, 224, 112, "{%112,%113,%114,%115}, %116"); \
  } else {                                                    \
    static_assert(kTiles == 32);                              \
    BNB_WGMMA(type, 256, 128, "{%128,%129,%130,%131}, %132"); \
  }
  if constexpr (kSame<T, f16>) {
    BNB_WGMMA_OF("f16")
  } else {
    BNB_WGMMA_OF("bf16")
  }
#undef BNB_WGMMA_OF
#undef BNB_WGMMA
}

}  // namespace bnb
