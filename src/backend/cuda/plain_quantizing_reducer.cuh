// The `Reducer` of a `PlainQuantizedPath` with 16-bit rows. It gives the bits of quantizing_reducer.cuh in
// fewer instructions, which are what limits a quantised combine.
//
// An `OperandStream` brings 1024 channels of each operand at a time. Four lanes share a block, so that a lane
// has one scale for all its 32 channels. They take turns in runs of channels that fill 16 bytes of the
// output, so that each store writes whole sectors. Other lanes have copied those, hence the warp's barriers.
#pragma once

#include "backend/cuda/operand_stream.cuh"
#include "backend/cuda/quantizing_reducer.cuh"

namespace ferry {

/// It sums only whole rows.
template <Type kType>
class PlainQuantizingReducer {
 public:
  static constexpr Quantizes kQuantizes = Quantizes::kAlways;

  FERRY_WORK PlainQuantizingReducer(const CombineCall& call, const ReduceGeometry& geometry,
                                    std::byte* shared)
      : record_{kType, static_cast<int32_t>(call.row_bytes) / 2},
        row_bytes_(static_cast<int32_t>(call.row_bytes)),
        weighted_(call.weights != nullptr),
        stream_(ptx::shared_address(shared) + CudaWarp::warp() * geometry.buffer_bytes(), geometry.stages) {}

  /// On this path all partials go to `sum_partials`, and the only rows in a final sum are this rank's group.
  template <Sum kSum, class OperandOf>
  FERRY_WORK void reduce(int32_t count, OperandOf operand_of, std::byte* output, Part /*whole*/) {
    if constexpr (kSum == Sum::kFinal) {
      sum_final(CudaWarp::lane() < count ? operand_of(CudaWarp::lane()) : Operand{}, output);
    } else {
      __trap();
    }
  }

  /// The operands must start at lane 0.
  FERRY_WORK void sum_partials(const PartialOperand& operand, Part /*whole*/) {
    const uint32_t live = CudaWarp::ballot(operand.row != nullptr);
    const uint32_t lasts = CudaWarp::ballot(operand.last);
    stream_.open(operand.row, row_bytes_, live, false);
    FERRY_ROLLED
    for (int32_t first = 0; first < record_.columns; first += kPiece) {
      uint32_t rest = live;
      FERRY_ROLLED
      for (uint32_t ends = lasts; ends != 0; ends &= ends - 1) {
        const uint32_t rows = rest & (ends ^ (ends - 1));
        rest ^= rows;
        Words words;
        sum_rows<kCodeRun>(words, Stream::CopyRow{}, rows, operand.weight, first);
        store_record(words, CudaWarp::shuffle(operand.output, lowest_bit(ends)), first);
      }
    }
  }

  static FERRY_WORK void flush() {}

 private:
  using Stream = OperandStream<ptx::Keep::kBriefly>;
  using Words = Stream::Words;
  static constexpr int kWords = Stream::kVectors * 4;
  using PieceSum = LaneSum<kType, kWords>;

  // In channels.
  static constexpr int32_t kPiece = Stream::kPieceBytes / 2;
  static constexpr int32_t kBlock = QuantizedRecord::kBlock;
  static constexpr int32_t kRowRun = 8;
  static constexpr int32_t kCodeRun = 16;

  static constexpr int32_t kBlockLanes = kBlock / (kWords * 2);
  /// In a stage, the blocks of a record are padded so that they start in different banks. The padding of the
  /// first holds the scales.
  static constexpr int32_t kBlockPitch = kBlock + kBlockLanes * kRowRun;
  static_assert(Word<kType>::kElements == 2 && kPiece / kBlock * 4 <= kBlockPitch - kBlock);

  static FERRY_WORK int32_t lane_block() { return CudaWarp::lane() / kBlockLanes; }

  /// Where in a piece the lane's channel `index` lies.
  template <int32_t kRun>
  static FERRY_WORK int32_t channel_of(int index) {
    return lane_block() * kBlock + CudaWarp::lane() % kBlockLanes * kRun + index / kRun * kRun * kBlockLanes +
           index % kRun;
  }

  /// The stream's `copy` for a final sum.
  struct CopyOperand {
    QuantizedRecord record;
    uint32_t records;  ///< The lanes that have one.

