// The `Reducer` of the CUDA backend, which does a combine's sums: it reads several rows, adds them in FP32,
// and writes one.
//
// Each lane names one operand. The lanes add the pieces that an `OperandStream` loads, and store the result
// from registers. A partial of one unweighted row is copied by the bulk copy engine (TMA) instead. Sums of
// misaligned rows, or of more operands than lanes, load straight into registers.
#pragma once

#include "backend/cuda/operand_stream.cuh"
#include "backend/cuda/sums.cuh"

namespace ferry {

/// Without `kEngine` it never uses the bulk copy engine, whose start-up would show in a low-latency call.
template <Type kType, bool kEngine, ptx::Keep kKeep>
class CudaReducer {
 public:
  static constexpr Quantizes kQuantizes = Quantizes::kNever;

  FERRY_WORK CudaReducer(const CombineCall& call, const ReduceGeometry& geometry, std::byte* shared)
      : whole_bytes_(static_cast<int32_t>(call.row_bytes)),
        weighted_(call.weights != nullptr),
        aligned_(call.aligned),
        narrow_(call.narrow),
        buffer_bytes_(geometry.buffer_bytes()),
        buffer_(ptx::shared_address(shared) + CudaWarp::warp() * buffer_bytes_),
        barrier_(ptx::shared_address(shared) + kRowWarps * buffer_bytes_ + CudaWarp::warp() * kBarrierBytes),
        stream_(buffer_, geometry.stages) {
    if (kCopies && ptx::elect()) ptx::barrier_init(barrier_);
    CudaWarp::sync();
  }

  template <Sum kSum, class OperandOf>
  FERRY_WORK void reduce(int32_t count, OperandOf operand_of, std::byte* output, Part part) {
    const Part::Range range = part.of(whole_bytes_, kSumUnit);
    row_bytes_ = range.end - range.begin;
    output += range.begin;
    const auto operand_at = [&](int32_t base) {
      Operand operand = base + CudaWarp::lane() < count ? operand_of(base + CudaWarp::lane()) : Operand{};
      if (operand.row != nullptr) operand.row += range.begin;
      return operand;
    };
    const Operand first = operand_at(0);
    const auto bits =
        reinterpret_cast<uintptr_t>(first.row) | reinterpret_cast<uintptr_t>(output) | row_bytes_;
    const uint32_t live = CudaWarp::ballot(first.row != nullptr);
    if (kSum == Sum::kPartial || (!narrow_ && count > kLanes) ||
        (!aligned_ && CudaWarp::ballot(bits % 16 != 0) != 0)) {
      sum_in_registers(
          count, [&](int32_t base) { return base == 0 ? first : operand_at(base); }, output);
    } else if (live == 0) {
      CudaWarp::fill(output, 0, row_bytes_);
    } else {
      sum_final(first, live, output);
    }
  }

  /// The rows must be aligned, and the operands must start at lane 0.
  FERRY_WORK void sum_partials(const PartialOperand& operand, Part part) {
    const Part::Range range = part.of(whole_bytes_, kSumUnit);
    row_bytes_ = range.end - range.begin;
    const uint32_t live = CudaWarp::ballot(operand.row != nullptr);
    std::byte* const mine = operand.output + range.begin;
    if (kCopies && live == 1 && !weighted_) {
      return copy(CudaWarp::shuffle(operand.row, 0) + range.begin, CudaWarp::shuffle(mine, 0));
    }
    start_loads(operand.row + range.begin, live);
    const uint32_t lasts = CudaWarp::ballot(operand.last);
    // Long rows come one partial at a time, and a loop of their own makes them 4% faster.
    if (kEngine && (lasts & (lasts - 1)) == 0 && (weighted_ || live != 1)) {
      std::byte* const output = CudaWarp::shuffle(mine, 0);
      for (int32_t offset = 0; offset < row_bytes_; offset += kPieceBytes) {
        Words words;
        sum_pieces(live, operand.weight).round_into(words);
        store_piece<Sum::kPartial>(words, output, offset);
      }
      return;
    }
    for (int32_t offset = 0; offset < row_bytes_; offset += kPieceBytes) {
      uint32_t rest = live;
      for (uint32_t ends = lasts; ends != 0; ends &= ends - 1) {
        const uint32_t operands = rest & (ends ^ (ends - 1));
        rest ^= operands;
        Words words;
        if (!weighted_ && (operands & (operands - 1)) == 0) {
          stream_.take(words);
        } else {
          sum_pieces(operands, operand.weight).round_into(words);
        }
        store_piece<Sum::kPartial>(words, CudaWarp::shuffle(mine, lowest_bit(ends)), offset);
      }
    }
  }

