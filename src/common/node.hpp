// What every kernel is told about its rank: the windows of its node, the network, and where to report to the
// host.
#pragma once

#include "common/window_layout.hpp"

namespace ferry {

/// Host memory through which the warps report to the host. Each flag is stored after the fields below it.
struct Report {
  static constexpr int64_t kRejected = 0xffffffff;  ///< In place of the rows, for a bad id.
  static constexpr int64_t kFlagged = 0x80000000;   ///< Beside the rows: see `Signature::kFlag`.

  /// The output size of the last dispatch whose size is known. As one word, it needs no fence across PCIe.
  uint64_t size;
  FERRY_SHARED static uint64_t size_word(uint32_t serial, int64_t rows) {
    return uint64_t{serial} << 32 | rows;
  }

  uint64_t bad_calls;  ///< Dispatches that met an expert id out of range.
  BadId bad_id;

  // Mistakes that fail no call. Each is one word, which the host clears when it raises the error.
  uint64_t overflow;  ///< A dispatch of this rank lost rows to its capacity.
  FERRY_SHARED static uint64_t overflow_word(int32_t capacity, int32_t dropped) {
    return static_cast<uint64_t>(capacity) << 32 | static_cast<uint32_t>(dropped);
  }
  uint64_t lost_rows;  ///< A combine followed such a dispatch on some rank. This is that rank plus 1.
  uint64_t unsent_id;  ///< A combine was given an id that its dispatch was not.
  FERRY_SHARED static uint64_t cell_word(int32_t token, int32_t column) {
    return static_cast<uint64_t>(token + 1) << 32 | static_cast<uint32_t>(column);
  }

  uint64_t error_word;  ///< Non-zero once a call has failed.
  uint64_t failed_epoch;
  bool suspects[kMaxRanks];

  // A call that may skip ranks repeats these while it waits long. See `stamp`.
  uint64_t waiting_epoch;
  uint64_t waiting;
  uint64_t awaited;  ///< With a rank from which it waits for something over the network.
  uint64_t overdue;  ///< The timeout has passed. With the number of `silent` ranks that the warps knew of.
  /// A value, and the `running_ticks` at which it held.
  FERRY_SHARED static uint64_t stamp(uint64_t ticks, uint32_t value) { return ticks << 32 | value; }

  /// The host writes this, to end every wait with a failure that it knows of. See `raise_abort`.
  alignas(kLineBytes) uint64_t abort_word;
  /// The ticks for which the host's process has run, without those in which it was stopped. 0 if unknown.
  uint64_t running_ticks;
  /// The ranks that the hosts have found silent, 32 in each word. Until a regrouping, bits are only set.
  uint64_t silent[kMaxRanks / 32];
  /// A tick is about a millisecond, so that 32 bits can count any wait.
  FERRY_SHARED static constexpr int64_t ticks_in(int64_t ns) { return ns >> 20; }
};

/// The ranks that map each other's windows, as one of them sees them.
struct Node {
  int32_t rank = 0;  ///< Within the node.
  int32_t ranks = 0;
  int32_t group_rank = 0;
  int32_t group_ranks = 0;
  int64_t timeout_ns = 0;
  /// How much longer a wait may last because the host's process is stopped, or has died under its kernel.
  int64_t longest_stop_ns = 0;
  /// Whether a call must wait for the peers that read its slot, because a window dies with its owner.
  bool await_readers = false;
  /// Whether packets are written to their readers' slots, so that a slow link works during the send half.
  /// A group of one node then pushes its large batches too: see send_buffer.hpp.
  bool push = false;
  int32_t sized_tokens = 0;  ///< See `LowLatencySizes`.
  WindowLayout layout;
  Report* report = nullptr;
  int32_t* status = nullptr;  ///< See `Exchange::status`.
  bool* skipped = nullptr;    ///< See `Exchange::skip_silent_ranks`.
  Network net;
  std::byte* windows[kMaxNodeRanks] = {};  ///< That of an excluded rank must not be touched.

  FERRY_SHARED bool across() const { return ranks < group_ranks; }
};

}  // namespace ferry
