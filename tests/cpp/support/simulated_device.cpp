#include "support/simulated_device.hpp"

#include "devices/cpu/cpu_device.hpp"
#include "devices/cpu/movers.hpp"
#include "protocol/combine.hpp"
#include "protocol/dispatch.hpp"
#include "protocol/plan.hpp"
#include "support/simulated_team.hpp"

namespace ferry::test {
namespace {

/// Collects the lanes' terms, for lane 0 to sum.
template <class Team>
class SimulatedFanIn {
 public:
  SimulatedFanIn(Team& team, const CombineCall& call) : team_(team), mover_(call, sum_rows_portable) {}

  template <Sum kSum, class TermOf>
  void fan_in(int32_t count, TermOf term_of, std::byte* output) {
    std::vector<Term> terms;
    for (int32_t base = 0; base < count; base += Team::kLanes) {
      const Term mine = base + team_.lane() < count ? term_of(base + team_.lane()) : Term{};
      for (int lane = 0; lane < lesser(Team::kLanes, count - base); ++lane) {
        terms.push_back(team_.shuffle(mine, lane));
      }
    }
    if (team_.lane() != 0) return;
    mover_.fan_in<kSum>(
        count, [&](int32_t i) { return terms[i]; }, output);
  }
  static void settle() {}

 private:
  Team& team_;
  CpuFanIn mover_;
};

template <int kLanes>
class SimulatedDevice final : public CpuDevice {
 public:
  using Team = SimulatedTeam<kLanes>;

  SimulatedDevice(const Settings& settings, unsigned seed) : CpuDevice(settings), random_(seed) {}

  void plan(const Node& node, const PlanCall& call, Stream /*stream*/) override {
    launch([&](Team& team, Pace /*pace*/) { run_plan(team, node, call); });
  }

  void dispatch(const Node& node, const DispatchCall& call, Stream /*stream*/) override {
    launch([&](Team& team, Pace pace) {
      CpuFanOut mover(call);
      run_dispatch(team, mover, node, call, pace);
    });
  }

  void combine(const Node& node, const CombineCall& call, Stream /*stream*/) override {
    launch([&](Team& team, Pace pace) {
      SimulatedFanIn<Team> mover(team, call);
      run_combine(team, mover, node, call, pace);
    });
  }

 private:
  int draw(int most) { return std::uniform_int_distribution(1, most)(random_); }

  void launch(const std::function<void(Team&, Pace)>& body) {
    const int workers = draw(3);
    const Pace pace{draw(kLanes), draw(draw(2) == 1 ? 4 : 100)};
    std::vector<std::jthread> threads;
    threads.reserve(workers);
    for (int worker = 0; worker < workers; ++worker) {
      threads.emplace_back([&, worker, seed = random_()] {
        const auto team = std::make_unique<Team>(worker, workers, seed);
        team->run([&] { body(*team, pace); });
      });
    }
  }

  std::mt19937 random_;
};

}  // namespace

std::unique_ptr<Device> make_simulated_device(const Settings& settings, int lanes, unsigned seed) {
  if (lanes == 1) return std::make_unique<SimulatedDevice<1>>(settings, seed);
  return std::make_unique<SimulatedDevice<32>>(settings, seed);
}

}  // namespace ferry::test
