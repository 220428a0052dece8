// The `Reducer` of the CUDA backend for a quantised combine. See `Sum` for what is quantised.
//
// Each lane names one operand, and sums 16 adjacent channels of each unit that a `UnitStream` loads. Those
// are the channels that a lane quantises in a dispatch, so the arithmetic is that of quantize.cuh. As there,
// the row type is not a constant, which keeps the build short.
#pragma once

#include "backend/cuda/unit_stream.cuh"

namespace ferry {

/// Nobody reads a ring's codes again once they are summed. Dropping them from L2 saves the write to device
/// memory. The lines with scales stay, since other parts of the row may need them.
FERRY_WORK void discard_records(const Operand& mine, Part::Range range) {
  FERRY_ROLLED
  for (uint32_t in_ring = CudaWarp::ballot(mine.in_ring); in_ring != 0; in_ring &= in_ring - 1) {
    const std::byte* record = CudaWarp::shuffle(mine.row, lowest_bit(in_ring));
    FERRY_ROLLED
    for (int32_t end = range.begin + (CudaWarp::lane() + 1) * kLineBytes; end <= range.end;
         end += CudaWarp::kLanes * kLineBytes) {
      ptx::discard_line(record + end - kLineBytes);
    }
  }
}

class QuantizingReducer {
 public:
  static constexpr Quantizes kQuantizes = Quantizes::kAlways;

  FERRY_WORK QuantizingReducer(const CombineCall& call, const ReduceGeometry& geometry, std::byte* shared)
      : record_(call.quantized_record()),
        weighted_(call.weights != nullptr),
        stream_(ptx::shared_address(shared) + CudaWarp::warp() * geometry.buffer_bytes(), geometry, record_,
                call.aligned) {}

  /// With more operands than lanes, the stream starts anew for each unit and each 32 of them.
  template <Sum kSum, class OperandOf>
  FERRY_WORK void reduce(int32_t count, OperandOf operand_of, std::byte* output, Part part) {
    const Part::Range range = part.of(record_.columns, kUnit);
    const bool wide = count > kLanes;
    Operand mine;
    uint32_t live = 0;
    FERRY_ROLLED
    for (int32_t unit = range.begin; unit < range.end; unit += kUnit) {
      LaneChannels total{};
      Group group;
      FERRY_ROLLED
      for (int32_t base = 0; base < count; base += kLanes) {
        if (wide || unit == range.begin) {
          mine = base + CudaWarp::lane() < count ? operand_of(base + CudaWarp::lane()) : Operand{};
          live = stream_.open(mine, {unit, wide ? min(unit + kUnit, range.end) : range.end});
        }
        FERRY_ROLLED
        for (uint32_t rest = live; rest != 0; rest &= rest - 1) {
          add_operand<kSum>(total, group, mine, lowest_bit(rest), unit);
        }
      }
      if constexpr (kSum == Sum::kPartial || kSum == Sum::kNode) {
        total.round(record_.type);
        store_record(quantize(total), output, unit);
      } else {
        close(group, total);
        store_row(total, output, unit);
      }
    }
    if constexpr (kSum != Sum::kPartial) discard_records(mine, range);
  }

  /// The operands must start at lane 0.
  FERRY_WORK void sum_partials(const PartialOperand& operand, Part part) {
    const Part::Range range = part.of(record_.columns, kUnit);
    const uint32_t live = stream_.open({operand.row}, range);
    const uint32_t lasts = CudaWarp::ballot(operand.last);
    FERRY_ROLLED
    for (int32_t unit = range.begin; unit < range.end; unit += kUnit) {
      uint32_t rest = live;
      FERRY_ROLLED
      for (uint32_t ends = lasts; ends != 0; ends &= ends - 1) {
        uint32_t rows = rest & (ends ^ (ends - 1));
        rest ^= rows;
        LaneChannels sum{};
        if (!weighted_ && (rows & (rows - 1)) == 0) {
          sum = stream_.take_row(lowest_bit(rows), unit);
        } else {
          FERRY_ROLLED
          for (; rows != 0; rows &= rows - 1) add_row(sum, operand.weight, lowest_bit(rows), unit);
          sum.round(record_.type);
        }
        store_record(quantize(sum), CudaWarp::shuffle(operand.output, lowest_bit(ends)), unit);
      }
    }
  }