  /// A lane sums one vector of each piece in its registers.
  template <class Warp, class OperandOf>
  FERRY_WORK void write_tagged(Warp& warp, int32_t count, OperandOf operand_of, std::byte* pieces, Part part,
                               uint32_t tag) const {
    const Part::Range range = part.of(whole_bytes_, TaggedPiece::kRowBytes);
    FERRY_ROLLED
    for (int32_t base = range.begin; base < range.end; base += TaggedPiece::kRowBytes) {
      const int32_t offset = base + CudaWarp::lane() * 16;
      const bool active = offset < range.end;
      Vector vector{};
      LaneSum<kType, 4> sum;
      FERRY_ROLLED
      for (int32_t i = 0; i < count; ++i) {
        const Operand operand = operand_of(i);
        if (active) vector = load_vector(operand.row + offset);
        if (count > 1 || weighted_) sum.add(vector.words, operand.weight);
      }
      if (count > 1 || weighted_) sum.round_into(vector.words);
      const uint32_t last = vector.words[3];
      const Tagged tail{{last, __shfl_down_sync(CudaWarp::kAllLanes, last, 1),
                         __shfl_down_sync(CudaWarp::kAllLanes, last, 2)},
                        tag};
      const TaggedVector place(offset);
      if (active)
        warp.store_atomic(place.head(pieces), {{vector.words[0], vector.words[1], vector.words[2]}, tag});
      if (active && place.writes_tail()) warp.store_atomic(place.tail(pieces), tail);
    }
  }

  /// Tagged operands are either all in one group or each in its own with weight 1, so one chain of additions
  /// serves.
  template <class Warp, class OperandOf, class Wait>
  FERRY_WORK bool sum_tagged(Warp& warp, int32_t count, OperandOf operand_of, std::byte* output, Part part,
                             uint32_t tag, Wait wait) const {
    constexpr int kInFlight = 8;
    const Part::Range range = part.of(whole_bytes_, TaggedPiece::kRowBytes);
    const Operand mine = CudaWarp::lane() < count ? operand_of(CudaWarp::lane()) : Operand{};
    const uint32_t tagged = CudaWarp::ballot(mine.in_ring);
    const uint32_t biases = CudaWarp::ballot(mine.row != nullptr) & ~tagged;
    // A lane with no tagged operand repeats another's, so that the loads need no condition.
    const std::byte* row =
        CudaWarp::shuffle(mine.row, mine.in_ring || tagged == 0 ? CudaWarp::lane() : lowest_bit(tagged));
    FERRY_ROLLED
    for (int32_t base = range.begin; base < range.end; base += TaggedPiece::kRowBytes) {
      // Lanes beyond the end of the row repeat the first lane's work, which spares the loops a condition.
      const int32_t offset = base + CudaWarp::lane() * 16 < range.end ? base + CudaWarp::lane() * 16 : base;
      const TaggedVector place(offset);
      LaneSum<kType, 4> sum;
      FERRY_ROLLED
      for (uint32_t rest = biases; rest != 0; rest &= rest - 1) {
        sum.add(load_vector(CudaWarp::shuffle(mine.row, lowest_bit(rest)) + offset).words, 1.0F);
      }
      FERRY_ROLLED
      for (int32_t first = 0; first < (tagged != 0 ? count : 0);) {
        const uint32_t live = tagged >> first;
        Tagged heads[kInFlight];
        Tagged tails[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const std::byte* pieces = CudaWarp::shuffle(row, first + i);
          heads[i] = warp.load_atomic(place.head(pieces));
          tails[i] = warp.load_atomic(place.tail(pieces));
        }
        uint32_t missing = 0;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (heads[i].tag != tag || tails[i].tag != tag) missing |= 1U << i;
        }
        missing = __reduce_or_sync(CudaWarp::kAllLanes, missing) & live;
        if (missing != 0) {
          if (!wait(first + lowest_bit(missing))) return false;
          continue;
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const float weight = CudaWarp::shuffle(mine.weight, first + i);
          if ((live >> i & 1) != 0) sum.add(place.join(heads[i], tails[i]).words, weight);
        }
        first += kInFlight;
      }
      LaneSum<kType, 4> total;
      total.add_rounded(sum);
      Vector vector;
      total.round_into(vector.words);
      if (offset != base + CudaWarp::lane() * 16) continue;
      aligned_ ? warp.store(at_offset<Vector>(output, offset), vector)
               : store_words(output + offset, 16, vector.words);
    }
    return true;
  }

