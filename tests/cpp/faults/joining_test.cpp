// New processes that take a rank's place, or an empty one. Here a new exchange stands for the process, and a
// clique for its host. tests/python/test_joining.py has real ones.
#include <latch>

#include "bootstrap/group_layout.hpp"
#include "common/wire_version.hpp"
#include "fault/ticket.hpp"
#include "support/processes.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr Platform kOnCliques{Backend::kCpu, Net::kShuffled};

/// A ticket opens a TCP port, which must stay on this host.
void keep_to_loopback(Rank& rank) {
  rank.adjust = [](Settings& settings) {
    settings.control_interface = "lo";
    settings.log = LogLevel::kOff;
  };
}

/// Collective. All ranks get the ticket that `inviter` makes.
std::string ticket_for(int place, int inviter, Rank& rank, std::optional<Exchange>& exchange) {
  return rank.group().all_gather(rank.index() == inviter ? exchange->invite(place) : "")[inviter];
}

/// Collective. These ranks close their exchanges, and the rest exclude them.
void close_ranks(const std::vector<int>& ranks, Rank& rank, std::optional<Exchange>& exchange) {
  rank.barrier();
  if (std::ranges::count(ranks, rank.index()) > 0) exchange.reset();
  rank.barrier();
  if (exchange) exchange->exclude(ranks);
}

/// Collective. Each of the `places` is invited by a different member, as far as there are enough.
void fill(const std::vector<int>& places, const std::vector<int>& inviters, Rank& rank,
          std::optional<Exchange>& exchange, bool recapture = false) {
  std::string own;
  for (size_t i = 0; i < places.size(); ++i) {
    const std::string ticket = ticket_for(places[i], inviters[i % inviters.size()], rank, exchange);
    if (places[i] == rank.index()) own = ticket;
  }
  if (!own.empty()) exchange = rank.join(own);
  if (own.empty() && exchange && !std::ranges::count(exchange->excluded(), rank.index())) {
    exchange->include(places, recapture);
  }
}

/// Collective. An exchange of the first `members` ranks, with a place for each of the others.
std::optional<Exchange> start_with(int members, const std::vector<Group>& groups, Platform platform,
                                   Rank& rank, std::optional<Rank>& founder, Config config) {
  if (rank.index() >= members) return std::nullopt;
  founder.emplace(platform, groups[rank.index()]);
  founder->adjust = rank.adjust;
  founder->cliques = rank.cliques;
  founder->captured = rank.captured;
  founder->connection = rank.connection;
  config.max_ranks = rank.group().size;
  return founder->connect(config, 1);
}

using Joining = BackendTest;

