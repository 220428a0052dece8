// Loads the operands for quantizing_reducer.cuh, pipelined through a warp's shared memory: a unit of 512
// channels of each operand, then the next unit of each. An operand is a row or a `QuantizedRecord`.
//
// Adjacent lanes copy adjacent vectors, so that each request takes whole sectors. A lane then sums 16
// adjacent channels, which other lanes have copied. So unlike an `OperandStream`, this needs the warp's
// barrier.
#pragma once

#include "backend/cuda/geometry.hpp"
#include "backend/cuda/quantize.cuh"

namespace ferry {

/// A lane's channels of a record, and the scale of their block.
struct LaneCodes {
  Vector codes;
  float scale;
};

/// All methods are collective. Channels beyond the end of a row are given as zeros.
class UnitStream {
 public:
  static constexpr int32_t kUnit = Quantizer::kUnit;

  /// `buffer` is the warp's. Rows in FP32, or that are not `aligned`, are loaded only when they are taken.
  FERRY_WORK UnitStream(uint32_t buffer, const ReduceGeometry& geometry, QuantizedRecord record, bool aligned)
      : record_(record),
        packed_(aligned && record.type != Type::kFloat32),
        stages_(geometry.stages * kStagesInPiece),
        // The shuffle hides that part of the address is uniform: see `ptx::async_load`.
        first_(CudaWarp::shuffle(buffer + lane_offset(), CudaWarp::lane())),
        stage_(first_) {}

  /// Starts on a range of channels of each lane's operand, and returns the lanes that have one. All that an
  /// earlier call started must have been taken.
  FERRY_WORK uint32_t open(const Operand& mine, Part::Range range) {
    if constexpr (kLinkDelayNs > 0) remote_ = CudaWarp::ballot(mine.remote) != 0;
    trip_ = LinkTrip(CudaClock{});
    taken_ = 0;
    row_ = mine.row;
    live_ = to_load_ = CudaWarp::ballot(mine.row != nullptr);
    records_ = CudaWarp::ballot(mine.is_record);
    next_ = range.begin;
    end_ = range.end;
    FERRY_ROLLED
    for (int32_t i = 0; i < (live_ != 0 ? stages_ : 0); ++i) refill();
    return live_;
  }

  FERRY_WORK bool is_record(int lane) const { return (records_ >> lane & 1) != 0; }

  /// These two take the next in the stream, which is the unit from the channel `unit` on.
  FERRY_WORK LaneChannels take_row(int lane, int32_t unit) {
    const int32_t channel = unit + lane_offset();
    LaneChannels channels;
    wait();
    if (packed_) {
      LaneChannels::Packed packed;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint4 vector =
            channel + i * 8 < end_ ? ptx::load_shared(stage_ + lane_offset() + i * 16) : uint4{};
        memcpy(packed.words + i * 4, &vector, sizeof vector);
      }
      channels.unpack(packed, record_.type);
    } else {
      channels.load(CudaWarp::shuffle(row_, lane) + channel * record_.quantizer().element_bytes(),
                    end_ - channel, record_.type);
    }
    release();
    return channels;
  }
  FERRY_WORK LaneCodes take_record(int32_t unit) {
    wait();
    const uint4 codes = unit + lane_offset() < end_ ? ptx::load_shared(stage_) : uint4{};
    const uint32_t scales = stage_ - lane_offset() + kUnit;
    const uint32_t scale = ptx::load_shared_word(scales + lane_offset() / QuantizedRecord::kBlock * 4);
    release();
    return {{{codes.x, codes.y, codes.z, codes.w}}, float_of(scale)};
  }

 private:
  /// A stage holds a unit of a 2-byte type, or the codes of a unit and then their scales.
  static constexpr int32_t kStageBytes = kUnit * 2;
  static constexpr int32_t kStagesInPiece = ReduceGeometry::kPieceBytes / kStageBytes;
  static constexpr int kVectors = 2;  ///< Of each lane.
  static constexpr int32_t kVectorStride = CudaWarp::kLanes * 16;
  static_assert(LaneChannels::kCount == 16 && QuantizedRecord::kUnitScaleBytes == 16);

  /// This lane's first channel in a unit. It is also the first byte that it copies of a stage.
  static FERRY_WORK int32_t lane_offset() { return CudaWarp::lane() * 16; }

  FERRY_WORK void wait() {
    // All stages are in flight together.
    if (kLinkDelayNs > 0 && taken_++ % stages_ == 0) {
      trip_.hold(CudaClock{}, remote_);
      trip_ = LinkTrip(CudaClock{});
    }
    if (stages_ == ReduceGeometry::kManyStages * kStagesInPiece) {
      ptx::async_wait<ReduceGeometry::kManyStages * kStagesInPiece - 1>();
    } else {
      ptx::async_wait<ReduceGeometry::kFewStages * kStagesInPiece - 1>();
    }
    CudaWarp::sync();
  }

  /// Every lane has read the stage before any lane copies into it.
  FERRY_WORK void release() {
    CudaWarp::sync();
    refill();
  }

  /// Commits a group even when no unit is left, so that the oldest group is always the next unit.
  FERRY_WORK void refill() {
    if (next_ < end_) {
      const int lane = lowest_bit(to_load_);
      const std::byte* row = CudaWarp::shuffle(row_, lane);
      if (is_record(lane)) {
        if (next_ + lane_offset() < end_) ptx::async_load(stage_, row + next_ + lane_offset());
        if (CudaWarp::lane() == 0) ptx::async_load(stage_ + kUnit, row + record_.scale_offset(next_));
      } else if (packed_) {
        const int32_t offset = next_ * 2 + lane_offset();
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          if (offset + i * kVectorStride < end_ * 2) {
            ptx::async_load(stage_ + i * kVectorStride, row + offset + i * kVectorStride);
          }
        }
      }
      to_load_ &= to_load_ - 1;
      if (to_load_ == 0) {
        to_load_ = live_;
        next_ += kUnit;
      }
    }
    ptx::async_commit();
    stage_ += kStageBytes;
    if (stage_ == first_ + stages_ * kStageBytes) stage_ = first_;
  }

  const QuantizedRecord record_;
  const bool packed_;
  const int32_t stages_;
  const uint32_t first_;  ///< This lane's address in the first stage.
  uint32_t stage_;

  const std::byte* row_ = nullptr;  ///< This lane's operand.
  uint32_t live_ = 0;
  uint32_t records_ = 0;
  uint32_t to_load_ = 0;  ///< The lanes whose unit at the channel `next_` has not been asked for.
  int32_t next_ = 0;
  int32_t end_ = 0;

  // For a link delay.
  LinkTrip trip_{CudaClock{}};
  bool remote_ = false;
  int32_t taken_ = 0;
};

}  // namespace ferry
