#include "runtime/balance_estimate.hpp"

#include "backend/cpu/cpu_device.hpp"
#include "runtime/balancer.hpp"

namespace ferry {

BalanceEstimate::BalanceEstimate(const Balancing& balancing, std::vector<int32_t> nodes, int64_t hidden,
                                 int64_t topk)
    : balancing_(balancing),
      nodes_(std::move(nodes)),
      ranks_(static_cast<int32_t>(nodes_.size())),
      hidden_(hidden),
      topk_(topk),
      device_(std::make_shared<CpuDevice>(Settings{})),
      slot_experts_(balanced_slots(balancing, ranks_), -1),
      part_counts_(BalanceCall::kMaxParts * balancing.num_experts) {
  require_range("topk", topk, 1, kMaxTopk);
  for (int rank = 0; rank < ranks_; ++rank) count(rank, {});
}

BalanceCall BalanceEstimate::count_parts(int source, std::span<const int64_t> ids) {
  require_range("source", source, 0, ranks_ - 1);
  const int64_t tokens = std::ssize(ids) / topk_;
  require_range("the number of tokens in ids", tokens, 0, kMaxTokens);
  const Routing routing{ids.data(), Routing::Kind::kInt64, topk_, balancing_.num_experts};
  BalanceCall call = make_balance_call(balancing_, ranks_, routing, tokens, hidden_);
  all_counts_.resize(static_cast<size_t>(ranks_) * call.row_words());
  call.rank = source;
  call.memory = {.node_of = nodes_.data(),
                 .arrivals = &arrivals_,
                 .part_counts = part_counts_.data(),
                 .own_counts = all_counts_.data() + int64_t{source} * call.row_words(),
                 .all_counts = all_counts_.data(),
                 .num_sources = &ranks_};
  device_->balance({}, call, nullptr);
  return call;
}

void BalanceEstimate::count(int source, std::span<const int64_t> ids) { count_parts(source, ids); }

void BalanceEstimate::assign(int source, std::span<int64_t> ids) {
  const std::vector<int64_t> given(ids.begin(), ids.end());
  BalanceCall call = count_parts(source, given);
  call.step = BalanceCall::Step::kAssign;
  call.out = {.routing = ids.data(), .slot_experts = slot_experts_.data()};
  device_->balance({}, call, nullptr);
}

}  // namespace ferry
