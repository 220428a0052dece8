// The CPU backend: the calling thread runs each step of a call to its end.
#pragma once

#include "backend/cpu/output_cache.hpp"
#include "backend/cpu/quantize.hpp"
#include "backend/cpu/sum.hpp"
#include "backend/device.hpp"

namespace ferry {

class CpuDevice : public Device {
 public:
  explicit CpuDevice(const Settings& settings)
      : quantize_row_(choose_quantize_row(settings.widest_isa)),
        sum_rows_(choose_sum_rows(settings.widest_isa)),
        overlaps_passes_(settings.overlap_passes == Toggle::kOn) {}

  Cliques find_cliques(const Group& group, double timeout_seconds) override;
  Connection connect(const Group& group, const Nodes& nodes, const Config& config) override;
  std::function<void()> save_connection() override;
  void prepare_window(int64_t bytes) override;
  Windows map_windows(const Group& group, const std::vector<int>& members, int64_t bytes,
                      double timeout_seconds) override;
  bool overlaps_passes(int64_t /*buffer_bytes*/) const override { return overlaps_passes_; }
  void trim() override { outputs_ = std::make_shared<OutputCache>(); }
  Buffer allocate_status() override { return std::make_shared<int32_t>(0); }
  void read(void* to, const void* from, int64_t bytes) override;
  Report& report() override { return report_; }
  int32_t ring_depth_to_use(const Ring& ring) const override;
  void dispatch_layout(const Node& node, const DispatchLayoutCall& call, Stream stream) override;
  void balance(const Node& node, const BalanceCall& call, Stream stream) override;
  void probe_link(const Node& node, const LinkProbeCall& call, Stream stream) override;
  void plan(const Node& node, const PlanCall& call, Stream stream) override;
  void dispatch(const Node& node, const DispatchCall& call, Stream stream) override;
  void combine(const Node& node, const CombineCall& call, Stream stream) override;
  Buffer allocate(int64_t bytes, Stream stream) override;
  NetworkTraits network_traits() override;
  Buffer allocate_host(int64_t bytes) override;
  void wake(const Node& node) override;

 private:
  QuantizeRow quantize_row_;
  SumRows sum_rows_;
  bool overlaps_passes_;
  Report report_{};
  PreparedWindow prepared_;
  std::shared_ptr<OutputCache> outputs_ = std::make_shared<OutputCache>();
  std::vector<std::byte> scratch_ = std::vector<std::byte>(kScratchBytes);
  int64_t cores_per_rank_ = 0;
  uint32_t spins_ = 0;
};

}  // namespace ferry
