// Streams the terms of a sum through a warp's shared memory with the bulk copy engine: a piece of each
// term, then the next piece of each.
//
// A fan-in is bound by instruction issue long before bandwidth, so all that steers this stream is the
// same in every lane, and the compiler keeps it in uniform registers.
#pragma once

#include "devices/cuda/geometry.hpp"
#include "devices/cuda/warp_team.cuh"

namespace ferry {

class TermStream {
 public:
  static constexpr int kPieceBytes = FanInGeometry::kPieceBytes;
  static constexpr int kVectors = kPieceBytes / 16 / WarpTeam::kLanes;
  using Words = uint32_t[kVectors * 4];

  FERRY_WORK TermStream(std::byte* shared, int32_t stages, int32_t row_bytes) : stages_(stages), row_bytes_(row_bytes) {
    const int first = WarpTeam::warp() * stages;
    pieces_ = ptx::shared_address(shared) + first * kPieceBytes;
    barriers_ = ptx::shared_address(shared) + kMoverWarps * stages * kPieceBytes + first * kBarrierBytes;
    if (WarpTeam::lane() < stages) ptx::barrier_init(barriers_ + WarpTeam::lane() * kBarrierBytes);
    WarpTeam::sync();
  }

  /// Where in a piece the lane's vector `index` lies.
  static FERRY_WORK int32_t offset_of(int index) { return (index * WarpTeam::kLanes + WarpTeam::lane()) * 16; }

  /// Starts on the rows of the lanes in `live`.
  FERRY_WORK void open(const std::byte* row, uint32_t live) {
    row_ = row;
    live_ = to_load_ = live;
    offset_ = 0;
    claim_stages();
    for (stage_ = 0; stage_ < stages_ && offset_ < row_bytes_; ++stage_) load_next();
    stage_ = 0;
  }

  /// Beyond the end of the row, the words are junk.
  FERRY_WORK void take(Words& words) {
    await_stage();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 vector = ptx::load_shared(pieces_ + stage_ * kPieceBytes + offset_of(i));
      memcpy(words + i * 4, &vector, sizeof vector);
    }
    if (offset_ < row_bytes_) {
      hand_back();
      load_next();
    }
    stage_ = stage_ + 1 < stages_ ? stage_ + 1 : 0;
  }

  /// Moves a row through all the stages at once, untouched by the lanes. The store stays in flight.
  FERRY_WORK void copy(const std::byte* from, std::byte* to, ptx::Keep keep) {
    stage_ = 0;
    for (int32_t offset = 0; offset < row_bytes_; offset += stages_ * kPieceBytes) {
      const uint32_t bytes = lesser(stages_ * kPieceBytes, row_bytes_ - offset);
      claim_stages();
      load(from + offset, bytes);
      await_stage();
      if (ptx::elect()) {
        ptx::bulk_store(to + offset, pieces_, bytes, ptx::cache_policy(keep));
        ptx::bulk_commit();
      }
    }
  }

 private:
  /// Every lane's reads of a stage come before the engine writes it again.
  static FERRY_WORK void hand_back() {
    ptx::fence_bulk_shared();
    WarpTeam::sync();
  }

  /// The global fence extends the acquire of the rows' flags to the engine.
  static FERRY_WORK void claim_stages() {
    ptx::bulk_wait_read();
    hand_back();
    ptx::fence_bulk_global();
  }

  FERRY_WORK void await_stage() {
    ptx::barrier_wait(barriers_ + stage_ * kBarrierBytes, parities_ >> stage_ & 1);
    parities_ ^= 1U << stage_;
  }

  FERRY_WORK void load(const std::byte* from, uint32_t bytes) const {
    if (!ptx::elect()) return;
    const uint32_t barrier = barriers_ + stage_ * kBarrierBytes;
    ptx::barrier_expect(barrier, bytes);
    ptx::bulk_load(pieces_ + stage_ * kPieceBytes, from, bytes, barrier, ptx::cache_policy(ptx::Keep::kBriefly));
  }

  FERRY_WORK void load_next() {
    load(WarpTeam::shuffle(row_, lowest_bit(to_load_)) + offset_, lesser(kPieceBytes, row_bytes_ - offset_));
    to_load_ &= to_load_ - 1;
    if (to_load_ == 0) {
      to_load_ = live_;
      offset_ += kPieceBytes;
    }
  }

  const int32_t stages_;
  const int32_t row_bytes_;
  uint32_t pieces_;
  uint32_t barriers_;
  uint32_t parities_ = 0;  ///< Of each stage's next phase.
  int32_t stage_ = 0;

  const std::byte* row_ = nullptr;  ///< This lane's term.
  uint32_t live_ = 0;
  uint32_t to_load_ = 0;  ///< The lanes whose piece at `offset_` has not been asked for.
  int32_t offset_ = 0;
};

}  // namespace ferry
