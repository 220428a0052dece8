// Runs calls under the happens-before checker: as they are, and without each fence in turn.
#include <filesystem>
#include <fstream>
#include <regex>

#include "common/text.hpp"
#include "ordering/checked_node.hpp"
#include "support/round_trip.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using Workload = std::function<Findings(std::optional<Site> removed)>;

/// Round trips on one exchange. Each makes three calls, so the later ones use slots again.
Workload round_trips(unsigned seed, const std::vector<Bounds>& all_bounds, int window_tokens,
                     bool push = false, uint64_t first_epoch = 0, int ranks_per_node = kMaxNodeRanks) {
  return [=](std::optional<Site> removed) {
    std::vector<Scenario> scenarios;
    scenarios.reserve(all_bounds.size());
    for (const Bounds& bounds : all_bounds) scenarios.emplace_back(100 * seed + scenarios.size(), bounds);
    Config config = Scenario::config(all_bounds[0], window_tokens);
    config.ranks_per_node = ranks_per_node;
    return run_checked_node({all_bounds[0].ranks, config, push, first_epoch, seed, removed},
                            [&](Rank& rank, Exchange& exchange) {
                              for (const Scenario& scenario : scenarios) scenario.run(rank, exchange);
                            });
  };
}

/// Four calls are open at a time, and the oldest ends last. So the next call takes its slot at once, and no
/// later call's fences stand in for its own.
Workload open_halves(unsigned seed, const std::array<Bounds, kSlots>& all_bounds, int window_tokens,
                     bool push, int ranks_per_node = kMaxNodeRanks) {
  return [=](std::optional<Site> removed) {
    std::vector<Scenario> scenarios;
    scenarios.reserve(kSlots);
    for (const Bounds& bounds : all_bounds) scenarios.emplace_back(100 * seed + scenarios.size(), bounds);
    Config config = Scenario::config(all_bounds[0], window_tokens);
    config.direct_bytes *= kSlots;
    config.ranks_per_node = ranks_per_node;
    return run_checked_node(
        {all_bounds[0].ranks, config, push, 0, seed, removed}, [&](Rank& rank, Exchange& exchange) {
          std::vector<std::unique_ptr<RoundTrip>> trips;
          trips.reserve(kSlots);
          for (const Scenario& scenario : scenarios) {
            trips.push_back(std::make_unique<RoundTrip>(scenario, rank, exchange));
          }
          for (const auto step : {&RoundTrip::send_dispatch, &RoundTrip::receive_dispatch,
                                  &RoundTrip::send_combine, &RoundTrip::receive_combine}) {
            for (const auto& trip : trips) (*trip.*step)();
            std::ranges::reverse(trips);
          }
        });
  };
}

/// All ranks make the same mistake in a dispatch, or with `differ` make different calls.
Workload mistake(bool differ) {
  return [=](std::optional<Site> removed) {
    return run_checked_node(
        {2, SmallCall::config(), false, 0, 1, removed}, [&](Rank& rank, Exchange& exchange) {
          SmallCall call(rank);
          if (!differ) call.ids = rank.upload(std::vector<int64_t>(size_t{2} * SmallCall::kTokens, 99));
          DispatchArgs args = call.dispatch();
          if (differ) args.x.columns -= rank.index();
          EXPECT_ANY_THROW(exchange.dispatch(args));
        });
  };
}

/// Combines that wait for the experts' signals, that match their weights to other ids, and that copy their
/// rows.
Workload combine_options(unsigned seed, int tokens, const Config& config) {
  return [=](std::optional<Site> removed) {
    return run_checked_node({3, config, false, 0, seed, removed}, [&](Rank& rank, Exchange& exchange) {
      const SmallCall call(rank);
      DispatchArgs args = call.dispatch();
      args.x.count = tokens;
      args.capacity = 3 * tokens;
      const Dispatched got = exchange.dispatch(args);
      const Buffer weights = rank.upload(std::vector<float>(size_t{2} * tokens, 1));
      const Buffer scratch = rank.allocate(int64_t{8} * tokens);
      const Buffer copy = rank.allocate(got.rows * SmallCall::kHidden * 4);
      const Buffer signals = rank.upload(std::vector<int32_t>(4, 1));
      CombineArgs combine = call.combine(got);
      combine.ready = {static_cast<const int32_t*>(signals.get())};
      exchange.combine(combine);
      combine.ready.reset();
      combine.summation = Summation::kOnce;
      combine.topk_weights = static_cast<const float*>(weights.get());
      combine.given_ids = {args.routing, static_cast<float*>(scratch.get())};
      exchange.combine(combine);
      combine.copy = {copy.get(), true};
      exchange.receive(exchange.send(combine));
    });
  };
}

