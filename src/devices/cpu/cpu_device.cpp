#include "devices/cpu/cpu_device.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <cfenv>
#include <new>

#include "devices/cpu/movers.hpp"
#include "devices/cpu/shared_memory.hpp"
#include "devices/cpu/thread_team.hpp"
#include "protocol/combine.hpp"
#include "protocol/dispatch.hpp"
#include "protocol/plan.hpp"

namespace ferry {
namespace {

/// Sums round to nearest and keep subnormals, whatever mode the caller's thread is in.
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
Pace pace_for(const Ring& ring) { return {1, ring.places / 2}; }

/// A fresh output otherwise costs a page fault every 4 KiB, which takes longer than writing it.
void prefer_huge_pages(std::byte* memory, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::intptr_t>(memory);
  const int64_t skipped = round_up(address, kHugePage) - address;
  const int64_t whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(memory + skipped, whole, MADV_HUGEPAGE);
}

}  // namespace

Device::Connection CpuDevice::connect(const Group& group, const Config& config, int64_t bytes) {
  // Spinning for some 50 us spares most sleeps, unless it takes a core from the rank that is awaited.
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0 && group.size <= CPU_COUNT(&cores)) spins_ = 1000;
  SharedMemory memory;
  return {map_windows(group, memory, bytes, config.timeout_seconds)};
}

/// A ring that stays in cache spares each row a trip through memory.
int32_t CpuDevice::places_to_use(const Ring& ring) const {
  constexpr int64_t kCachedBytes = 1 << 20;
  return static_cast<int32_t>(
      lesser<int64_t>(ring.places, greater<int64_t>(32, kCachedBytes / ring.record_bytes)));
}

void CpuDevice::plan(const Node& node, const PlanCall& call, Stream /*stream*/) {
  ThreadTeam team(node, spins_);
  run_plan(team, node, call);
}

void CpuDevice::dispatch(const Node& node, const DispatchCall& call, Stream /*stream*/) {
  prefer_huge_pages(call.fields[0].output, call.rows * call.fields[0].bytes);
  ThreadTeam team(node, spins_);
  CpuFanOut mover(call);
  run_dispatch(team, mover, node, call, pace_for(call.ring));
}

void CpuDevice::combine(const Node& node, const CombineCall& call, Stream /*stream*/) {
  prefer_huge_pages(call.output, call.route.tokens * call.row_bytes);
  const DefaultArithmetic arithmetic;
  ThreadTeam team(node, spins_);
  CpuFanIn mover(call, sum_rows_);
  run_combine(team, mover, node, call, pace_for(call.ring));
}

Buffer CpuDevice::allocate(int64_t bytes, Stream /*stream*/) {
  static constexpr std::align_val_t kAlignment{kLineBytes};
  return {operator new(bytes, kAlignment), [](void* memory) { operator delete(memory, kAlignment); }};
}

}  // namespace ferry