  /// Waits for the engine's stores; its loads have ended at their barriers. The proxy fence lets the release
  /// that follows cover both.
  static FERRY_WORK void flush() {
    if constexpr (!kCopies) return;
    ptx::bulk_wait_written();
    ptx::fence_bulk_global();
  }

 private:
  using Stream = OperandStream<kKeep>;

  static constexpr int kLanes = CudaWarp::kLanes;
  static constexpr bool kCopies = ptx::kHasBulkCopy && kEngine;
  static constexpr int kPieceBytes = Stream::kPieceBytes;
  using Words = typename Stream::Words;
  using PieceSum = LaneSum<kType, Stream::kVectors * 4>;

  FERRY_WORK Vector load_vector(const std::byte* from) const {
    if (aligned_) return CudaWarp::load(reinterpret_cast<const Vector*>(from));
    Vector vector;
    load_words(from, 16, vector.words);
    return vector;
  }

  /// Copies a row with the engine. The last store stays in flight until `flush`.
  FERRY_WORK void copy(const std::byte* from, std::byte* to) {
    // The lanes' reads of the buffer come before the engine's writes. The global fence extends the acquire of
    // the ring slot to the engine.
    ptx::fence_bulk_shared();
    CudaWarp::sync();
    ptx::fence_bulk_global();
    for (int32_t offset = 0; offset < row_bytes_; offset += buffer_bytes_) {
      const uint32_t bytes = min(buffer_bytes_, row_bytes_ - offset);
      ptx::bulk_wait_read();
      if (ptx::elect()) {
        ptx::barrier_expect(barrier_, bytes);
        ptx::bulk_load(buffer_, from + offset, bytes, barrier_, ptx::cache_policy(kKeep));
      }
      ptx::barrier_wait(barrier_, parity_);
      parity_ ^= 1;
      // No lane may still wait for this phase when the next but one begins.
      CudaWarp::sync();
      if (ptx::elect()) {
        ptx::bulk_store(to + offset, buffer_, bytes, ptx::cache_policy(ptx::Keep::kNormally));
        ptx::bulk_commit();
      }
    }
  }

  /// Starts to load the operands, once the engine has finished reading the buffer.
  FERRY_WORK void start_loads(const std::byte* row, uint32_t live, bool remote = false) {
    if constexpr (kCopies) ptx::bulk_wait_read();
    CudaWarp::sync();
    stream_.open(row, row_bytes_, live, remote);
  }

  /// Sums the next pieces of the stream, which are those of the lanes in `operands`.
  FERRY_WORK PieceSum sum_pieces(uint32_t operands, float weight) {
    PieceSum sum;
    const auto add_next = [&] {
      const float row_weight = CudaWarp::shuffle(weight, lowest_bit(operands));
      Words words;
      stream_.take(words);
      sum.add(words, row_weight);
      operands &= operands - 1;
    };
    // The first operand is added outside the loop, so that it needs no zeroed registers.
    add_next();
    while (operands != 0) add_next();
    return sum;
  }

  template <Sum kSum>
  FERRY_WORK void store_piece(const Words& words, std::byte* output, int32_t offset) const {
    uint4* first = at_offset<uint4>(output, offset + Stream::lane_offset());
    const int32_t left = row_bytes_ - offset - Stream::lane_offset();
#pragma unroll
    for (int i = 0; i < Stream::kVectors; ++i) {
      const uint4 vector{words[i * 4], words[i * 4 + 1], words[i * 4 + 2], words[i * 4 + 3]};
      if (i * Stream::kVectorStride >= left) continue;
      kSum == Sum::kFinal ? __stcs(first + i * kLanes, vector) : __stcg(first + i * kLanes, vector);
    }
  }

