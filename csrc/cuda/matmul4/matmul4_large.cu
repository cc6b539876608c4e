// The 4-bit product for many tokens on sm_90a: out = x * W^T + bias, or x * W + bias if kTransposed.
//
// Weights are decoded in registers as wgmma's A operand, and tokens are its wide side, so each decoded weight serves
// kTokens of them. kGroups warpgroups multiply, with kTiles tiles of 64 outputs each. A last warpgroup feeds them
// through a ring of slots. The CTAs of a cluster have the same tokens, and each fetches its share of them for all.
//
// Layout   x          a map of T[m, reduction], whose box is 128 bytes of kTokens >> cluster_shift rows
//          packed     a map of u8[experts * n, k / 2], whose box is a stage of one CTA (large_operands.cuh)
//          out        T[m, outputs], 8-byte aligned
//          handovers  room for a `Handover` of every multiplying warp, if tiles are shared
//          term       is added to the result (low_rank.cuh)
// Launch   a grid along x, with a `Schedule`. Allows programmatic dependent launch.
// Needs    k and the block size are multiples of 64, and n of 8; experts * n * k < 2^37. Experts share no tiles.
// Ensures  with `adds`, which needs kTransposed, what `out` holds is added before the one rounding.
//          Sums run in a fixed order, so results repeat bit for bit.
#include "matmul4/large_operands.cuh"
#include "matmul4/low_rank.cuh"
#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"

namespace bnb {

template <typename T, bool kTransposed, int kTokens, int kTiles, int kGroups>
struct Large {
  static constexpr int kWarps = 4 * kGroups, kOutputs = 64 * kTiles * kGroups, kScaleWarps = kTransposed ? 3 : 0;
  static constexpr int kInputBytes = kTokens * 128, kWeightBytes = kOutputs * 32;
  static constexpr int kSlotBytes = kInputBytes + kWeightBytes + (kTransposed ? 1024 : 0);
  using Columns = ColumnOperand<T, kTiles, kOutputs>;
  using Sums = f32[kTiles][kTokens / 8][4];

  const Product<T>& p;
  const Schedule& s;
  const LowRank& term;
  const u32 warp = uniform(threadIdx.x / kWarp), lane = threadIdx.x % kWarp;
  const int outputs = kTransposed ? p.k : p.n;

  // A place in the ring. A slot holds the input and then the weights. Its barriers say that it is full, and empty.
  struct Cursor {
    u32 index = 0, parity = 0;

    DEVICE u32 input() const { return shared_address(dynamic_shared()) + kRingOffset + index * kSlotBytes; }
    DEVICE u32 weights() const { return input() + kInputBytes; }
    DEVICE u32 full() const { return shared_address(dynamic_shared()) + kTablesBytes + 16 * index; }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE void advance(const Schedule& s) {
      index = index + 1 == s.slots ? 0 : index + 1;
      parity ^= index == 0;
    }
  };

  // The multiplying warps, and those that decode scales, wait here for the tables.
  static DEVICE void meet() { asm volatile("barrier.sync 1, %0;" ::"n"(kWarp * (kWarps + kScaleWarps)) : "memory"); }

  // A map whose rows are not whole boxes has one wide plane.
  static DEVICE int2 plane_and_byte(int box, int width, int row_bytes) {
    return row_bytes % width ? make_int2(0, box * width) : make_int2(box, 0);
  }

  DEVICE void copy_stages(const TensorMap& x, const TensorMap& packed) const {
    Walk<kTokens, kOutputs> walk{s};
    Cursor cursor;
    const ScaleTable scales{{p.weight.scales}};
    const int share = kTokens >> s.cluster_shift;
    for (Piece piece; walk.next(p, piece);) {
      const int expert_row = piece.tokens.expert * p.n;
      if constexpr (!kTransposed) {
#pragma unroll 1
        for (int row = piece.first_output + lane; row < min(piece.first_output + kOutputs, p.n); row += kWarp) {
          scales.prefetch(scales.block_of((expert_row + row) * (u32(p.k) / 64) + piece.first));
        }
      }
      wait_for_previous_kernel();
#pragma unroll 1
      for (int stage = piece.first; stage < piece.end; ++stage, cursor.advance(s)) {
        if (lane == 0) {
          wait_for_phase(cursor.empty(), cursor.parity ^ 1);
          arrive_expecting(cursor.full(), kInputBytes + kWeightBytes);
          if constexpr (kTransposed) {
            const int2 at = plane_and_byte(piece.first_output / kOutputs, kOutputs / 2, p.k / 2);
            copy_box(cursor.weights(), packed, expert_row + 64 * stage, at.x, cursor.full(), at.y);
          } else {
            copy_box(cursor.weights(), packed, expert_row + piece.first_output, stage, cursor.full());
          }
          const int2 at = kTransposed ? plane_and_byte(stage, 128, 2 * p.n) : make_int2(stage, 0);
          if (s.cluster_shift) {
            broadcast_box((1 << (1 << s.cluster_shift)) - 1, cursor.input() + walk.rank * share * 128, x,
                          piece.tokens.first + walk.rank * share, at.x, cursor.full(), at.y);
          } else {
            copy_box(cursor.input(), x, piece.tokens.first, at.x, cursor.full(), at.y);
          }
        }
        __syncwarp();
      }
    }
  }