    FERRY_WORK void operator()(uint32_t stage, int lane, const std::byte* row, int32_t offset,
                               int32_t row_bytes) const {
      if ((records >> lane & 1) == 0) return Stream::CopyRow{}(stage, lane, row, offset, row_bytes);
      constexpr int32_t kUnit = Quantizer::kUnit;
      const int32_t first = offset >> 1;
      const uint32_t mine = Stream::lane_offset();
      const uint32_t to = stage + mine / kBlock * (kBlockPitch - kBlock);
      const std::byte* codes = row + (mine + first);
#pragma unroll
      for (int i = 0; i < kPiece / kUnit; ++i) {
        ptx::async_load_or_zero(first < record.columns - i * kUnit - Stream::lane_offset(),
                                to + i * (kUnit / kBlock) * kBlockPitch, codes + i * kUnit);
      }
      // A lane copies the scales of a unit.
      const int32_t end = CudaWarp::lane() < kPiece / kUnit ? record.columns - CudaWarp::lane() * kUnit : 0;
      ptx::async_load_if(
          first < end, to + kBlock,
          row + (mine + record.scale_offset(0) + static_cast<uint32_t>(offset) / (kBlock / 2)));
    }
  };

  FERRY_WORK void sum_final(const Operand& mine, std::byte* output) {
    const uint32_t live = CudaWarp::ballot(mine.row != nullptr);
    if (live == 0) return CudaWarp::fill(output, 0, row_bytes_);
    const CopyOperand copy{record_, live & CudaWarp::ballot(mine.is_record)};
    const uint32_t rows = live ^ copy.records;
    const int32_t records = count_bits(copy.records);
    const int32_t before_rows = count_bits(copy.records & (rows ^ (rows - 1)));
    stream_.open(mine.row, row_bytes_, live, mine.remote, copy);
    FERRY_ROLLED
    for (int32_t first = 0; first < record_.columns; first += kPiece) {
      PieceSum total;
      FERRY_ROLLED
      for (int32_t left = before_rows; left != 0; --left) add_record(total, copy);
      if (rows != 0) {
        Words words;
        sum_rows<kRowRun>(words, copy, rows, mine.weight, first);
        const BlockScale scale = scale_of(words);
#pragma unroll
        for (int i = 0; i < kWords / 2; ++i)
          add_codes(total, i, encode(words, i, scale), float_of(scale.stored));
      }
      FERRY_ROLLED
      for (int32_t left = records - before_rows; left != 0; --left) add_record(total, copy);
      store_row(total, output, first);
    }
    discard_records(mine, {0, record_.columns});
  }

  /// Calls `read` with the start of the next stage, which is whole and stays so meanwhile.
  template <class Copy, class Read>
  FERRY_WORK void take(Copy copy, Read read) {
    stream_.take(copy, [&](uint32_t stage) {
      CudaWarp::sync();
      read(stage - Stream::lane_offset());
      CudaWarp::sync();
    });
  }

  /// Beyond the end of the row the codes are zeros, since junk might be NaN and spread.
  FERRY_WORK void add_record(PieceSum& total, const CopyOperand& copy) {
    uint32_t codes[kWords / 2];
    float scale;
    take(copy, [&](uint32_t stage) {
      const uint32_t block = stage + lane_block() * (kBlockPitch - kBlock);
#pragma unroll
      for (int i = 0; i < kWords / 2; i += 2) {
        const uint2 run = ptx::load_shared_pair(block + channel_of<kRowRun>(i * 4));
        memcpy(codes + i, &run, sizeof run);
      }
      scale = float_of(ptx::load_shared_word(stage + kBlock + lane_block() * 4));
    });
#pragma unroll
    for (int i = 0; i < kWords / 2; ++i) add_codes(total, i, codes[i], scale);
  }

  /// Collective. A code of NaN spreads only within its block, whose scale is then NaN anyway.
  static FERRY_WORK void add_codes(PieceSum& total, int index, uint32_t codes, float scale) {
    static_assert(kBlockLanes == 4);
    total.add_four(index * 4, ptx::e4m3_word_values(codes), scale);
  }

