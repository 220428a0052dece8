#include "ordering/checked_node.hpp"

#include <condition_variable>
#include <random>
#include <thread>

#include "backend/cpu/cpu_device.hpp"
#include "ordering/kernels.hpp"
#include "runtime/impl.hpp"
#include "support/simulated_gpu_transport.hpp"

namespace ferry::test {
namespace {

/// A rank's stream of kernels. As an `Observer` it checks the host's copies to and from the windows, which
/// stand for the application's kernels on the same stream.
struct CheckedStream final : Observer {
  CheckedStream(Checker& checker, int rank) : checker(checker), host{rank, Agent::kHost} {
    for (int i = 0; i < Agent::kMaxWarps; ++i) {
      warps.push_back(std::make_unique<CheckedWarp>(checker, rank, i));
    }
  }

  void on_access(const void* address, size_t bytes, AccessKind kind, const void* code) override {
    if (checker.memory.owner_of(address) >= 0) checker.memory.access(host, address, bytes, {kind, code});
  }
  void on_allocation(const void* /*address*/, size_t /*bytes*/) override {}

  Checker& checker;
  Agent host;
  Clock experts;  ///< Of the other stream, which ends with the kernel.
  std::vector<std::unique_ptr<CheckedWarp>> warps;
  std::array<int, Agent::kMaxWarps> delays{};  ///< The rounds that each warp sits out.
  Kernel* kernel = nullptr;
  bool ended = false;
};

class Scheduler {
 public:
  explicit Scheduler(const CheckedOptions& options) : seeded_(options.seed != 0), random_(options.seed) {
    checker_.removed = options.removed;
    costs_.resize(options.ranks);
    streams_.reserve(options.ranks);
    for (int rank = 0; rank < options.ranks; ++rank) streams_.emplace_back(checker_, rank);
  }

  /// Returns once all ranks have left `run_host`.
  Findings run() {
    for (CheckedStream& stream : streams_) pass_turn(kScheduler, stream.host.rank);
    while (!std::ranges::all_of(streams_, &CheckedStream::ended)) {
      checker_.now_ns += 1'000'000;
      for (CheckedStream& stream : streams_) {
        if (!stream.ended && !run_round(stream)) pass_turn(kScheduler, stream.host.rank);
      }
    }
    return {checker_.memory.races(), checker_.reached, costs_};
  }

  // The rest is for the ranks' threads.

  void run_host(int rank, const Node* node, const std::function<void()>& body) {
    await_turn(rank);
    try {
      if (node != nullptr) checker_.memory.add_rank(*node);
      const Observer::Scope observed(&streams_[rank]);
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
    }
    streams_[rank].ended = true;
    give_turn(kScheduler);
  }

  /// `start` runs when the memory is ready to be checked.
  void launch(
      const Node& node, Halves halves, const std::function<void(CheckedWarp&, Tuning)>& body,
      const std::function<void()>& start = [] {}) {
    const Observer::Scope unobserved(nullptr);
    CheckedStream& stream = streams_[node.group_rank];
    const State& state = at_offset<Control>(node.windows[node.rank], 0)->state;
    Kernel kernel{&node, halves.sends() ? state.epoch + 1 : state.sent_epochs[halves.epoch_index], 2, 2};
    Tuning tuning{4, 4, 2, 256, 4};
    if (seeded_) {
      kernel.num_blocks = draw(16) == 1 ? 8 : draw(3);
      kernel.warps_per_block = draw(min(3, Agent::kMaxWarps / kernel.num_blocks));
      // With eight blocks, those that plan copy no rows, so not all may plan.
      const int planner_shift = draw(2) - (kernel.num_blocks < 8 ? 1 : 0);
      tuning = {draw(draw(2) == 1 ? 4 : 32), draw(8), draw(kernel.num_blocks), 256, planner_shift};
    }
    kernel.body = [&](CheckedWarp& warp) { body(warp, tuning); };
    kernel.scratch.assign(size_t{1} * kernel.num_blocks * kScratchBytes, std::byte{0xa5});

    checker_.memory.forget_kernel(node.group_rank);
    stream.host.tick();
    start();
    const int num_warps = kernel.num_blocks * kernel.warps_per_block;
    for (int i = 0; i < num_warps; ++i) stream.warps[i]->start(kernel, stream.host.clock);
    const int late_by = draw_delay(4);
    for (int& delay : stream.delays) delay = late_by + draw_delay(4);
    stream.kernel = &kernel;
    pass_turn(node.group_rank, kScheduler);
    stream.kernel = nullptr;
    for (int i = 0; i < num_warps; ++i) stream.host.clock.join(stream.warps[i]->clock());
    stream.host.clock.join(stream.experts);

    Cost& cost = costs_[node.group_rank][kernel.epoch];
    cost.round_trips += kernel.cost.round_trips;
    cost.remote_polls += kernel.cost.remote_polls;
    cost.releases += kernel.cost.releases;
    cost.acquires += kernel.cost.acquires;
  }

  /// Takes the rows for ones that another stream has just written, before it released and set the signals.
  void run_experts(const Node& node, const CombineCall& call) {
    CheckedStream& stream = streams_[node.group_rank];
    Agent experts{node.group_rank, Agent::kExperts, stream.host.clock};
    checker_.memory.access(experts, call.input, call.rows * call.input_stride,
                           {AccessKind::kWrite, __builtin_return_address(0)});
    experts.tick();
    stream.experts = experts.clock;
    const auto released = std::make_shared<Released>(Released{{}, experts.clock, node.group_rank});
    for (int i = 0; i < call.route.shape.experts_on(node.group_rank) * call.ready.per_expert; ++i) {
      checker_.memory.released_at(node.group_rank, call.ready.signals + i) = released;
    }
  }