/// A combine of rows so wide that each ring goes through several phases.
Workload ring_phases(unsigned seed) {
  return [=](std::optional<Site> removed) {
    return run_checked_node(
        {2, SmallCall::config(), false, 0, seed, removed}, [](Rank& rank, Exchange& exchange) {
          constexpr int kHidden = 128;
          const SmallCall call(rank);
          const Dispatched got = exchange.dispatch(call.dispatch());
          const Buffer y = rank.allocate(got.rows * kHidden * 4);
          const Buffer out = rank.allocate(int64_t{SmallCall::kTokens} * kHidden * 4);
          exchange.combine(
              {.y = {y.get(), got.rows, kHidden, Type::kFloat32}, .route = got.route, .out = out.get()});
        });
  };
}

/// Calls with a local pass, whose rows are so wide that they take several rounds. The last rank's batch is so
/// much smaller that its host queues too few passes. With `direct`, one rank's rows are read in place.
/// With `push` they take their rounds that way instead. From seed 2 on, the passes overlap the rounds.
Workload buffer_rounds(unsigned seed, bool direct, bool push = false) {
  return [=](std::optional<Site> removed) {
    constexpr int kHidden = 2048;
    const Config config{.window_bytes = window_bytes_for({3, 3, kHidden / 4, 2, 1}), .direct_bytes = 1 << 20};
    const CheckedOptions options{3, config, push, 0, seed, removed, !push, seed >= 2};
    return run_checked_node(options, [&](Rank& rank, Exchange& exchange) {
      const int tokens = rank.index() == 2 ? 7 : 60;
      std::vector<int32_t> pairs;
      for (int token = 0; token < tokens; ++token) pairs.insert(pairs.end(), {token % 3, (token + 1) % 3});
      const Buffer ids = rank.upload(pairs);
      const Buffer x = rank.allocate(int64_t{2} * tokens * kHidden);
      const Buffer pooled = exchange.allocate(config.direct_bytes);
      const Dispatched got = exchange.dispatch({.x = {x.get(), tokens, kHidden, Type::kBFloat16},
                                                .routing = {ids.get(), Routing::Kind::kInt32, 2, 3},
                                                .layout = Layout::kRank});
      void* y = direct && rank.index() == 0 ? pooled.get() : got.x.get();
      if (y != got.x.get()) rank.write(y, got.x.get(), got.rows * kHidden * 2);
      exchange.combine({.y = {y, got.rows, kHidden, Type::kBFloat16}, .route = got.route, .out = x.get()});
      if (y != got.x.get()) rank.write(y, got.x.get(), got.rows * kHidden * 2);
      exchange.dispatch({.x = {x.get(), tokens, kHidden, Type::kBFloat16}, .route = got.route});
    });
  };
}

/// In a repeated dispatch the second rank pushes a packet. The first falls back, and pushes so many rows that
/// they reach the packet's memory.
Findings pushed_rows_after_packet(std::optional<Site> removed) {
  constexpr int kHidden = 256;
  const Config config{.window_bytes = window_bytes_for({2, 2, kHidden, 1, 64})};
  return run_checked_node({2, config, true, 0, 0, removed}, [&](Rank& rank, Exchange& exchange) {
    const int tokens = rank.index() == 0 ? 200 : kMaxTaggedTokens + 1;
    const Buffer ids = rank.upload(std::vector<int32_t>(tokens, 1));
    const Buffer x = rank.allocate(int64_t{2} * tokens * kHidden);
    const Rows rows{x.get(), tokens, kHidden, Type::kBFloat16};
    const Dispatched got =
        exchange.dispatch({.x = rows, .routing = {ids.get(), Routing::Kind::kInt32, 1, 2}});
    exchange.dispatch({.x = rows, .route = got.route});
  });
}

