// Loads the operands for reduce.cuh, pipelined through a warp's shared memory: a piece of each operand, then
// the next piece of each. Every lane copies the bytes that it will sum, so no barrier is needed. A caller
// that lays out the stages in another way gives its own `copy` and `read`.
//
// The bulk copy engine is no use for this. It needs transfers of 7 KB to reach its rate, and brings an SM
// only 29 GB/s in pieces that fit the sums' registers, where these copies bring 99 (both on an H100).
#pragma once

#include "backend/cuda/cuda_warp.cuh"
#include "backend/cuda/geometry.hpp"

namespace ferry {

/// `kKeep` is for the operands in L2.
template <ptx::Keep kKeep>
class OperandStream {
 public:
  static constexpr int kPieceBytes = ReduceGeometry::kPieceBytes;
  static constexpr int kVectorStride = CudaWarp::kLanes * 16;
  static constexpr int kVectors = kPieceBytes / kVectorStride;
  using Words = uint32_t[kVectors * 4];

  /// `buffer` is the warp's.
  FERRY_WORK OperandStream(uint32_t buffer, int32_t stages)
      : stages_(stages),
        // The shuffle hides that part of the address is uniform: see `ptx::async_load`.
        first_(CudaWarp::shuffle(buffer + lane_offset(), CudaWarp::lane())),
        stage_(first_) {}

  /// Where in a piece the lane's first vector lies.
  static FERRY_WORK int32_t lane_offset() { return CudaWarp::lane() * 16; }

  /// Asks for the piece at `offset` of `row`, which is the operand of `lane`. `stage` is the address of this
  /// lane's first vector.
  struct CopyRow {
    FERRY_WORK void operator()(uint32_t stage, int /*lane*/, const std::byte* row, int32_t offset,
                               int32_t row_bytes) const {
      const std::byte* from = row + offset + lane_offset();
      const int32_t left = row_bytes - offset - lane_offset();
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * kVectorStride >= left) continue;
        ptx::async_load<kKeep>(stage + i * kVectorStride, from + i * kVectorStride);
      }
    }
  };

  /// Starts on the rows of the lanes in `live`. `remote` says whether this lane's is a peer's.
  template <class Copy = CopyRow>
  FERRY_WORK void open(const std::byte* row, int32_t row_bytes, uint32_t live, bool remote, Copy copy = {}) {
    if constexpr (kLinkDelayNs > 0) remote_ = CudaWarp::ballot(remote) != 0;
    trip_ = LinkTrip(CudaClock{});
    arrived_ = 0;
    row_ = row;
    row_bytes_ = row_bytes;
    live_ = to_load_ = live;
    offset_ = 0;
    FERRY_ROLLED
    for (int32_t i = 0; i < stages_; ++i) refill(copy);
  }

  /// Beyond the end of the row, the words are junk.
  FERRY_WORK void take(Words& words) {
    take(CopyRow{}, [&](uint32_t stage) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint4 vector = ptx::load_shared(stage + i * kVectorStride);
        memcpy(words + i * 4, &vector, sizeof vector);
      }
    });
  }

  /// Calls `read(stage)` once this lane's copies of the next piece have arrived.
  template <class Copy, class Read>
  FERRY_WORK void take(Copy copy, Read read) {
    // All stages are in flight together.
    if (kLinkDelayNs > 0 && arrived_-- == 0) {
      arrived_ = stages_ - 1;
      trip_.hold(CudaClock{}, remote_);
      trip_ = LinkTrip(CudaClock{});
    }
    if (stages_ == ReduceGeometry::kManyStages) {
      ptx::async_wait<ReduceGeometry::kManyStages - 1>();
    } else {
      ptx::async_wait<ReduceGeometry::kFewStages - 1>();
    }
    read(stage_);
    refill(copy);
  }

 private:
  /// Commits a group even when no piece is left, so that the oldest group is always the next piece.
  template <class Copy>
  FERRY_WORK void refill(Copy copy) {
    if (offset_ < row_bytes_) {
      const int lane = lowest_bit(to_load_);
      copy(stage_, lane, CudaWarp::shuffle(row_, lane), offset_, row_bytes_);
      to_load_ &= to_load_ - 1;
      if (to_load_ == 0) {
        to_load_ = live_;
        offset_ += kPieceBytes;
      }
    }
    ptx::async_commit();
    stage_ += kPieceBytes;
    if (stage_ == first_ + stages_ * kPieceBytes) stage_ = first_;
  }

  const int32_t stages_;
  const uint32_t first_;  ///< This lane's address in the first stage.
  uint32_t stage_;

  const std::byte* row_ = nullptr;  ///< This lane's operand.
  int32_t row_bytes_ = 0;
  uint32_t live_ = 0;
  uint32_t to_load_ = 0;  ///< The lanes whose piece at `offset_` has not been asked for.
  int32_t offset_ = 0;

  // For a link delay.
  LinkTrip trip_{CudaClock{}};
  bool remote_ = false;
  int32_t arrived_ = 0;  ///< Pieces whose trip is over.
};

}  // namespace ferry