  // The warps take stages in turn, so each has the time of several for its loads.
  DEVICE void decode_scales() const {
    wait_for_previous_kernel();
    const f32 offset = Scales{p.weight.scales}.offset();
    meet();
    Walk<kTokens, kOutputs> walk{s};
    Cursor cursor;
    u32 until_mine = warp - kWarps - 1;
    for (Piece piece; walk.next(p, piece);) {
#pragma unroll 1
      for (int stage = piece.first; stage < piece.end; ++stage, cursor.advance(s)) {
        if (until_mine-- > 0) continue;
        until_mine = kScaleWarps - 1;
        Columns::fill_scales(p, piece, stage, offset, cursor.weights(),
                             [&] { wait_for_phase(cursor.empty(), cursor.parity ^ 1); });
        arrive_if(true, cursor.full());
      }
    }
  }

  // Tells both CTAs of a pair that this warp has left a slot. Where other warps will write scales into it, every
  // thread arrives for itself, since racecheck does not follow an arrival on behalf of a warp.
  struct Release {
    static DEVICE u32 arrivals(const Schedule& s) { return kWarps * ((kTransposed ? kWarp : 1) + s.cluster_shift); }

    bool is_sender;
    u32 barriers;

    DEVICE Release(const Schedule& s, u32 lane) {
      is_sender = lane < s.cluster_shift + !kTransposed;
      barriers = address_in((blockIdx.x + lane + kTransposed) & s.cluster_shift, Cursor{}.empty());
    }

    DEVICE void operator()(int index) const {
      if constexpr (kTransposed) arrive_if(index >= 0, Cursor{u32(index)}.empty());
      arrive_there_if(is_sender && index >= 0, barriers + 16 * index);
    }
  };

  // Half a stage is decoded into one set of registers while the other set is multiplied.
  template <typename Operand>
  DEVICE void multiply(Operand& operand, Cursor& cursor, int stages, Sums& sums) const {
    const Release release(s, lane);
    u32 a[2][kSteps][kTiles][4];
    int held = -1;
#pragma unroll 1
    do {
      operand.begin_run(stages);
      int in_run = 0;
#pragma unroll 1
      do {
        operand.begin_stage(in_run);
        wait_for_phase(cursor.full(), cursor.parity);
        const u64 input = describe_operand(cursor.input());
#pragma unroll
        for (int first = 0; first < 4; first += kSteps) {
          u32 unscaled[kSteps][kTiles][4];
          auto& scaled = a[first / kSteps % 2];
          operand.look_up(cursor.weights(), first, unscaled);
          wait_for_products<1>();
          // Only now have the previous stage's products all ended.
          if (first == kSteps) release(held);
#pragma unroll
          for (int i = 0; i < kSteps * kTiles * 4; ++i) {
            const int step = i / 4 / kTiles, tile = i / 4 % kTiles;
            scaled[step][tile][i % 4] =
                multiply_pairs<T>(unscaled[step][tile][i % 4], operand.scale(first + step, tile, i % 4));
          }
          begin_products();
#pragma unroll
          for (int i = 0; i < kSteps * kTiles; ++i) {
            wgmma_64xNx16<T>(sums[i % kTiles], scaled[i / kTiles][i % kTiles], input + 2 * (first + i / kTiles));
          }
          commit_products();
        }
        held = cursor.index;
        cursor.advance(s);
      } while (--stages > 0 && ++in_run < Operand::kRun);
    } while (stages > 0);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) wait_for_sums(sums[tile]);
    release(held);
  }