/// A high-throughput dispatch ends, and a packet takes the memory of its ring at once. Rows of an odd width
/// take the general code.
Workload packet_after_ring(int hidden) {
  return [=](std::optional<Site> removed) {
    return run_checked_node({2, {.window_bytes = 4 << 20}, false, 0, 0, removed},
                            [&](Rank& rank, Exchange& exchange) {
                              const SmallCall call(rank);
                              const Pending<Dispatched> unsized = exchange.send(call.dispatch());
                              constexpr int kTokens = 18;
                              const Buffer x = rank.allocate(int64_t{4} * kTokens * hidden);
                              DispatchArgs args = call.dispatch();
                              args.capacity = 2 * SmallCall::kTokens;
                              for (int i = 1; i < kSlots; ++i) exchange.dispatch(args);
                              exchange.receive(unsized);
                              args.x = {x.get(), kTokens, hidden, Type::kFloat32};
                              exchange.dispatch(args);
                            });
  };
}

/// A packet takes the slot of another, with only tagged calls between them.
Findings packet_after_tagged_calls(std::optional<Site> removed) {
  return run_checked_node({2, {.window_bytes = 4 << 20}, false, 0, 0, removed},
                          [&](Rank& rank, Exchange& exchange) {
                            const SmallCall call(rank);
                            DispatchArgs args = call.dispatch();
                            args.capacity = 2 * SmallCall::kTokens;
                            for (int i = 0; i <= kSlots; ++i) {
                              args.x.count = i % kSlots == 0 ? SmallCall::kTokens : 2;
                              exchange.dispatch(args);
                            }
                          });
}

/// A rank whose own tokens are tagged reads another's packet.
Findings packet_beside_tagged_tokens(std::optional<Site> removed) {
  return run_checked_node({2, {.window_bytes = 4 << 20}, false, 0, 0, removed},
                          [&](Rank& rank, Exchange& exchange) {
                            const SmallCall call(rank);
                            DispatchArgs args = call.dispatch();
                            args.capacity = 2 * SmallCall::kTokens;
                            if (rank.index() == 0) args.x.count = 2;
                            exchange.dispatch(args);
                          });
}

/// The ranks go on without the last, which makes no call.
Findings skipped_rank(std::optional<Site> removed) {
  const Config config{.window_bytes = 8 << 20, .timeout_seconds = 0.1};
  return run_checked_node({3, config, false, 0, 0, removed}, [&](Rank& rank, Exchange& exchange) {
    if (rank.index() == 2) return;
    const SmallCall call(rank);
    const Buffer skipped = rank.upload(std::vector<uint8_t>(3));
    exchange.skip_silent_ranks(static_cast<bool*>(skipped.get()));
    DispatchArgs args = call.dispatch();
    args.capacity = 3 * SmallCall::kTokens;
    const Dispatched got = exchange.dispatch(args);
    exchange.combine(call.combine(got));
    EXPECT_THAT(call.result(), testing::Each(1.0F));
  });
}

/// Across nodes, more combines of several messages are open than the inboxes hold, so a send half unpacks.
Findings large_packets(std::optional<Site> removed) {
  const Sizing sizing{3, SmallCall::kExperts, 2 * SmallCall::kHidden, 2, SmallCall::kTokens};
  const Config config{.window_bytes = window_bytes_for(sizing),
                      .ranks_per_node = 2,
                      .message_bytes = 4096,
                      .low_latency = sizing};
  return run_checked_node({3, config, false, 0, 36, removed}, [](Rank& rank, Exchange& exchange) {
    const SmallCall call(rank);
    const Dispatched got = exchange.dispatch(call.dispatch());
    std::array<Pending<void>, kSlots - 1> open;
    for (int round = 0; round < 2; ++round) {
      for (Pending<void>& pending : open) pending = exchange.send(call.combine(got));
      DispatchArgs args = call.dispatch();
      if (round == 0) args.capacity = 3 * SmallCall::kTokens;
      exchange.dispatch(args);
      for (const Pending<void>& pending : open) exchange.receive(pending);
    }
    EXPECT_THAT(call.result(), testing::Each(2.0F));
  });
}

