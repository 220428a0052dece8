// Starts the fuzzers' ranks, and mutates their inputs.
#include "cluster.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <atomic>
#include <optional>
#include <random>
#include <thread>

#include "backend/cpu/cpu_device.hpp"
#include "backend/cpu/shared_memory.hpp"
#include "runtime/impl.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t limit);

namespace ferry::fuzz {
namespace {

/// Damage often leaves a rank waiting, and a timeout is as good a result as any other error.
constexpr double kShortWait = 0.1;
constexpr double kLongWait = 30;

class ProbingDevice final : public CpuDevice {
 public:
  using CpuDevice::CpuDevice;

  Cliques find_cliques(const Group& group, double timeout_seconds) override {
    SharedMemory memory;
    return probe_windows(group, memory, timeout_seconds);
  }
};

Exchange connect(const Group& group, const Config& config, bool probes, LoopNetwork& network) {
  return Exchange(std::make_unique<Exchange::Impl>(
      group, config,
      [probes](Settings& settings) -> std::unique_ptr<Device> {
        settings.log = LogLevel::kOff;
        return probes ? std::make_unique<ProbingDevice>(settings) : std::make_unique<CpuDevice>(settings);
      },
      [&network, rank = group.rank](const std::string& /*plugin*/, const ProviderQuery& /*query*/) {
        return std::vector{network.provider_of(rank)};
      }));
}

/// Answers the ranks that are still in set-up, which fails them at once, until all are here.
void await_all(const Group& group) {
  const std::vector<std::string> everybody(group.size, "done");
  while (group.all_gather(everybody[0]) != everybody) {
  }
}

}  // namespace

int run_cluster(const RoundTrip& trip, const Damage& damage) {
  Config config = trip.config();
  config.timeout_seconds = damage.to_set_up || damage.to_writes ? kShortWait : kLongWait;
  LoopNetwork network(trip.ranks, damage.to_writes);
  std::atomic<int> errors = 0;
  const auto run_rank = [&](const Group& valid) {
    Group group = valid;
    int round = 0;
    group.all_gather = [&](const std::string& mine) {
      std::vector<std::string> all = valid.all_gather(mine);
      if (damage.to_set_up) damage.to_set_up(valid.rank, round++, all);
      return all;
    };
    std::optional<Exchange> exchange;
    try {
      exchange = connect(group, config, trip.probes, network);
      trip.run(*exchange, valid.rank);
    } catch (const Error&) {
      ++errors;
    }
    await_all(valid);
  };

  std::vector<std::jthread> threads;
  for (const Group& group : thread_groups(trip.ranks, kLongWait)) threads.emplace_back(run_rank, group);
  threads.clear();
  return errors;
}

std::size_t mutate(std::span<std::uint8_t> room, std::size_t size, std::size_t record_bytes, unsigned seed) {
  std::mt19937 random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(room.data(), size, room.size());
  // Keep nothing, or the round trip's options and some of the records.
  const std::size_t records = size < RoundTrip::kBytes ? 0 : (size - RoundTrip::kBytes) / record_bytes;
  const bool afresh = size < RoundTrip::kBytes || random() % 2 == 0;
  const std::size_t kept = afresh ? 0 : RoundTrip::kBytes + random() % (records + 1) * record_bytes;
  size = std::min(room.size(), std::max(kept, RoundTrip::kBytes) + record_bytes);
  for (std::size_t i = kept; i < size; ++i) room[i] = static_cast<std::uint8_t>(random());
  return size;
}

void require_isolation() {
  ifaddrs* interfaces = nullptr;
  require(getifaddrs(&interfaces) == 0, "the interfaces can be listed");
  for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
    require((each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP,
            "this program runs in a network namespace of its own, as under scripts/fuzz");
  }
  freeifaddrs(interfaces);
}

}  // namespace ferry::fuzz