 private:
  static constexpr int kScheduler = -1;

  int draw(int limit) { return static_cast<int>(random_() % limit) + 1; }
  int draw_delay(int one_in) { return seeded_ && draw(one_in) == 1 ? draw(draw(4) == 1 ? 60 : 6) : 0; }

  /// Runs each warp until it waits or is held up. Returns whether any has yet to end.
  bool run_round(CheckedStream& stream) {
    using Status = CheckedWarp::Status;
    const int per_block = stream.kernel->warps_per_block;
    bool any = false;
    for (int i = 0; i < stream.kernel->num_blocks * per_block; ++i) {
      CheckedWarp& warp = *stream.warps[i];
      if (stream.delays[i] > 0) {
        --stream.delays[i];
      } else if (warp.status() == Status::kRuns || warp.status() == Status::kIdles) {
        while (warp.step() == Status::kRuns && (stream.delays[i] = draw_delay(64)) == 0) continue;
        CheckedWarp::open_barrier(std::span(stream.warps).subspan(i - i % per_block, per_block));
      }
      any = any || warp.status() != Status::kEnded;
    }
    return any;
  }

  void give_turn(int to) {
    const std::scoped_lock lock(mutex_);
    turn_ = to;
    changed_.at(to + 1).notify_one();
  }
  void await_turn(int who) {
    std::unique_lock lock(mutex_);
    changed_.at(who + 1).wait(lock, [&] { return turn_ == who; });
  }
  void pass_turn(int from, int to) {
    give_turn(to);
    await_turn(from);
  }

  const bool seeded_;
  std::mt19937 random_;
  Checker checker_;
  std::vector<CheckedStream> streams_;
  std::vector<std::map<uint64_t, Cost>> costs_;
  std::mutex mutex_;
  std::array<std::condition_variable, Clock::kRanks + 1> changed_;
  int turn_ = kScheduler;
};

class CheckedDevice final : public CpuDevice {
 public:
  CheckedDevice(const Settings& settings, Scheduler& scheduler)
      : CpuDevice(settings), scheduler_(scheduler) {}

  /// As on a GPU, the kernels must find a bad id themselves.
  bool synchronous() const override { return false; }

  void plan(const Node& node, const PlanCall& call, Stream /*stream*/) override {
    scheduler_.launch(node, call.halves, kernel(node, call));
  }
  void dispatch(const Node& node, const DispatchCall& call, Stream /*stream*/) override {
    scheduler_.launch(node, call.plan.halves, kernel(node, call));
  }
  void combine(const Node& node, const CombineCall& call, Stream /*stream*/) override {
    scheduler_.launch(node, call.halves, kernel(node, call), [&] {
      if (call.ready.signals != nullptr && call.halves.sends()) scheduler_.run_experts(node, call);
    });
  }

 private:
  template <class Call>
  static std::function<void(CheckedWarp&, Tuning)> kernel(const Node& node, const Call& call) {
    return [&](CheckedWarp& warp, Tuning tuning) { run_checked(warp, node, call, tuning); };
  }

  Scheduler& scheduler_;
};

Findings run_hosts(const CheckedOptions& options,
                   const std::function<void(Rank&, Exchange&, const Node&, Scheduler&)>& body) {
  Scheduler scheduler(options);
  const std::jthread hosts([&] {
    run_ranks({}, options.ranks, [&](Rank& rank) {
      const auto make_device = [&](Settings& settings) {
        settings.log = LogLevel::kOff;
        settings.push = options.push ? Toggle::kOn : Toggle::kOff;
        settings.local_pass = options.local_pass ? Toggle::kOn : Toggle::kOff;
        settings.overlap_passes = options.overlap_passes ? Toggle::kOn : Toggle::kOff;
        settings.first_epoch = options.first_epoch;
        return std::make_unique<CheckedDevice>(settings, scheduler);
      };
      Config config = options.config;
      config.device = "cpu";
      // It only supplies the memory of a GPU-initiated transport. The warps play its NIC.
      config.transport = "nvshmem";
      const auto find = [](const std::string& /*plugin*/, const ProviderQuery& /*query*/) {
        return std::vector{make_simulated_gpu_transport({})};
      };
      std::optional<Exchange> exchange;
      const Node* node = nullptr;
      // The scheduler would wait for ever for a rank that had thrown here.
      EXPECT_NO_THROW({
        auto impl = std::make_unique<Exchange::Impl>(rank.group(), config, make_device, find);
        node = &impl->context.windows.front().node();
        exchange.emplace(std::move(impl));
      });
      scheduler.run_host(rank.index(), node, [&] { body(rank, exchange.value(), *node, scheduler); });
      rank.barrier();
    });
  });
  return scheduler.run();
}

}  // namespace

Findings run_checked_node(const CheckedOptions& options, const std::function<void(Rank&, Exchange&)>& body) {
  return run_hosts(options, [&](Rank& rank, Exchange& exchange, const Node& /*node*/,
                                Scheduler& /*scheduler*/) { body(rank, exchange); });
}

Findings run_checked_kernel(const CheckedOptions& options,
                            const std::function<void(CheckedWarp&, const Node&)>& kernel) {
  return run_hosts(
      options, [&](Rank& /*rank*/, Exchange& /*exchange*/, const Node& node, Scheduler& scheduler) {
        scheduler.launch(node, {}, [&](CheckedWarp& warp, Tuning /*tuning*/) { kernel(warp, node); });
      });
}

}  // namespace ferry::test