std::vector<Workload> workloads() {
  const auto batches = [](std::vector<int> tokens) {
    return Bounds{3, 20, 64, 6, 2, true, {}, std::move(tokens), true};
  };
  const Bounds tagged = batches({2, 1, 3});
  const Bounds plain = batches({17, 18, 17});
  const Bounds mixed = batches({2, 18, 0});
  const Bounds any{.ranks = 3, .tokens = 20, .hidden = 48, .experts = 6, .topk = 3};
  // Its rows are so wide that a ring holds only a few.
  const Bounds wide{.ranks = 3, .tokens = 14, .hidden = 1024, .experts = 6, .topk = 2, .exact = true};
  constexpr uint64_t kBeforeTagsAreCleared = (uint64_t{kSlots} << 30) - 7;

  std::vector<Workload> all{mistake(false),
                            mistake(true),
                            packet_after_ring(1024),
                            packet_after_ring(1023),
                            packet_after_tagged_calls,
                            packet_beside_tagged_tokens};
  for (unsigned seed = 0; seed < 2; ++seed) all.push_back(ring_phases(seed));
  for (unsigned seed = 0; seed < 4; ++seed) all.push_back(buffer_rounds(seed, seed == 1));
  for (unsigned seed = 0; seed < 2; ++seed) all.push_back(buffer_rounds(seed, seed == 1, true));
  all.emplace_back(pushed_rows_after_packet);
  for (unsigned seed = 1; seed < 19; seed += 6) {
    const bool push = seed == 7;
    all.push_back(
        round_trips(seed, {tagged, tagged, tagged}, 64, push, seed == 1 ? kBeforeTagsAreCleared : 0));
    all.push_back(round_trips(seed + 1, {plain, mixed, plain}, 64, push));
    all.push_back(round_trips(seed + 2, {any, tagged, any, any}, 64, push));
    all.push_back(round_trips(seed + 3, {wide, wide}, 1, push));
    all.push_back(open_halves(seed + 4, {any, plain, tagged, mixed}, 64, push));
  }
  for (const Config& config : SmallCall::both_windows()) {
    for (const int tokens : {3, SmallCall::kTokens}) all.push_back(combine_options(tokens, tokens, config));
  }
  all.emplace_back(skipped_rank);
  // Across nodes of two ranks and of one. Long batches go round all inboxes.
  const Bounds long_batches{.ranks = 3, .tokens = 60, .hidden = 256, .experts = 6, .topk = 2, .exact = true};
  for (unsigned seed = 30; seed < 36; seed += 3) {
    all.push_back(round_trips(seed, {any, plain, tagged, mixed}, 64, false, 0, 2));
    all.push_back(round_trips(seed + 1, {long_batches}, 1, false, 0, 2));
    all.push_back(open_halves(seed + 2, {any, plain, tagged, mixed}, 64, false, 2));
  }
  all.emplace_back(large_packets);
  return all;
}

struct Fence {
  std::string file;
  int line;
  std::string name;  ///< As in "steps.hpp, begin_step: acquire".
};

/// Reads the fences from the source, so that one which no workload reaches is noticed.
std::vector<Fence> all_fences() {
  const std::regex function(R"(FERRY_WORK [^(]*?(\w+)\()");
  const std::regex fence(
      R"((?:warp_?\.(release\w*|acquire|arrive\w*)|(?:scatter|reducer)_?\.(flush|drain))\()");
  std::vector<Fence> fences;
  const std::filesystem::path root = FERRY_KERNELS_DIR;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    std::ifstream source(entry.path());
    const std::string file = entry.path().lexically_relative(root);
    std::string text;
    std::string within;
    for (int line = 1; std::getline(source, text); ++line) {
      std::smatch match;
      if (std::regex_search(text, match, function)) within = match[1];
      if (std::regex_search(text, match, fence)) {
        fences.push_back({file, line, concat(file, ", ", within, ": ", match[1], match[2])});
      }
    }
  }
  return fences;
}

