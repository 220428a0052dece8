// What a warp knows throughout one step of a call: the call's epoch, where things lie in the node's windows,
// and which ranks take part.
//
// A step is one kernel launch: a whole call, one of its halves, or its planning. The other files of this
// folder are functions on a `WarpContext`. Those that can wait are collective over the warp, and return false
// once the call has failed.
//
// An excluded rank keeps its position. It has no tokens, no top-k entry goes to it, and nobody waits for it
// or touches its window. What it would have written in the others' windows stays zero.
#pragma once

#include <type_traits>

#include "common/calls.hpp"
#include "kernels/primitives/link_delay.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

inline constexpr int32_t kNobody = -1;

/// A GPU's warp goes to a function that is out of line by value, or its members could not stay in registers.
template <class Warp>
using WarpArgument = std::conditional_t<sizeof(Warp) <= 8, Warp, Warp&>;

/// The part of one rank's window that a call uses.
struct Slot {
  SlotHead* head;
  std::byte* tagged;
  uint64_t* flags;
  std::byte* data;
};

template <class Warp>
struct WarpContext {
  FERRY_WORK WarpContext(Warp& warp, const Node& node, Halves halves)
      : warp(warp), node(node), halves(halves), state(control(node.rank).state) {
    set_epoch(load_epoch());
  }

  // The fast path calls these two apart, so that its first loads do not wait for this one.
  FERRY_WORK uint64_t load_epoch() const {
    return *(halves.sends() ? &state.epoch : state.sent_epochs + halves.epoch_index);
  }
  FERRY_WORK void set_epoch(uint64_t loaded) {
    epoch = loaded + (halves.sends() ? 1 : 0);
    slot_offset = node.layout.slot_offset(slot_index());
  }

  Warp& warp;
  const Node& node;
  const Halves halves;
  State& state;
  uint64_t epoch = 0;       ///< The number of the call.
  int64_t slot_offset = 0;  ///< Of the call's slot in every window.
  int64_t link_bytes = 0;   ///< What this lane has yet to add to the statistics.
  uint64_t arrivals = 0;    ///< At the grid barriers of this step so far.
  /// The fast path gives up if any rank is excluded. As a constant, this keeps that question out of its code.
  bool fast_path = false;
  bool skips =
      false;  ///< Whether the call goes on without a silent rank: see skipping.hpp. Never on the fast path.
  /// Across nodes, once the headers are in: whether any rank is skipped. It spares healthy calls some loads.
  bool any_skipped = false;
  bool has_headers = false;
  /// Whether this block lies beyond the call's SMs, and only takes part in a local pass: see
  /// buffer_rounds.hpp.
  bool beyond_budget = false;
  bool all_fast =
      false;  ///< In the last warp: whether every block was on the fast path, so that none has failed.

  // Addresses. A rank is given by its position: see cluster.hpp.

  FERRY_WORK Control& control(int32_t rank) const { return *at_offset<Control>(node.windows[rank], 0); }
  FERRY_WORK int32_t slot_index() const { return static_cast<int32_t>(epoch % kSlots); }
  FERRY_WORK Slot slot(int32_t rank) const { return slot_at(node.windows[rank] + slot_offset); }
  FERRY_WORK Slot slot(int32_t rank, int32_t index) const {
    return slot_at(node.windows[rank] + node.layout.slot_offset(index));
  }
  FERRY_WORK Slot slot_at(std::byte* base) const {
    return {at_offset<SlotHead>(base, 0), base + WindowLayout::kHeadBytes,
            at_offset<uint64_t>(base, WindowLayout::kFlagsOffset), base + node.layout.data_offset()};
  }
  FERRY_WORK SlotHead& own_head() const { return *slot(node.rank).head; }
  FERRY_WORK const Cluster& cluster() const { return node.net.net_region->cluster; }
  FERRY_WORK const Connections& connections() const { return cluster().connections; }
  FERRY_WORK int32_t position_of(int32_t rank) const {
    return node.across() ? cluster().position_of[rank] : rank;
  }
  FERRY_WORK int32_t group_rank(int32_t position) const {
    return node.across() ? cluster().rank_at[position] : position;
  }
  /// Where this node keeps what a rank of another node sends.
  FERRY_WORK RecvStaging staging(int32_t position) const {
    const RemoteRank remote = cluster().remote_ranks[position];
    std::byte* base =
        connections().message_memory[remote.relay] + node.net.staging_layout.offset_of(remote.staging_index);
    return {at_offset<uint64_t>(base, 0), at_offset<int64_t>(base, StagingLayout::kRecordOffsetsOffset),
            base + StagingLayout::kDataOffset};
  }
  /// Where a rank of this node keeps the packets of a call that came from other nodes.
  FERRY_WORK std::byte* packets_at(int32_t rank, uint64_t call) const {
    return connections().message_memory[rank] + connections().packets_offset +
           static_cast<int64_t>(call % kSlots) * connections().packets_bytes;
  }

  // Who takes part.

  FERRY_WORK bool any_excluded() const { return !fast_path && state.excluded_ranks.any != 0; }
  FERRY_WORK bool excluded(int32_t position) const { return !fast_path && state.excluded_ranks.at[position]; }
  FERRY_WORK bool expert_excluded(const Shape& shape, int32_t id) const {
    return excluded(position_of(shape.rank_of(id)));
  }
  /// This can become true at any moment, so it serves only to stop waiting and writing.
  FERRY_WORK bool to_skip(int32_t rank) const {
    return skips && rank >= 0 && rank != node.rank && warp.load_flag(control(node.rank).to_skip + rank) != 0;
  }
  /// The same for whether the others skip this rank.
  FERRY_WORK bool left_out() const {
    return skips && warp.load_flag(control(node.rank).to_skip + node.rank) != 0;
  }
  /// Once the headers are in: whether this call leaves out all that the rank sent.
  FERRY_WORK bool skipped(int32_t rank) const { return skips && warp.load_flag(state.skipped + rank) != 0; }

  /// Calls `visit(rank)` in one lane for each rank of the node that is neither excluded nor to be skipped.
  template <class Visit>
  FERRY_WORK void for_each_present(Visit visit) {
    for_each(warp, node.ranks, [&](int32_t rank) {
      if (!excluded(rank) && !to_skip(rank)) visit(rank);
    });
  }
  template <class Test>
  FERRY_WORK bool any_rank(Test test) {
    return any_position(node.ranks, test);
  }
  template <class Test>
  FERRY_WORK bool any_position(int32_t positions, Test test) {
    bool any = false;
    for_each(warp, positions, [&](int32_t rank) { any = test(rank) || any; });
    return warp.ballot(any) != 0;
  }
};

}  // namespace ferry