  FERRY_WORK void sum_final(const Operand& operand, uint32_t live, std::byte* output) {
    start_loads(operand.row, live, operand.remote);
    const uint32_t lane_bit = 1U << CudaWarp::lane();
    const uint32_t group = CudaWarp::match(operand.row != nullptr ? operand.group : -1);
    // Rounding a lone operand of weight 1 changes nothing, so it joins the total directly.
    const uint32_t lone = CudaWarp::ballot(group == lane_bit && operand.weight == 1);
    const uint32_t last_of_group = CudaWarp::ballot(operand.row != nullptr && group >> CudaWarp::lane() == 1);

    for (int32_t offset = 0; offset < row_bytes_; offset += kPieceBytes) {
      PieceSum total;
      uint32_t rest = live;
      for (uint32_t ends = last_of_group; ends != 0; ends &= ends - 1) {
        const uint32_t operands = rest & (ends ^ (ends - 1));
        rest ^= operands;
        if ((operands & lone) != 0) {
          Words words;
          stream_.take(words);
          total.add(words, 1.0F);
        } else {
          total.add_rounded(sum_pieces(operands, operand.weight));
        }
      }
      Words words;
      total.round_into(words);
      store_piece<Sum::kFinal>(words, output, offset);
    }
    discard_partials(operand);
  }

  /// Nobody reads a partial again once it is summed. Dropping it from L2 saves the write to device memory.
  FERRY_WORK void discard_partials(const Operand& operand) const {
    for (uint32_t in_ring = CudaWarp::ballot(operand.in_ring); in_ring != 0; in_ring &= in_ring - 1) {
      const std::byte* row = CudaWarp::shuffle(operand.row, lowest_bit(in_ring));
      for (int32_t end = (CudaWarp::lane() + 1) * kLineBytes; end <= row_bytes_; end += kLanes * kLineBytes) {
        ptx::discard_line(row + end - kLineBytes);
      }
    }
  }

  /// A lane takes 32 adjacent bytes.
  template <class OperandAt>
  FERRY_WORK void sum_in_registers(int32_t count, OperandAt operand_at, std::byte* output) const {
    constexpr int kWords = 8;
    for (int32_t begin = 0; begin < row_bytes_; begin += kLanes * kWords * 4) {
      const int32_t offset = begin + CudaWarp::lane() * kWords * 4;
      const int32_t bytes = row_bytes_ - offset;
      LaneSum<kType, kWords> total;
      LaneSum<kType, kWords> group;
      uint32_t words[kWords];
      int32_t current_group = -1;
      for (int32_t base = 0; base < count; base += kLanes) {
        const Operand mine = operand_at(base);
        for (uint32_t live = CudaWarp::ballot(mine.row != nullptr); live != 0; live &= live - 1) {
          const int lane = lowest_bit(live);
          if constexpr (kLinkDelayNs > 0)
            delay_loads(CudaClock{}, CudaWarp::shuffle(int32_t{mine.remote}, lane) != 0);
          load_words(CudaWarp::shuffle(mine.row, lane) + offset, bytes, words);
          if (const int32_t next = CudaWarp::shuffle(mine.group, lane); next != current_group) {
            total.add_rounded(group);
            group = {};
            current_group = next;
          }
          group.add(words, CudaWarp::shuffle(mine.weight, lane));
        }
      }
      total.add_rounded(group);
      total.round_into(words);
      store_words(output + offset, bytes, words);
    }
  }

  const int32_t whole_bytes_;
  int32_t row_bytes_ = 0;  ///< Of the part that is being summed.
  const bool weighted_;
  const bool aligned_;
  const bool narrow_;
  const int32_t buffer_bytes_;
  const uint32_t buffer_;
  const uint32_t barrier_;
  uint32_t parity_ = 0;
  Stream stream_;
};

/// The `Rows` of kernels/combine.hpp. Operands leave L2 first, or they would push out the partials in a ring.
/// A kernel that has no ring reads 5% faster without that hint.
template <Type kType, ptx::Keep kKeep = ptx::Keep::kBriefly>
struct CudaReducers {
  const ReduceGeometry& geometry;

  static FERRY_WORK LaneSum<kType, 4> vector_sum() { return {}; }
  FERRY_WORK CudaReducer<kType, false, kKeep> reducer(const CombineCall& call) const {
    return {call, geometry, CudaWarp::scratch()};
  }
  FERRY_WORK CudaReducer<kType, true, kKeep> bulk_reducer(const CombineCall& call) const {
    return {call, geometry, CudaWarp::scratch()};
  }
};

}  // namespace ferry