/// With nodes of 2 or 3 ranks, these sets are a relay, a whole node, and all ranks but one.
TEST_P(Joining, NewProcessesTakeAnyPlaces) {
  const Bounds bounds{.ranks = 4};
  run(bounds.ranks, [&](Rank& rank) {
    keep_to_loopback(rank);
    if (across() && GetParam().ranks_per_node == 0) rank.cliques = {0, 1, 0, 1};
    std::optional<Exchange> exchange = rank.connect(Scenario::config(bounds, 20), 3);
    const std::vector<int> nodes = exchange->nodes();
    unsigned seed = 21000;
    using Change = std::pair<std::vector<int>, std::vector<int>>;
    for (const auto& [places, inviters] : {Change{{0}, {3}}, {{2, 3}, {0, 1}}, {{0, 1, 3}, {2}}}) {
      close_ranks(places, rank, exchange);
      if (exchange) exchange->set_step(seed);
      fill(places, inviters, rank, exchange);
      EXPECT_EQ(exchange->rank(), rank.index());
      EXPECT_EQ(exchange->step(), seed);
      EXPECT_EQ(exchange->nodes(), nodes);
      EXPECT_THAT(exchange->excluded(), IsEmpty());
      run_scenarios(rank, *exchange, bounds, {}, seed += 10, backend() == Backend::kCpu ? 3 : 1);
    }
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, Joining, testing::ValuesIn(fault_platforms()), platform_name);

/// The simulated warps run with the arguments of their first launch, as a graph does.
TEST(EmptyPlaces, FillWithoutChangingTheKernelsArguments) {
  const Bounds bounds{.ranks = 5};
  const Platform platform{Backend::kOneLane, Net::kShuffled};
  const std::vector<Group> groups = thread_groups(3, 60);
  run_ranks(platform, bounds.ranks, [&](Rank& rank) {
    keep_to_loopback(rank);
    rank.cliques = {0, 0, 1, 1, 2};
    rank.captured = true;
    std::optional<Rank> founder;
    std::optional<Exchange> exchange =
        start_with(3, groups, platform, rank, founder, Scenario::config(bounds, 20));
    if (exchange) {
      EXPECT_THAT(exchange->excluded(), ElementsAre(3, 4));
      run_scenarios(rank, *exchange, bounds, {3, 4}, 21100, 1);
    }
    fill({4}, {1}, rank, exchange);
    if (exchange) run_scenarios(rank, *exchange, bounds, {3}, 21110, 1);
    fill({3}, {4}, rank, exchange);
    EXPECT_THAT(exchange->nodes(), ElementsAre(0, 0, 1, 1, 2));
    run_scenarios(rank, *exchange, bounds, {}, 21120, 2);
    rank.barrier();
  });
}

TEST(EmptyPlaces, FollowTheirFirstProcessToAnotherHost) {
  const Bounds bounds{.ranks = 4};
  const std::vector<Group> groups = thread_groups(2, 60);
  run_ranks(kOnCliques, bounds.ranks, [&](Rank& rank) {
    keep_to_loopback(rank);
    rank.cliques = {0, 0, 1, 1};
    std::optional<Rank> founder;
    std::optional<Exchange> exchange =
        start_with(2, groups, kOnCliques, rank, founder, Scenario::config(bounds, 20));
    if (exchange) {
      EXPECT_THAT(exchange->nodes(), ElementsAre(0, 0, 0, 0));
    }
    fill({2}, {0}, rank, exchange);
    if (exchange) {
      EXPECT_THAT(exchange->nodes(), ElementsAre(0, 0, 1, 1));
      run_scenarios(rank, *exchange, bounds, {3}, 21200, 2);
    }
    fill({3}, {1}, rank, exchange);
    run_scenarios(rank, *exchange, bounds, {}, 21210, 2);
    rank.barrier();
  });
}

TEST(AnotherHost, ChangesTheNodesForARankThatWasOutMeanwhile) {
  const Bounds bounds{.ranks = 4};
  run_ranks(kOnCliques, bounds.ranks, [&](Rank& rank) {
    keep_to_loopback(rank);
    rank.cliques = {0, 0, 0, 0};
    std::optional<Exchange> exchange = rank.connect(Scenario::config(bounds, 20));
    exchange->exclude({3});
    rank.barrier();
    if (rank.index() == 1) exchange.reset();
    rank.barrier();
    if (rank.index() % 2 == 0) exchange->exclude({1});
    rank.cliques = {0, 1, 0, 0};
    fill({1}, {2}, rank, exchange);
    if (rank.index() != 3) run_scenarios(rank, *exchange, bounds, {3}, 21300, 2);
    rank.barrier();
    exchange->include({3});
    EXPECT_THAT(exchange->nodes(), ElementsAre(0, 1, 0, 0));
    run_scenarios(rank, *exchange, bounds, {}, 21310, 2);

    // Back on the first host, it needs no network.
    close_ranks({1}, rank, exchange);
    rank.cliques = {0, 0, 0, 0};
    fill({1}, {3}, rank, exchange);
    EXPECT_THAT(exchange->nodes(), ElementsAre(0, 0, 0, 0));
    EXPECT_EQ(exchange->info().network, "");
    run_scenarios(rank, *exchange, bounds, {}, 21320, 2);
    rank.barrier();
  });
}

/// Three ranks in one node, of which rank 0 has closed.
void run_without_the_first(double timeout_seconds,
                           const std::function<void(Rank&, std::optional<Exchange>&)>& body,
                           bool captured = false) {
  run_ranks(kOnCliques, 3, [&](Rank& rank) {
    keep_to_loopback(rank);
    rank.cliques = {0, 0, 0};
    rank.captured = captured && rank.index() == 2;
    std::optional<Exchange> exchange = rank.connect(SmallCall::config(timeout_seconds));
    close_ranks({0}, rank, exchange);
    body(rank, exchange);
    rank.barrier();
  });
}

/// Collective. The members can still make calls, and take another process.
void expect_to_carry_on(Rank& rank, std::optional<Exchange>& exchange, bool recapture = false) {
  const SmallCall call(rank);
  if (exchange) {
    EXPECT_THAT(exchange->excluded(), ElementsAre(0));
    exchange->combine(call.combine(exchange->dispatch(call.dispatch())));
    EXPECT_THAT(call.result(), testing::Each(1.0F));
  }
  rank.before_cliques = nullptr;
  rank.has_network = true;
  fill({0}, {1}, rank, exchange, recapture);
  call.expect_round_trip(*exchange);
}

TEST(AnotherHost, IsRefusedIfThatWouldVoidGraphs) {
  const auto body = [](Rank& rank, std::optional<Exchange>& exchange) {
    rank.cliques = {1, 0, 0};
    const auto attempt = [&] { fill({0}, {1}, rank, exchange); };
    EXPECT_THAT(attempt, throws<Error>("carries on without", "captured graphs", "recapture"));
    if (exchange) {
      EXPECT_THAT(exchange->nodes(), ElementsAre(0, 0, 0));
    }
    expect_to_carry_on(rank, exchange, true);
    EXPECT_THAT(exchange->nodes(), ElementsAre(0, 1, 1));
  };
  run_without_the_first(20, body, true);
}

TEST(AnotherHost, IsRefusedWithoutANetwork) {
  run_without_the_first(20, [](Rank& rank, std::optional<Exchange>& exchange) {
    rank.cliques = {1, 0, 0};
    rank.has_network = rank.index() != 0;
    EXPECT_THAT([&] { fill({0}, {1}, rank, exchange); }, throws<Error>("carries on without", "no NIC"));
    expect_to_carry_on(rank, exchange);
  });
}

TEST(NewProcess, ThatEndsInSetUpIsDropped) {
  run_without_the_first(20, [](Rank& rank, std::optional<Exchange>& exchange) {
    rank.before_cliques = [] { throw std::domain_error("ended"); };
    const auto attempt = [&] { fill({0}, {1}, rank, exchange); };
    rank.index() == 0 ? [&] { EXPECT_THROW(attempt(), std::domain_error); }()
                      : [&] { EXPECT_THAT(attempt, blames(0)); }();
    expect_to_carry_on(rank, exchange);
  });
}

TEST(NewProcess, ThatIsDroppedGivesBackItsShareOfTheSms) {
  const std::vector<Group> groups = thread_groups(1, 60);
  run_ranks(kOnCliques, 2, [&](Rank& rank) {
    keep_to_loopback(rank);
    rank.cliques = {0, 0};
    bool ends = rank.index() == 1;
    rank.connection = [&](int ranks) {
      if (ranks == 2 && ends) throw std::domain_error("ended");
      return Device::Connection{.num_sms = 12 / ranks};
    };
    std::optional<Rank> founder;
    std::optional<Exchange> exchange =
        start_with(1, groups, kOnCliques, rank, founder, SmallCall::config(20));
    EXPECT_ANY_THROW(fill({1}, {0}, rank, exchange));
    if (exchange) {
      EXPECT_EQ(exchange->num_sms(), 12);
    }
    ends = false;
    fill({1}, {0}, rank, exchange);
    EXPECT_EQ(exchange->num_sms(), 6);
    rank.barrier();
  });
}

TEST(NewProcess, AcrossASlowLinkTurnsPushesOnUnlessThereAreGraphs) {
  for (const bool captured : {false, true}) {
    const std::vector<Group> groups = thread_groups(1, 60);
    run_ranks(kOnCliques, 3, [&](Rank& rank) {
      const auto leave_pushes_open = [](Settings& settings) {
        settings.control_interface = "lo";
        settings.push = Toggle::kAuto;
      };
      rank.adjust = leave_pushes_open;
      rank.cliques = {0, 0, 0};
      rank.captured = captured && rank.index() == 0;
      rank.connection = [](int ranks) { return Device::Connection{.slow_link = ranks > 1}; };
      std::optional<Rank> founder;
      std::optional<Exchange> exchange =
          start_with(1, groups, kOnCliques, rank, founder, SmallCall::config(20));
      fill({1}, {0}, rank, exchange, true);
      if (exchange) {
        EXPECT_THAT(Ticket::decode(exchange->invite(2)).layout.pushes, ElementsAre(captured ? 0 : 1));
      }
      fill({2}, {0}, rank, exchange);
      SmallCall(rank).expect_round_trip(*exchange);
      rank.barrier();
    });
  }
}

/// The new process has the lowest rank, so it would win a tie if it counted towards the majority.
TEST(NewProcess, ThatStallsInSetUpCannotOutvoteTheOnlyMember) {
  std::latch given_up(1);
  run_ranks(kOnCliques, 2, [&](Rank& rank) {
    keep_to_loopback(rank);
    rank.cliques = {0, 0};
    std::optional<Exchange> exchange = rank.connect(SmallCall::config(0.5));
    close_ranks({0}, rank, exchange);
    const std::string ticket = ticket_for(0, 1, rank, exchange);
    if (rank.index() == 0) {
      rank.before_cliques = [&] { given_up.wait(); };
      EXPECT_THAT([&] { rank.join(ticket, {.wait_seconds = 60}); },
                  throws<PeerError>("given up waiting", "new ticket"));
    } else {
      EXPECT_TRUE(eventually([&] { return !exchange->joining().empty(); }));
      EXPECT_THAT([&] { exchange->include({0}); }, blames(0));
      given_up.count_down();
      EXPECT_THAT(exchange->excluded(), ElementsAre(0));
      EXPECT_EQ(exchange->dispatch(SmallCall(rank).dispatch()).rows, SmallCall::kTokens);
    }
    rank.barrier();
  });
}

TEST(NewProcess, ThatIsNotIncludedGivesUp) {
  run_without_the_first(20, [](Rank& rank, std::optional<Exchange>& exchange) {
    const std::string ticket = ticket_for(0, 1, rank, exchange);
    if (rank.index() == 0) {
      EXPECT_THAT([&] { rank.join(ticket, {.wait_seconds = 0.05}); },
                  throws<PeerError>("ranks 1, 2 did not include this process in time", "include([0])"));
    }
    rank.barrier();
    if (exchange) {
      EXPECT_THAT([&] { exchange->include({0}); }, blames(0));
    }
    expect_to_carry_on(rank, exchange);
  });
}

TEST(NewProcess, CanWaitInIncludeAndShowsWhileItDoes) {
  run_without_the_first(20, [](Rank& rank, std::optional<Exchange>& exchange) {
    const std::string ticket = ticket_for(0, 2, rank, exchange);
    const SmallCall call(rank);
    if (rank.index() == 0) {
      exchange = rank.join(ticket, {.wait = false});
      EXPECT_THAT([&] { exchange->dispatch(call.dispatch()); }, blames(0));
    }
    EXPECT_THAT(exchange->joining(), IsEmpty());
    rank.barrier();
    if (rank.index() != 0) {
      EXPECT_TRUE(eventually([&] { return exchange->joining() == std::vector{0}; }));
      exchange->release();
      exchange->resume();
      EXPECT_THAT(exchange->excluded(), ElementsAre(0));
    }
    exchange->include({0});
    EXPECT_THAT(exchange->joining(), IsEmpty());
    exchange->release();
    exchange->resume();
    call.expect_round_trip(*exchange);
  });
}

TEST(NewProcess, KeepsOutTheOneThatItReplaced) {
  run_ranks({}, 3, [](Rank& rank) {
    keep_to_loopback(rank);
    std::optional<Exchange> exchange = rank.connect(SmallCall::config());
    exchange->exclude({1});
    std::optional<Exchange> former = rank.index() == 1 ? std::exchange(exchange, std::nullopt) : std::nullopt;
    fill({1}, {0}, rank, exchange);
    if (former) {
      EXPECT_THAT([&] { former->include({1}); }, throws<PeerError>("a new process has taken the place"));
    }
    former.reset();
    rank.barrier();
    exchange->exclude({});
    SmallCall(rank).expect_round_trip(*exchange);
    rank.barrier();
  });
}

TEST(Tickets, AreGoodForOneJoin) {
  run_without_the_first(20, [](Rank& rank, std::optional<Exchange>& exchange) {
    const std::string earlier = ticket_for(0, 1, rank, exchange);
    const std::string ticket = ticket_for(0, 1, rank, exchange);
    const std::string other_members = ticket_for(0, 2, rank, exchange);
    const auto expect_refusal = [&](const std::string& text) {
      if (rank.index() != 0) return;
      EXPECT_THAT([&] { rank.join(text, {.wait = false}); }, throws<Error>("refuses it", "new ticket"));
    };
    expect_refusal(earlier);
    Ticket forged = Ticket::decode(ticket);
    forged.token[1] ^= 1;
    expect_refusal(forged.encode());
    if (rank.index() == 0) exchange = rank.join(ticket, {.wait = false});
    expect_refusal(ticket);
    exchange->include({0});
    expect_refusal(other_members);
    SmallCall(rank).expect_round_trip(*exchange);
  });
}

TEST(Tickets, AreCheckedBeforeUse) {
  run_without_the_first(20, [](Rank& rank, std::optional<Exchange>& exchange) {
    if (rank.index() != 1) return;
    const std::string ticket = exchange->invite(0, "a note");
    const Invitation invitation = read_ticket(" " + ticket + "\n");
    EXPECT_EQ(invitation.rank, 0);
    EXPECT_EQ(invitation.note, "a note");
    EXPECT_EQ(invitation.config.max_ranks, 3);
    EXPECT_EQ(invitation.config.window_bytes, SmallCall::config().window_bytes);

    const auto refused = [](const auto&... parts) { return throws<std::invalid_argument>(parts...); };
    const size_t digits = ticket.rfind('-');
    EXPECT_THAT([&] { Exchange::join("ferry-999" + ticket.substr(digits)); },
                refused("wire version 999", concat("this one has ", kWireVersion)));
    EXPECT_THAT([&] { Exchange::join(""); }, refused("not one of Ferry's"));
    EXPECT_THAT([&] { Exchange::join(ticket, {.device = "cuda"}); }, refused("the group runs on \"cpu\""));
    for (size_t at = digits + 1; at < ticket.size(); at += 7) {
      std::string changed = ticket;
      changed[at] = changed[at] == '0' ? '1' : '0';
      EXPECT_THAT([&] { read_ticket(changed); }, refused("damaged"));
      EXPECT_THAT([&] { read_ticket(ticket.substr(0, at)); }, refused("damaged"));
    }
    EXPECT_THAT([&] { exchange->invite(2); }, refused("rank is 2, which is a member"));
    EXPECT_THAT([&] { exchange->invite(3); }, refused("rank is 3", "0 to 2"));
    EXPECT_THAT([&] { exchange->invite(0, std::string(4097, ' ')); }, refused("note", "4096"));
    exchange.reset();
    EXPECT_THAT([&] { rank.join(ticket); },
                throws<Error>("rank 1, which made the ticket, has closed or died"));
  });
}

std::vector<int16_t> node_of(const Nodes& nodes) {
  GroupLayout layout;
  layout.set_nodes(nodes);
  return layout.node_of;
}

TEST(EmptyPlaces, ArePlannedLikeTheNodesSoFar) {
  EXPECT_THAT(node_of(plan_nodes({{0, 0}, ""}, 4, kMaxNodeRanks)), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(node_of(plan_nodes({{0, 0}, ""}, 5, 3)), ElementsAre(0, 0, 0, 1, 1));
  EXPECT_THAT(node_of(plan_nodes({{0, 0, 2}, ""}, 7, kMaxNodeRanks)), ElementsAre(0, 0, 1, 1, 2, 2, 3));
  EXPECT_THAT(node_of(plan_nodes({{0, 1, 0, 0}, ""}, 4, kMaxNodeRanks)), ElementsAre(0, 1, 0, 0));
}

}  // namespace
}  // namespace ferry::test
