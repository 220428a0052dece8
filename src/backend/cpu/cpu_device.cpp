#include "backend/cpu/cpu_device.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cfenv>

#include "backend/cpu/cpu_warp.hpp"
#include "backend/cpu/row_operations.hpp"
#include "backend/cpu/shared_memory.hpp"
#include "bootstrap/affinity.hpp"
#include "bootstrap/futex.hpp"
#include "kernels/balance/balance.hpp"
#include "kernels/combine.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/link_probe.hpp"
#include "kernels/plan/dispatch_layout.hpp"

namespace ferry {
namespace {

/// Rounds to nearest and keeps subnormals, whatever mode the caller's thread is in.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

/// Half a ring each way gives the most work between sleeps.
Tuning tuning_for(const Ring& ring) { return {1, ring.depth / 2}; }

/// A fresh output of the caller's otherwise costs a page fault every 4 KiB, which takes longer than writing
/// it.
void prefer_huge_pages(std::byte* memory, int64_t bytes) {
  const auto address = reinterpret_cast<std::intptr_t>(memory);
  const int64_t skipped = round_up(address, kHugePage) - address;
  const int64_t whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(memory + skipped, whole, MADV_HUGEPAGE);
}

}  // namespace

Cliques CpuDevice::find_cliques(const Group& group, double /*timeout_seconds*/) {
  Cliques hosts = find_hosts(group);
  cores_per_rank_ = std::ssize(allowed_cpus()) / std::ranges::count(hosts.labels, hosts.labels[group.rank]);
  return hosts;
}

Device::Connection CpuDevice::connect(const Group& /*group*/, const Nodes& nodes, const Config& /*config*/) {
  // Spinning for some 50 us avoids most sleeps, unless it takes a core from the awaited rank or proxy.
  spins_ = cores_per_rank_ >= (nodes.count() > 1 ? 2 : 1) ? 1000 : 0;
  return {};
}

std::function<void()> CpuDevice::save_connection() {
  return [this, saved = spins_] { spins_ = saved; };
}

void CpuDevice::prepare_window(int64_t bytes) {
  prepared_ = {};
  if (bytes > 0) prepared_ = {bytes, SharedMemory().create(bytes)};
}

Windows CpuDevice::map_windows(const Group& group, const std::vector<int>& members, int64_t bytes,
                               double timeout_seconds) {
  SharedMemory memory;
  return ferry::map_windows(group, members, memory, bytes, timeout_seconds, prepared_);
}

void CpuDevice::read(void* to, const void* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes / 8; ++i) {
    static_cast<uint64_t*>(to)[i] = HostMemory::load_flag(static_cast<const uint64_t*>(from) + i);
  }
}

/// The rank wakes its proxy for each command, so only arrivals wait for the proxy's sleep to end.
Device::NetworkTraits CpuDevice::network_traits() {
  using namespace std::chrono_literals;
  return {cores_per_rank_ >= 1 ? 200us : 0us, 10ms};
}

Buffer CpuDevice::allocate_host(int64_t bytes) { return map_private_memory(bytes); }

void CpuDevice::wake(const Node& node) { futex::wake(futex_of(node, node.rank)); }

/// A ring that stays in cache spares each row a trip through memory.
int32_t CpuDevice::ring_depth_to_use(const Ring& ring) const {
  constexpr int64_t kCachedBytes = 1 << 20;
  return static_cast<int32_t>(min<int64_t>(ring.depth, max<int64_t>(32, kCachedBytes / ring.record_bytes)));
}

void CpuDevice::dispatch_layout(const Node& node, const DispatchLayoutCall& call, Stream /*stream*/) {
  std::fill_n(call.counts, call.length(), 0);
  CpuWarp warp(node, spins_, scratch_.data(), on_wait);
  count_dispatch_layout(warp, call);
}

void CpuDevice::balance(const Node& node, const BalanceCall& call, Stream /*stream*/) {
  CpuWarp warp(node, spins_, scratch_.data(), on_wait);
  run_balance(warp, call);
}

void CpuDevice::probe_link(const Node& node, const LinkProbeCall& call, Stream /*stream*/) {
  CpuWarp warp(node, spins_, scratch_.data(), on_wait);
  LinkProbe(warp, call).run();
}

void CpuDevice::plan(const Node& node, const PlanCall& call, Stream /*stream*/) {
  CpuWarp warp(node, spins_, scratch_.data(), on_wait);
  with_scope(node,
             [&](auto scope) { run_plan<PlanRelay<scope == Scope::kAcross, CpuWarp>>(warp, node, call); });
}

void CpuDevice::dispatch(const Node& node, const DispatchCall& call, Stream /*stream*/) {
  // Most of a masked output is never touched.
  if (call.plan.route.expert_rows == 0) {
    prefer_huge_pages(call.fields[0].output, call.rows * call.fields[0].bytes);
  }
  const DefaultArithmetic arithmetic;
  CpuWarp warp(node, spins_, scratch_.data(), on_wait);
  with_scope(node, [&](auto scope) {
    run_dispatch<scope>(warp, CpuRows{quantize_row_, sum_rows_}, node, call, tuning_for(call.ring));
  });
}

void CpuDevice::combine(const Node& node, const CombineCall& call, Stream /*stream*/) {
  prefer_huge_pages(call.output, call.output_bytes());
  const DefaultArithmetic arithmetic;
  CpuWarp warp(node, spins_, scratch_.data(), on_wait);
  with_scope(node, [&](auto scope) {
    run_combine<scope>(warp, CpuRows{quantize_row_, sum_rows_}, node, call, tuning_for(call.ring));
  });
}

Buffer CpuDevice::allocate(int64_t bytes, Stream /*stream*/) { return outputs_->allocate(bytes); }

}  // namespace ferry
