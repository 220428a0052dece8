// The host's part of balancing: it queues the two kernels, and between them a small dispatch that gathers the
// ranks' counts. That needs no host wait, so it works in graphs, across nodes, and without excluded ranks.
#pragma once

#include <span>

#include "runtime/dispatch.hpp"

namespace ferry {

/// Checks the settings, and returns a call that has no memory yet. `hidden` is the columns of a row.
BalanceCall make_balance_call(const Balancing& balancing, int ranks, const Routing& routing, int64_t tokens,
                              int64_t hidden);

class HostBalancer {
 public:
  HostBalancer(RankContext& context, ErrorReporter& errors, CallOrder& order, HostDispatcher& dispatcher,
               const Balancing& balancing);

  Routing run(const DispatchArgs& args, const BalanceOutputs& outputs);
  const Balancing& balancing() const { return balancing_; }
  /// See `Stats::expert_rows`. The queued calls must have ended.
  std::vector<int64_t> expert_rows() const;

 private:
  /// Where the exchange stands: its calls, its regroupings, and the stream's graph capture.
  using Position = std::array<uint64_t, 3>;

  void update_nodes();
  Position position(Stream stream) const;
  BalanceCall check(const DispatchArgs& args, const BalanceOutputs& outputs);
  void gather_counts(const BalanceCall& call, Stream stream);

  RankContext& context_;
  Device& device_;
  CallOrder& order_;
  HostDispatcher& dispatcher_;
  const Balancing balancing_;
  std::vector<int32_t> node_of_;  ///< As the device has it.
  int32_t local_experts_ = 0;
  Buffer buffer_;  ///< All calls share it, since the device runs one after the other.
  BalanceMemory memory_;
  DispatchArgs gather_;
  std::span<std::byte> gather_memory_;
  std::optional<Position> gathered_at_;
};

}  // namespace ferry
