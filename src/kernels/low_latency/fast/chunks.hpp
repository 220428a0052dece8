// How a fast path shares out rows and moves them. A row is cut into pieces of one vector for each lane. A
// warp takes a chunk of several pieces, and has all its loads in flight at once.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

inline constexpr int32_t kPieceBytes = TaggedPiece::kRowBytes;

/// The warps that take rows: those of all blocks but the last `spare` ones.
struct Workers {
  template <class Warp>
  FERRY_WORK Workers(const Warp& warp, int32_t warp_in_block, int32_t spare) {
    const int32_t blocks = warp.num_blocks() - spare;
    const int32_t block = warp.block_index();
    count = blocks * warp.warps_per_block();
    index = block < blocks ? warp_in_block * blocks + block : 1 << 30;
  }

  int32_t index;  ///< Beyond any work item, if this warp is not one of them.
  int32_t count;
};

/// Hands out the work items beyond those that were dealt to the workers. SMs differ in their speed, so
/// equal shares would leave the link and the memory idle while the last ones finish. The methods are
/// collective.
class Tickets {
 public:
  FERRY_WORK Tickets(uint64_t* counter, int32_t dealt, int32_t items)
      : counter_(counter), dealt_(dealt), any_(dealt < items) {}

  /// The answer is on its way while the warp does its present item.
  template <class Warp>
  FERRY_WORK void take(Warp& warp) {
    if (any_ && warp.lane() == 0) taken_ = static_cast<int32_t>(warp.add(counter_, uint64_t{1}));
  }
  /// The item of the last ticket, which may be beyond the last item.
  template <class Warp>
  FERRY_WORK int32_t item(Warp& warp) const {
    return dealt_ + warp.shuffle(taken_, 0);
  }

 private:
  uint64_t* const counter_;
  const int32_t dealt_;
  const bool any_;
  int32_t taken_ = 0;
};

/// Cuts rows into as many chunks as there are workers, or into more if a chunk would exceed `max_pieces`. A
/// work item is one chunk.
struct RowChunks {
  /// With `adds_empty`, each row ends in an empty chunk if there are workers to spare.
  FERRY_WORK RowChunks(int32_t rows, int32_t row_pieces, int32_t max_pieces, int32_t workers,
                       bool adds_empty = false) {
    if (max_pieces > 1) {
      const int32_t wanted = max(1, small_quotient(workers, max(rows, 1)));
      pieces = min(max_pieces, small_quotient(row_pieces - 1, wanted) + 1);
    }
    per_row = max_pieces > 1 ? small_quotient(row_pieces - 1, pieces) + 1 : row_pieces;
    if (adds_empty && rows * (per_row + 1) <= workers) ++per_row;
    items = rows * per_row;
  }

  FERRY_WORK int32_t row_of(int32_t item) const { return small_quotient(item, per_row); }

  int32_t pieces = 1;  ///< Of a chunk.
  int32_t per_row;
  int32_t items;
};

/// A lane's vectors of up to `kPieces` pieces of a row.
template <int kPieces>
struct LaneVectors {
  /// `left` is the number of bytes from the lane's first vector to the end of the chunk.
  template <class Load>
  FERRY_WORK void load(const std::byte* from, int32_t left, Load load) {
    from = opaque(from);
    left = opaque(left);
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kPieces; ++i) {
      if (i * kPieceBytes < left) at[i] = load(reinterpret_cast<const Vector*>(from + i * kPieceBytes));
    }
  }
  /// `is_output` keeps the vectors from pushing out of L2 what the call will still read.
  template <class Warp>
  FERRY_WORK void store(Warp& warp, std::byte* to, int32_t left, bool is_output = false) const {
    to = opaque(to);
    left = opaque(left);
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kPieces; ++i) {
      if (i * kPieceBytes >= left) continue;
      Vector* place = at_offset<Vector>(to, i * kPieceBytes);
      is_output ? warp.store_last(place, at[i]) : warp.store_once(place, at[i]);
    }
  }

  Vector at[kPieces] = {};
};

/// A lane's share of one piece as tagged data. Making it is collective.
class TaggedLane {
 public:
  template <class Warp>
  FERRY_WORK TaggedLane(Warp& warp, const Vector& vector, int32_t offset, uint32_t tag)
      : place_(offset),
        head_{{vector.words[0], vector.words[1], vector.words[2]}, tag},
        tail_{{vector.words[3], warp.shuffle(vector.words[3], (warp.lane() + 1) % Warp::kLanes),
               warp.shuffle(vector.words[3], (warp.lane() + 2) % Warp::kLanes)},
              tag} {}

  template <class Warp>
  FERRY_WORK void store(Warp& warp, std::byte* pieces) const {
    warp.store_atomic(place_.head(pieces), head_);
    if (place_.writes_tail()) warp.store_atomic(place_.tail(pieces), tail_);
  }

 private:
  TaggedVector place_;
  Tagged head_;
  Tagged tail_;
};

}  // namespace ferry
