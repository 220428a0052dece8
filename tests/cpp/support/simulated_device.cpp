#include "support/simulated_device.hpp"

#include <deque>

#include "backend/cpu/cpu_device.hpp"
#include "backend/cpu/row_operations.hpp"
#include "backend/cpu/shared_memory.hpp"
#include "kernels/steps.hpp"
#include "support/harness.hpp"
#include "support/simulated_endpoint.hpp"

namespace ferry::test {
namespace {

/// Collects the lanes' terms, for lane 0 to sum.
template <class Team>
class SimulatedFanIn {
 public:
  SimulatedFanIn(Team& team, const CombineCall& call)
      : team_(team), mover_(call, sum_rows_portable), narrow_(call.narrow) {}

  template <Sum kSum, class TermOf>
  void fan_in(int32_t count, TermOf term_of, std::byte* output, Part part) {
    EXPECT_TRUE(!narrow_ || count <= 32) << count;
    std::vector<Term> terms;
    for (int32_t base = 0; base < count; base += Team::kLanes) {
      const Term mine = base + team_.lane() < count ? term_of(base + team_.lane()) : Term{};
      // A GPU drops the cache lines of a staged row.
      EXPECT_TRUE(!mine.staged ||
                  (mine.row != nullptr && reinterpret_cast<uintptr_t>(mine.row) % kLineBytes == 0));
      for (int lane = 0; lane < lesser(Team::kLanes, count - base); ++lane) {
        terms.push_back(team_.shuffle(mine, lane));
      }
    }
    if (team_.lane() != 0) return;
    mover_.fan_in<kSum>(
        count, [&](int32_t i) { return terms[i]; }, output, part);
  }

  void sum_partials(const Addend& mine, Part part) {
    std::vector<Term> terms;
    for (uint32_t lanes = team_.ballot(mine.row != nullptr); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      terms.push_back({team_.shuffle(mine.row, lane), team_.shuffle(mine.weight, lane)});
      std::byte* output = team_.shuffle(mine.last ? mine.output : nullptr, lane);
      if (output == nullptr) continue;
      if (team_.lane() == 0) {
        mover_.fan_in<Sum::kPartial>(
            static_cast<int32_t>(terms.size()), [&](int32_t i) { return terms[i]; }, output, part);
      }
      terms.clear();
    }
    EXPECT_TRUE(terms.empty());
  }
  static void settle() {}

 private:
  Team& team_;
  CpuFanIn mover_;
  bool narrow_;
};

/// Threads adopt each other's windows, so that is where peer access is refused.
class FencedMemory final : public WindowMemory {
 public:
  explicit FencedMemory(int island) : island_(static_cast<std::byte>(island)) {}

  Created create(int64_t bytes) override {
    Created created = memory_.create(bytes);
    created.handle.token[0] = island_;
    return created;
  }
  Mapping open(const WindowHandle& handle, const Descriptor& descriptor) override {
    return memory_.open(handle, descriptor);
  }
  void adopt(const WindowHandle& handle, const Mapping& /*mapping*/) override {
    if (handle.token[0] != island_) throw Error("no peer access");
  }

 private:
  std::byte island_;
  SharedMemory memory_;
};

class MadeUpMachine : public CpuDevice {
 public:
  MadeUpMachine(const Settings& settings, Simulation simulation)
      : CpuDevice(settings), simulation_(std::move(simulation)) {}

  Islands survey(const Group& group, double timeout_seconds) override {
    if (simulation_.islands.empty()) return CpuDevice::survey(group, timeout_seconds);
    FencedMemory memory(simulation_.islands[group.rank]);
    return probe_windows(group, memory, timeout_seconds);
  }

  /// Like a GPU, a simulated team cannot wake the proxy.
  NetworkTraits network_traits() override {
    NetworkTraits traits = CpuDevice::network_traits();
    if (simulation_.lanes > 0) traits.longest_nap = std::chrono::microseconds(300);
    if (simulation_.staged) traits.obstacle = "the test says so";
    return traits;
  }

 private:
  Simulation simulation_;
};

template <int kLanes>
class SimulatedDevice final : public MadeUpMachine {
 public:
  using Team = SimulatedTeam<kLanes>;

  SimulatedDevice(const Settings& settings, const Simulation& simulation)
      : MadeUpMachine(settings, simulation), random_(simulation.seed) {}

  void plan(const Node& node, const PlanCall& call, Stream /*stream*/) override {
    launch([&](Team& team, Pace /*pace*/) {
      with_scope(node, [&](auto scope) { run_plan<scope == Scope::kAcross>(team, node, call); });
    });
  }

  void dispatch(const Node& node, const DispatchCall& call, Stream /*stream*/) override {
    launch([&](Team& team, Pace pace) {
      const auto make_mover = [&] { return CpuFanOut(call, choose_quantize_row(CpuIsa::kPortable)); };
      CpuFanOut spreader = make_mover();
      with_scope(node,
                 [&](auto scope) { run_dispatch<scope>(team, spreader, make_mover, node, call, pace); });
    });
  }

  void combine(const Node& node, const CombineCall& call, Stream /*stream*/) override {
    launch([&](Team& team, Pace pace) {
      SimulatedFanIn<Team> mover(team, call);
      with_scope(node, [&](auto scope) { run_combine<scope>(team, mover, node, call, pace); });
    });
  }

 private:
  int draw(int most) { return std::uniform_int_distribution(1, most)(random_); }

  void launch(const std::function<void(Team&, Pace)>& body) {
    const int crews = draw(3);
    const int mates = crews < 3 ? draw(2) : 1;
    const Pace pace{draw(kLanes), draw(draw(2) == 1 ? 4 : 100), draw(crews), 256, draw(2) - 1};
    std::deque<SimulatedCrew> shared;
    std::vector<std::jthread> threads;
    for (int crew = 0; crew < crews; ++crew) {
      SimulatedCrew& memory = shared.emplace_back(mates);
      for (int mate = 0; mate < mates; ++mate) {
        threads.emplace_back([&, crew, mate, seed = random_()] {
          const auto team = std::make_unique<Team>(memory, mate, crew, crews, seed);
          team->run([&] { body(*team, pace); });
        });
      }
    }
  }

  std::mt19937 random_;
};

}  // namespace

std::unique_ptr<Device> make_simulated_device(const Settings& settings, const Simulation& simulation) {
  if (simulation.lanes == 0) return std::make_unique<MadeUpMachine>(settings, simulation);
  if (simulation.lanes == 1) return std::make_unique<SimulatedDevice<1>>(settings, simulation);
  // Sanitizers skip the warps, and would take a minute to compile them.
  return std::make_unique<SimulatedDevice<kSanitized ? 1 : 32>>(settings, simulation);
}

}  // namespace ferry::test
