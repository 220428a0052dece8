// Balances the routings of a whole group in one process, for `ferry plan` and `ferry bench`. It runs the same
// kernels as an exchange, on the CPU, so it makes the same plan.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ferry/balancing.hpp"

namespace ferry {

class Device;
struct BalanceCall;

class BalanceEstimate {
 public:
  /// `nodes` has each rank's node.
  BalanceEstimate(const Balancing& balancing, std::vector<int32_t> nodes, int64_t hidden, int64_t topk);

  /// Notes the routing of one rank, as [tokens][topk]. A rank without one sends no rows.
  void count(int source, std::span<const int64_t> ids);
  /// Once all are counted: replaces a rank's ids by slots.
  void assign(int source, std::span<int64_t> ids);
  /// After any `assign`: each slot's expert, or -1.
  const std::vector<int32_t>& slot_experts() const { return slot_experts_; }

 private:
  BalanceCall count_parts(int source, std::span<const int64_t> ids);

  Balancing balancing_;
  std::vector<int32_t> nodes_;
  int32_t ranks_;
  int64_t hidden_;
  int64_t topk_;
  std::shared_ptr<Device> device_;
  uint64_t arrivals_ = 0;
  std::vector<int32_t> slot_experts_;
  std::vector<int32_t> part_counts_;
  std::vector<int32_t> all_counts_;
};

}  // namespace ferry
