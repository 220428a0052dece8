// The send buffer: the part of a window through which a rank's rows pass in a high-throughput call with a
// local pass. The rank writes it, and the peers read it. See kernels/high_throughput/buffer_rounds.hpp.
//
// All calls share one, since such a call ends only when the peers have read all of it.
//
// Without NVLink a call takes the same rounds, but is *pushed*: its records go into the memory of their
// readers' rings, and the send buffer is not used.
#pragma once

#include "common/node.hpp"

namespace ferry {

struct SendBuffer {
  /// What one kernel does of a call.
  enum class Step : uint8_t {
    kAllRounds,   ///< The whole call.
    kFirstPass,   ///< Fills the buffer for the first round. It waits for nothing, and uses no link.
    kLaterPass,   ///< The same for another round.
    kOneRound,    ///< The rest of that round.
    kLastRounds,  ///< The same, and then all later rounds, whole.
  };

  /// 0 if the call takes no rounds. If it is pushed, these are the tokens of a round.
  int32_t records = 0;
  int32_t num_peers = 0;
  int32_t table_tokens = 0;
  Step step = Step::kAllRounds;
  bool pushed = false;
  /// Whether a combine's later passes overlap its rounds. A `kOneRound` then follows another.
  bool overlaps = false;
  bool follows_round = false;
  bool spare = false;  ///< Whether a `kLaterPass` is for a round that only uneven loads bring about.
  int64_t record_bytes = 0;

  /// With the records and peer indices of `ring`. A round holds at least two tokens of every rank.
  static SendBuffer make(const Node& node, const Ring& ring) {
    const int64_t records = min(node.layout.send_buffer_bytes / ring.record_bytes, kMaxTokens);
    if (records < 2 * node.ranks) return {};
    const int64_t table_tokens = min(node.layout.data_bytes / 4 / ring.num_peers, kMaxTokens);
    return {.records = static_cast<int32_t>(records),
            .num_peers = ring.num_peers,
            .table_tokens = static_cast<int32_t>(table_tokens),
            .record_bytes = ring.record_bytes};
  }

  /// If a ring holds this many tokens of each rank.
  static SendBuffer for_pushes(int32_t tokens) {
    return tokens < Ring::kMinDepth ? SendBuffer{} : SendBuffer{.records = tokens, .pushed = true};
  }

  FERRY_SHARED bool used() const { return records > 0; }
  FERRY_SHARED bool has_local_pass() const { return used() && !pushed; }
  /// Whether the step has the pass for the next round.
  FERRY_SHARED bool fills_ahead() const { return overlaps && step == Step::kOneRound; }
  FERRY_SHARED static bool ends_call(Step step) {
    return step == Step::kAllRounds || step == Step::kLastRounds;
  }
  FERRY_SHARED static bool is_pass(Step step) { return step == Step::kFirstPass || step == Step::kLaterPass; }
  /// Whether the kernel of a combine may start before the one before it has ended.
  FERRY_SHARED static bool starts_early(Step step) {
    return step != Step::kAllRounds && step != Step::kFirstPass;
  }
  FERRY_SHARED static bool follows_pass(Step step) {
    return step == Step::kOneRound || step == Step::kLastRounds;
  }

  /// A dispatch numbers its records by token, and a combine by task.
  FERRY_SHARED std::byte* record(const Node& node, int32_t rank, int32_t number) const {
    return node.windows[rank] + node.layout.send_buffer_offset() + number % records * record_bytes;
  }

  /// In a combine, the slot's `data` on a token's rank is a table with the number of each partial's record.
  FERRY_SHARED int32_t& table_entry(std::byte* data, int32_t token, int32_t peer_index) const {
    return at_offset<int32_t>(data, 0)[int64_t{token % table_tokens} * num_peers + peer_index];
  }
};

}  // namespace ferry