  template <typename Operand>
  DEVICE void store(const Operand& operand, const Piece& piece, f32 undo_gain, const Sums& sums) const {
    constexpr int kTogether = kTransposed ? kTiles : 1;  // tiles whose outputs are neighbours
    const int token = lane % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += kTogether) {
      const int output = piece.first_output + operand.output(tile);
      if (output >= outputs) continue;
      f32 shift[4] = {};
      if (p.weight.bias.values) read_four_biases<T>(p.weight.bias, output, 2 * kTogether, shift);
      T* const first = p.out + i64(piece.tokens.first + token) * outputs + output;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        u32 pairs[kTogether];
#pragma unroll
        for (int j = 0; j < kTogether; ++j) {
          const f32(&four)[4] = sums[tile + j][i / 2];
          pairs[j] =
              narrow_pair<T>(four[i % 2] * undo_gain + shift[2 * j], four[2 + i % 2] * undo_gain + shift[2 * j + 1]);
        }
        const int down = i / 2 * 8 + i % 2;
        store_global_if(down < piece.tokens.count - token, first + u64(down) * u32(outputs), pairs);
      }
    }
  }

  DEVICE void add_out(const Columns& operand, const Piece& piece, f32 gain, Sums& sums) const {
    const int token = lane % 4 * 2, output = piece.first_output + operand.output(0);
    const int tokens = output < outputs ? piece.tokens.count - token : 0;
    const T* const first = p.out + i64(piece.tokens.first + token) * outputs + output;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int down = i / 2 * 8 + i % 2;
      u32 pairs[kTiles] = {};
      load_words_if(down < tokens, first + u64(down) * u32(outputs), pairs);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        sums[tile][i / 2][i % 2] += gain * widen(T{u16(pairs[tile])});
        sums[tile][i / 2][2 + i % 2] += gain * widen(T{u16(pairs[tile] >> 16)});
      }
    }
  }

  static DEVICE void load_words_if(bool wanted, const T* from, u32 (&words)[1]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
                 : "+r"(words[0])
                 : "l"(from), "r"(u32(wanted)));
  }

  static DEVICE void load_words_if(bool wanted, const T* from, u32 (&words)[2]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2];}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(from), "r"(u32(wanted)));
  }

  static DEVICE void store_global_if(bool wanted, T* to, const u32 (&words)[1]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1;}" ::"l"(to), "r"(words[0]),
                 "r"(u32(wanted)));
  }

  static DEVICE void store_global_if(bool wanted, T* to, const u32 (&words)[2]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}" ::"l"(to), "r"(words[0]),
                 "r"(words[1]), "r"(u32(wanted)));
  }

  template <typename Operand>
  DEVICE void consume(Operand operand, f32 gain, u8* handovers) const {
    using Mail = Handover<kTiles * kTokens / 8>;
    const ScaleTable scales{{p.weight.scales}};
    Walk<kTokens, kOutputs> walk{s};
    Cursor cursor;
    Piece piece;
    bool has_piece = walk.next(p, piece);
    wait_for_previous_kernel();
    admit_next_kernel();
    if (has_piece) operand.begin_piece(piece);
    operand.offset = scales.offset();
    if (threadIdx.x < 256) scales.build();
    meet();
    while (has_piece) {
      if (piece.end > 0) {
        Sums sums = {};
        multiply(operand, cursor, piece.end - piece.first, sums);
        if (piece.end < s.depth) {
          Mail(handovers, blockIdx.x * kWarps + warp).give(sums);
        } else {
#pragma unroll 1
          for (int other = walk.worker; piece.first > 0 && walk.start(other) > piece.tile * s.depth; --other) {
            Mail(handovers, ((other - 1 << s.cluster_shift) + walk.rank) * kWarps + warp).add_to(sums);
          }
          if constexpr (kTransposed) {
            if (s.adds) add_out(operand, piece, gain, sums);
          }
          const f32 undo_gain = __fdividef(1.f, gain);
          if (term.rank > 0) add_low_rank<T>(term, operand, piece, outputs, undo_gain, sums);
          store(operand, piece, term.rank > 0 ? 1.f : undo_gain, sums);
        }
      }
      has_piece = walk.next(p, piece);
      if (has_piece) operand.begin_piece(piece);
    }
  }
};

template <typename T, int kTransposed, int kTokens, int kTiles, int kGroups>
DEVICE void matmul4_large(const TensorMap& x, const TensorMap& packed, const Product<T>& p,
                          const Array<f32, 16>& codebook, f32 gain, u8* handovers, const Schedule& s,
                          const LowRank& term) {
  using Kernel = Large<T, kTransposed, kTokens, kTiles, kGroups>;
  const Kernel kernel{p, s, term};
  if (threadIdx.x < s.slots) {
    const typename Kernel::Cursor cursor{threadIdx.x};
    init_barrier(cursor.full(), kTransposed ? 1 + kWarp : 1);
    init_barrier(cursor.empty(), Kernel::Release::arrivals(s));
    publish_barriers();
    prefetch_map(threadIdx.x % 2 ? x : packed);
  }
  __syncthreads();
  if (s.cluster_shift) arrive_in_cluster(), wait_for_cluster();
  if (kernel.warp >= Kernel::kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kGroups == 3 ? 32 : 40));
    if (kernel.warp == Kernel::kWarps) {
      kernel.copy_stages(x, packed);
    } else if constexpr (kTransposed) {
      kernel.decode_scales();
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kGroups == 3 ? 160 : 232));
    PairTable::build<T>(p.weight, codebook, gain, Kernel::kWarps);
    if constexpr (kTransposed) {
      kernel.consume(typename Kernel::Columns{p, kernel.warp}, gain, handovers);
    } else {
      kernel.consume(RowOperand<T, kTiles>{p, kernel.warp}, gain, handovers);
    }
  }
  // No CTA may end while another can still arrive at its barriers.
  if (s.cluster_shift) arrive_in_cluster(), wait_for_cluster();
}

}  // namespace bnb
