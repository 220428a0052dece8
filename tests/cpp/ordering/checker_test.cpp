// Tests the checker itself, on kernels of a few lines whose races and costs are known.
#include "ordering/checked_node.hpp"

namespace ferry::test {
namespace {

using testing::IsEmpty;
using testing::SizeIs;

/// One lane's view of two ranks, each with two blocks of two warps. All memory is in rank 1's window.
struct Litmus {
  CheckedWarp& warp;
  const Node& node;

  bool is(int rank, int block, int warp_in_block = 0) const {
    return node.rank == rank && warp.block_index() == block && warp.warp_in_block() == warp_in_block;
  }
  uint64_t* word(int index) const {
    return at_offset<uint64_t>(node.windows[1], node.layout.slot_offset(0) + WindowLayout::kHeadBytes) +
           2 * index;
  }
  Tagged* unit() const { return reinterpret_cast<Tagged*>(word(3)); }
  uint64_t* flag() const { return word(4); }

  void write(int lane = 3) const {
    if (warp.lane() == lane) observe(word(0), 8, AccessKind::kWrite);
  }
  void read(int index = 0) const {
    if (warp.lane() == 5) observe(word(index), 8, AccessKind::kRead);
  }
  void signal() const {
    if (warp.lane() == 0) warp.signal(flag(), 1);
  }
  void await_flag() const {
    while (warp.ballot(warp.load_flag(flag()) == 0) != 0) warp.idle(0);
  }
  void await_tag() const {
    while (warp.ballot(warp.load_atomic(unit()).tag != tag_of(1)) != 0) warp.idle(0);
  }
};

Findings run_litmus(const std::function<void(const Litmus&)>& kernel) {
  return run_checked_kernel({2, {.window_bytes = 8 << 20}}, [&](CheckedWarp& warp, const Node& node) {
    kernel({warp, node});
  });
}

/// Rank 0 runs `send`, and rank 1 `receive` and then reads.
size_t races_in_message(const std::function<void(const Litmus&)>& send,
                        const std::function<void(const Litmus&)>& receive) {
  const auto kernel = [&](const Litmus& lane) {
    if (lane.is(0, 0)) send(lane);
    if (!lane.is(1, 0)) return;
    receive(lane);
    lane.read();
  };
  return run_litmus(kernel).races.size();
}

void send_in_order(const Litmus& lane) {
  lane.write();
  lane.warp.release();
  lane.signal();
}

void receive_in_order(const Litmus& lane) {
  lane.await_flag();
  lane.warp.acquire();
}

TEST(Checker, FlagNeedsBothFencesInTheirPlaces) {
  const auto releases_early = [](const Litmus& lane) {
    lane.warp.release();
    lane.write(0);
    lane.signal();
  };
  const auto acquires_early = [](const Litmus& lane) {
    lane.warp.acquire();
    lane.await_flag();
  };
  EXPECT_EQ(races_in_message(send_in_order, receive_in_order), 0);
  EXPECT_EQ(races_in_message(releases_early, receive_in_order), 1);
  EXPECT_EQ(races_in_message(send_in_order, acquires_early), 1);
}

TEST(Checker, TagOrdersNothing) {
  const auto send = [](const Litmus& lane) {
    lane.write();
    lane.warp.release();
    lane.warp.store_atomic(lane.unit(), {{}, tag_of(1)});
  };
  const auto receive = [](const Litmus& lane) {
    lane.await_tag();
    lane.warp.acquire();
  };
  EXPECT_EQ(races_in_message(send, receive), 1);
}

TEST(Checker, TaggedUnitIsOverwrittenOnlyAfterItsReader) {
  for (const bool releases : {false, true}) {
    const Findings findings = run_litmus([&](const Litmus& lane) {
      if (lane.is(0, 0)) {
        lane.warp.store_atomic(lane.unit(), {{}, tag_of(1)});
        receive_in_order(lane);
        lane.warp.store_atomic(lane.unit(), {{}, tag_of(1 + kSlots)});
      } else if (lane.is(1, 0)) {
        lane.await_tag();
        if (releases) lane.warp.release();
        lane.signal();
      }
    });
    EXPECT_THAT(findings.races, SizeIs(releases ? 0 : 1));
  }
}

TEST(Checker, WeakerReleasesPassOnNoStoreOfTheirKernel) {
  for (const auto release : {&CheckedWarp::release_loads, &CheckedWarp::release_earlier_kernels}) {
    const auto send = [&](const Litmus& lane) {
      lane.write();
      (lane.warp.*release)({});
      lane.signal();
    };
    EXPECT_EQ(races_in_message(send, receive_in_order), 1);
  }
}

TEST(Checker, ReleaseOfLoadsHandsMemoryBack) {
  for (const bool releases : {false, true}) {
    const Findings findings = run_litmus([&](const Litmus& lane) {
      if (lane.is(0, 0)) {
        lane.read();
        if (releases) lane.warp.release_loads();
        lane.signal();
      } else if (lane.is(1, 0)) {
        receive_in_order(lane);
        lane.write();
      }
    });
    EXPECT_THAT(findings.races, SizeIs(releases ? 0 : 1));
  }
}

TEST(Checker, BulkStoresNeedTheirFlush) {
  for (const bool stores : {false, true}) {
    const auto send = [&](const Litmus& lane) {
      lane.warp.begin_rows(true);
      lane.write();
      lane.warp.end_rows();
      lane.warp.flush_bulk(stores);
      lane.warp.release();
      lane.signal();
    };
    EXPECT_EQ(races_in_message(send, receive_in_order), stores ? 0 : 1);
  }
}

TEST(Checker, ArriveOrdersOnlyItsOwnRank) {
  for (const int reader : {0, 1}) {
    const Findings findings = run_litmus([&](const Litmus& lane) {
      if (lane.is(0, 0)) {
        lane.write();
        lane.warp.sync();
        if (lane.warp.lane() == 0) lane.warp.arrive(lane.flag(), 1);
      } else if (lane.is(reader, 1)) {
        receive_in_order(lane);
        lane.read();
      }
    });
    EXPECT_THAT(findings.races, SizeIs(reader));
  }
}

TEST(Checker, BarriersOrderTheirOwnWarpOrBlock) {
  const auto races = [](int block, int warp_in_block, const std::function<void(CheckedWarp&)>& barrier) {
    const auto kernel = [&](const Litmus& lane) {
      if (lane.is(0, 0)) lane.write();
      barrier(lane.warp);
      if (lane.is(0, block, warp_in_block)) lane.read();
    };
    return run_litmus(kernel).races;
  };
  EXPECT_THAT(races(0, 0, [](CheckedWarp& warp) { warp.ballot(true); }), SizeIs(1));
  EXPECT_THAT(races(0, 0, [](CheckedWarp& warp) { warp.sync(); }), IsEmpty());
  EXPECT_THAT(races(0, 1, [](CheckedWarp& warp) { warp.sync(); }), SizeIs(1));
  EXPECT_THAT(races(0, 1, [](CheckedWarp& warp) { warp.sync_block(true); }), IsEmpty());
  EXPECT_THAT(races(1, 0, [](CheckedWarp& warp) { warp.sync_block(true); }), SizeIs(1));
}

/// One warp polls and reads a word. Behind the block's barrier, another then copies two rows.
TEST(Checker, CountsTheLongestChainOfRemoteReads) {
  const Findings findings = run_litmus([](const Litmus& lane) {
    if (lane.warp.warp_in_block() == 0) {
      for (int poll = 0; poll < 3; ++poll) lane.warp.ballot(lane.warp.load_flag(lane.flag()) != 0);
      lane.warp.acquire();
      lane.read();
    }
    lane.warp.sync_block(true);
    if (lane.warp.warp_in_block() == 0) return;
    for (const int row : {1, 2}) {
      lane.warp.begin_rows(false);
      lane.read(row);
      lane.warp.end_rows();
      lane.warp.release();
    }
  });
  using testing::FieldsAre;
  EXPECT_THAT(findings.costs[0].at(1), FieldsAre(3, 1, 4, 1));
  EXPECT_THAT(findings.costs[1].at(1), FieldsAre(0, 0, 4, 1));
}

}  // namespace
}  // namespace ferry::test