  static FERRY_WORK void flush() {}

 private:
  static constexpr int32_t kLanes = CudaWarp::kLanes;
  static constexpr int32_t kUnit = UnitStream::kUnit;
  static constexpr int32_t kBlockLanes = QuantizedRecord::kBlock / LaneChannels::kCount;
  static constexpr int32_t kNoGroup = -1;

  /// The operands of a final sum that have yet to be quantised and join the total.
  struct Group {
    int32_t id = kNoGroup;
    LaneChannels sum{};
  };

  template <Sum kSum>
  FERRY_WORK void add_operand(LaneChannels& total, Group& group, const Operand& mine, int lane,
                              int32_t unit) {
    if constexpr (kSum == Sum::kPartial) {
      add_row(total, mine.weight, lane, unit);
    } else if constexpr (kSum == Sum::kNode) {
      add_codes(total, stream_.take_record(unit));
    } else {
      const bool joins_total = kSum == Sum::kFinal && stream_.is_record(lane);
      const int32_t id = joins_total ? kNoGroup : CudaWarp::shuffle(mine.group, lane);
      if (id != group.id) {
        close(group, total);
        group = {id, {}};
      }
      if constexpr (kSum == Sum::kFinalByNode) {
        add_codes(group.sum, stream_.take_record(unit));
      } else if (joins_total) {
        add_codes(total, stream_.take_record(unit));
      } else {
        add_row(group.sum, mine.weight, lane, unit);
      }
    }
  }

  FERRY_WORK void close(Group& group, LaneChannels& total) const {
    if (group.id == kNoGroup) return;
    group.sum.round(record_.type);
    add_codes(total, quantize(group.sum));
  }

  /// Adds the row of `lane`, with that lane's `weight`.
  FERRY_WORK void add_row(LaneChannels& sum, float weight, int lane, int32_t unit) {
    const float row_weight = CudaWarp::shuffle(weight, lane);
    sum.add(stream_.take_row(lane, unit), row_weight);
  }

  static FERRY_WORK void add_codes(LaneChannels& sum, const LaneCodes& mine) {
    LaneChannels values;
    values.decode(mine.codes);
    sum.add(values, mine.scale);
  }

  FERRY_WORK LaneCodes quantize(const LaneChannels& rounded) const {
    const Quantizer quantizer = record_.quantizer();
    const BlockScale scale = quantizer.scale_for(rounded.largest_of_block(kBlockLanes), 1);
    const uint4 codes = rounded.encode(quantizer, scale);
    return {{{codes.x, codes.y, codes.z, codes.w}}, float_of(scale.stored)};
  }

  /// The record's padding lets the last lane store a whole vector.
  FERRY_WORK void store_record(const LaneCodes& mine, std::byte* record, int32_t unit) const {
    const int32_t channel = unit + CudaWarp::lane() * LaneChannels::kCount;
    if (channel >= record_.columns) return;
    CudaWarp::store_once(at_offset<Vector>(record, channel), mine.codes);
    if (CudaWarp::lane() % kBlockLanes != 0) return;
    CudaWarp::store_once(at_offset<uint32_t>(record, record_.scale_offset(channel)), bits_of(mine.scale));
  }

  FERRY_WORK void store_row(LaneChannels total, std::byte* row, int32_t unit) const {
    if (record_.type == Type::kFloat16) {
      // Only in this type can the total round to -0, which no combine returns. Adding it to zero gives +0.
      total.round(Type::kFloat16);
      LaneChannels from_zero{};
      from_zero.add(total, 1);
      total = from_zero;
    }
    const int32_t channel = unit + CudaWarp::lane() * LaneChannels::kCount;
    total.store(row + channel * record_.quantizer().element_bytes(), record_.columns - channel, record_.type);
  }

  const QuantizedRecord record_;
  const bool weighted_;
  UnitStream stream_;
};

/// The `Rows` of kernels/combine.hpp. One kind serves both modes.
struct QuantizingReducers {
  const ReduceGeometry& geometry;

  FERRY_WORK QuantizingReducer reducer(const CombineCall& call) const {
    return {call, geometry, CudaWarp::scratch()};
  }
  FERRY_WORK QuantizingReducer bulk_reducer(const CombineCall& call) const { return reducer(call); }
};

}  // namespace ferry