  /// Sums and rounds the next pieces, which are those of the lanes in `rows` from the channel `first` on.
  /// Beyond the end of the row it gives zeros.
  template <int32_t kRun, class Copy>
  FERRY_WORK void sum_rows(Words& words, Copy copy, uint32_t rows, float weight, int32_t first) {
    const auto take_row = [&] {
      take(copy, [&](uint32_t stage) {
#pragma unroll
        for (int i = 0; i < kWords; i += 4) {
          const uint4 vector = ptx::load_shared(stage + channel_of<kRun>(i * 2) * 2);
          memcpy(words + i, &vector, sizeof vector);
        }
      });
    };
    take_row();
    if (weighted_ || (rows & (rows - 1)) != 0) {
      PieceSum sum;
      sum.add(words, CudaWarp::shuffle(weight, lowest_bit(rows)));
      FERRY_ROLLED
      for (rows &= rows - 1; rows != 0; rows &= rows - 1) {
        take_row();
        sum.add(words, CudaWarp::shuffle(weight, lowest_bit(rows)));
      }
      sum.round_into(words);
    }
    // Junk matters only in a block that is partly in the row.
    if (record_.columns % kBlock == 0) return;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (first + channel_of<kRun>(i / 4 * 8) >= record_.columns) words[i] = 0;
    }
  }

  /// Collective. A block that is not finite gets a multiplier of NaN, which poisons its codes.
  FERRY_WORK BlockScale scale_of(const Words& words) const {
    uint32_t even = words[0];
    uint32_t odd = words[1];
#pragma unroll
    for (int i = 2; i < kWords; i += 2) {
      even = ptx::larger_halves<kType>(even, words[i]);
      odd = ptx::larger_halves<kType>(odd, words[i + 1]);
    }
    uint32_t both = ptx::larger_halves<kType>(even, odd);
#pragma unroll
    for (int step = 1; step < kBlockLanes; step *= 2) {
      both = ptx::larger_halves<kType>(both, __shfl_xor_sync(CudaWarp::kAllLanes, both, step));
    }
    const float largest = Word<kType>::element(ptx::larger_halves<kType>(both, both << 16), 1);
    const BlockScale scale = record_.quantizer().scale_for(bits_of(largest) & kMagnitudeBits, 1);
    return {scale.stored, scale.finite ? scale.multiplier : float_of(kMagnitudeBits)};
  }

  /// The lane's word of codes at `index`.
  static FERRY_WORK uint32_t encode(const Words& words, int index, const BlockScale& scale) {
    const auto scaled = [&](int i) {
      return __fmul_rn(Word<kType>::element(words[index * 2 + i / 2], i % 2), scale.multiplier);
    };
    return ptx::e4m3_word({scaled(0), scaled(1), scaled(2), scaled(3)});
  }

  /// The record's padding lets the last lane store a whole vector.
  FERRY_WORK void store_record(const Words& words, std::byte* record, int32_t first) const {
    const BlockScale scale = scale_of(words);
    const int32_t channel = first + channel_of<kCodeRun>(0);
#pragma unroll
    for (int run = 0; run < kWords * 2 / kCodeRun; ++run) {
      Vector codes;
#pragma unroll
      for (int i = 0; i < 4; ++i) codes.words[i] = encode(words, run * 4 + i, scale);
      const int32_t step = run * kCodeRun * kBlockLanes;
      if (channel + step < record_.columns)
        CudaWarp::store_once(at_offset<Vector>(record + channel, step), codes);
    }
    if (CudaWarp::lane() % kBlockLanes == 0 && channel < record_.columns) {
      CudaWarp::store_once(at_offset<uint32_t>(record, record_.scale_offset(channel)), scale.stored);
    }
  }

  FERRY_WORK void store_row(const PieceSum& total, std::byte* row, int32_t first) const {
    Words words;
    total.round_into(words);
    // Only in FP16 can the total round to -0, which no combine returns.
    if constexpr (kType == Type::kFloat16) {
#pragma unroll
      for (uint32_t& word : words) word = Word<kType>::plus_zero(word);
    }
    const int32_t channel = first + channel_of<kRowRun>(0);
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const int32_t step = i * 2 * kBlockLanes;
      ptx::store_last_if(channel < record_.columns - step, row + channel * 2 + step * 2,
                         {words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }

  const QuantizedRecord record_;
  const int32_t row_bytes_;
  const bool weighted_;
  Stream stream_;
};

/// The `Rows` of kernels/combine.hpp.
template <Type kType>
struct PlainQuantizingReducers {
  const ReduceGeometry& geometry;

  FERRY_WORK PlainQuantizingReducer<kType> reducer(const CombineCall& call) const {
    return {call, geometry, CudaWarp::scratch()};
  }
  FERRY_WORK PlainQuantizingReducer<kType> bulk_reducer(const CombineCall& call) const {
    return reducer(call);
  }
};

}  // namespace ferry