/// The fences whose removal the checker cannot notice, and why. If a function has several of a kind, this is
/// about the first.
const std::map<std::string, std::string> kNotNoticed{
    {"combine.hpp, run_combine: flush",
     "Within a node, `Combiner::flush` has waited for every partial before its flag."},
    {"low_latency/combine.hpp, send: flush",
     "The reducer of low-latency mode does not use the bulk copy engine."},
    {"primitives/failure.hpp, report_failure: acquire",
     "It orders only loads of flags, the error word and then the suspects, and flags do not race."},
    {"internode/channels.hpp, await: acquire",
     "The one after `claim`. Without a proxy the lock guards only flags."},
    {"internode/channels.hpp, await: release", "Without a proxy the lock guards only flags."},
    {"internode/gpu_endpoint.hpp, post: release",
     "It orders the transport's own queue, which is not simulated."},
    {"internode/gpu_endpoint.hpp, count_deliveries: acquire", "It pairs with the release in `post`."},
    {"link_probe.hpp, run: release", "It is there to be timed: it ends when the writes have arrived."},
    {"link_probe.hpp, time_fence: release", "It is there to be timed."},
    {"primitives/skipping.hpp, mark_to_skip: release", "It orders only flags."},
    {"internode/fetching.hpp, await: acquire", "The checker runs no proxy."},
    {"internode/fetching.hpp, next_pieces: release", "The checker runs no proxy."},
    {"internode/proxy_endpoint.hpp, copy_fifo: acquire", "The checker runs no proxy."},
    {"internode/proxy_endpoint.hpp, copy_fifo: release", "The checker runs no proxy."}};

TEST(Fences, OrderEveryAccess) {
  const std::vector<Workload> all = workloads();
  for (size_t i = 0; i < all.size(); ++i) {
    for (const std::string& race : all[i](std::nullopt).races) {
      ADD_FAILURE() << "workload " << i << ": " << race;
    }
  }
}

/// A peer may end a tagged call, before a slow block of this rank has begun it.
TEST(Fences, LastCallEndsWithoutAnotherBehindIt) {
  for (unsigned seed = 1; seed <= 60; ++seed) {
    const Config config{.window_bytes = 4 << 20, .timeout_seconds = 0.5};
    const Findings findings =
        run_checked_node({2, config, false, 0, seed}, [](Rank& rank, Exchange& exchange) {
          const SmallCall call(rank);
          DispatchArgs args = call.dispatch();
          args.x.count = 1;
          args.capacity = 2;
          exchange.dispatch(args);
          exchange.synchronize();
        });
    EXPECT_THAT(findings.races, testing::IsEmpty());
  }
}

/// The second rank makes no further call, so the whole call itself must have freed its slot.
TEST(Fences, FourSendsAfterAWholeCallWaitForNobody) {
  for (const int tokens : {2, SmallCall::kTokens}) {
    const Config config{.window_bytes = 4 << 20, .timeout_seconds = 0.5};
    const Findings findings = run_checked_node({2, config}, [&](Rank& rank, Exchange& exchange) {
      const SmallCall call(rank);
      DispatchArgs args = call.dispatch();
      args.x.count = tokens;
      args.capacity = 2 * tokens;
      exchange.combine(call.combine(exchange.dispatch(args)));
      for (int i = 0; i < kSlots && rank.index() == 0; ++i) exchange.send(args);
      exchange.synchronize();
    });
    EXPECT_THAT(findings.races, testing::IsEmpty());
  }
}

TEST(Fences, RemovingOneIsNoticed) {
  const std::vector<Workload> all = workloads();
  std::vector<std::set<Site>> reached;
  for (const Workload& workload : all) {
    Findings findings = workload(std::nullopt);
    ASSERT_THAT(findings.races, testing::IsEmpty());
    reached.push_back(std::move(findings.reached));
  }
  std::map<std::string, std::string> explained = kNotNoticed;
  for (const Fence& fence : all_fences()) {
    if (explained.erase(fence.name) != 0) continue;
    bool noticed = false;
    for (size_t i = 0; i < all.size() && !noticed; ++i) {
      const auto site = std::ranges::find_if(reached[i], [&](const Site& each) {
        return each.line == fence.line && each.file.ends_with("kernels/" + fence.file);
      });
      noticed = site != reached[i].end() && !all[i](*site).races.empty();
    }
    EXPECT_TRUE(noticed) << fence.name << ", in line " << fence.line << ", orders nothing in any workload";
  }
  EXPECT_THAT(explained, testing::IsEmpty()) << "these fences are gone";
}

}  // namespace
}  // namespace ferry::test
