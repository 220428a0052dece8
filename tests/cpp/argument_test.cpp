// Bad arguments are named, and leave the exchange as it was.
#include "runtime/direct_pool.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using Arguments = BackendTest;
using std::int64_t;
using std::invalid_argument;

template <class Args>
struct BadArgument {
  std::function<void(Args&)> change;
  const char* message;
};

TEST_P(Arguments, OfDispatch) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    const std::vector<BadArgument<DispatchArgs>> cases{
        {[](auto& a) { a.routing.topk = 65; }, "topk is 65; use a value from 1 to 64"},
        {[](auto& a) { a.routing.num_experts = 8193; }, "num_experts is 8193; use a value from 1 to 8192"},
        {[](auto& a) { a.x.count = kMaxTokens + 1; },
         "tokens in x is 16777217; use a value from 0 to 16777216"},
        {[](auto& a) { a.x.columns = 0; }, "x has 0 columns"},
        {[](auto& a) { a.x.columns = 1 << 20; }, "raise window_bytes to"},
        {[](auto& a) { a.x.data = nullptr; }, "x is null"},
        {[](auto& a) { a.x.data = static_cast<const char*>(a.x.data) + 1; },
         "align it to its element size, 4"},
        {[](auto& a) { a.x.stride_bytes = 130; }, "stride of 130"},
        {[](auto& a) { a.routing.data = nullptr; }, "routing is null"},
        {[](auto& a) { a.weights = nullptr; }, "weights is null"},
        {[](auto& a) {
           a.scales = Rows{a.x.data, 3, 1};
         },
         "scales has 3 rows"},
        {[](auto& a) { a.align = 0; }, "align is 0"},
        {[](auto& a) { a.align = 8, a.layout = Layout::kRank; }, "align is 8, but the rank layout"},
        {[](auto& a) { a.capacity = -1; }, "capacity is -1; use a value from 0 to 1073741824"},
        {[](auto& a) { a.route = Route(); }, "route is empty"}};
    for (const BadArgument<DispatchArgs>& one : cases) {
      DispatchArgs args = call.dispatch();
      one.change(args);
      if (rank.index() == 0) {
        EXPECT_THAT([&] { exchange.dispatch(args); }, throws<invalid_argument>(one.message));
      }
    }
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Arguments, OfCombine) {
  run(1, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    Exchange other = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    const Dispatched got = exchange.dispatch(call.dispatch());
    const std::vector<BadArgument<CombineArgs>> cases{
        {[](auto& a) { a.y.count = 3; }, "y has 3 rows; pass the 84"},
        {[](auto& a) { a.y.type = Type::kByte; }, "cannot be summed"},
        {[](auto& a) { a.out = nullptr; }, "out is null"},
        {[](auto& a) { a.scalars = CombineArgs::Scalars{}; }, "scalars.in is null"},
        {[](auto& a) { a.quantize = Quantize::kMxFp8; }, "quantize is \"mxfp8\", which only a dispatch has"},
        {[](auto& a) { a.quantize = Quantize::kFp8, a.summation = Summation::kFlat; }, "use kByRank"},
        {[](auto& a) { a.quantize = Quantize::kFp8, a.biases = {a.out}; }, "there is a bias"},
        {[](auto& a) { a.quantize = Quantize::kFp8, a.scalars = CombineArgs::Scalars{}; }, "scalars is set"},
        {[](auto& a) { a.terms = 2; }, "terms is 2, but summation is kByRank"},
        {[](auto& a) { a.terms = 1, a.summation = Summation::kOnce; }, "terms is 1; use a value from 2 to"},
        {[](auto& a) { a.terms = 2, a.summation = Summation::kFlat, a.biases = {a.out}; }, "there is a bias"},
        {[&](auto& a) { a.route = other.dispatch(call.dispatch()).route; }, "another exchange"}};
    for (const BadArgument<CombineArgs>& one : cases) {
      CombineArgs args = call.combine(got);
      one.change(args);
      EXPECT_THAT([&] { exchange.combine(args); }, throws<invalid_argument>(one.message));
    }
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Arguments, IdOutOfRangeIsRejectedBeforeAnythingIsSent) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    for (const int64_t id : {int64_t{SmallCall::kExperts}, int64_t{-2}, int64_t{1} << 32}) {
      std::vector<int64_t> ids(size_t{2} * SmallCall::kTokens, 0);
      ids[2 * 37 + 1] = id;
      const Buffer bad = rank.upload(ids);
      DispatchArgs args = call.dispatch();
      args.routing.data = bad.get();
      if (rank.index() == 1) {
        EXPECT_THAT([&] { exchange.dispatch(args); },
                    throws<invalid_argument>("topk_idx[37, 1] is " + std::to_string(id), "from 0 to 11"));
      }
      call.expect_round_trip(exchange);
    }
    rank.barrier();
  });
}

TEST_P(Arguments, DirectPoolIsReused) {
  run(1, [](Rank& rank) {
    Config config = SmallCall::config();
    config.direct_bytes = 4096;
    Exchange exchange = rank.connect(config);
    Buffer first = exchange.allocate(1000);
    const void* address = first.get();
    const Buffer second = exchange.allocate(3072);
    EXPECT_EQ(static_cast<const char*>(second.get()) - static_cast<const char*>(address), 1024);
    EXPECT_THAT([&] { exchange.allocate(1); },
                throws<invalid_argument>("direct_bytes is 4096 and 4072 are in use"));
    first.reset();
    EXPECT_THROW(exchange.allocate(1025), invalid_argument);
    EXPECT_EQ(exchange.allocate(1024).get(), address);
  });
}

TEST(DirectPool, KeepsTheMemoryOfGraphsFromOtherBuffers) {
  const auto memory = std::make_shared<std::array<std::byte, 4096>>();
  const auto pool = std::make_shared<DirectPool>(Mapping(memory, memory->data()), 0, 4096, [] {});
  const auto offset = [&](const Buffer& part) {
    return part ? static_cast<std::byte*>(part.get()) - pool->begin() : -1;
  };
  EXPECT_EQ(offset(pool->allocate(4096, false)), 0);
  EXPECT_EQ(offset(pool->allocate(1000, true)), 0);
  EXPECT_EQ(offset(pool->allocate(3073, false)), -1);
  const Buffer eager = pool->allocate(3072, false);
  EXPECT_EQ(offset(eager), 1024);
  EXPECT_EQ(offset(pool->allocate(1024, true)), 0);
  EXPECT_THAT([&] { pool->allocate(1025, false); }, throws<invalid_argument>("3072 are in use"));
}

TEST(DirectPool, LastBufferWaitsForKernelsBeforeTheWindowGoes) {
  auto memory = std::make_shared<std::array<std::byte, 4096>>();
  const std::weak_ptr window = memory;
  std::vector<bool> mapped_in_waits;
  auto pool = std::make_shared<DirectPool>(Mapping(memory, memory->data()), 0, 4096,
                                           [&] { mapped_in_waits.push_back(!window.expired()); });
  memory.reset();
  pool->allocate(1, false);
  Buffer first = pool->allocate(1, false);
  Buffer last = pool->allocate(1, false);
  pool.reset();
  first.reset();
  EXPECT_THAT(mapped_in_waits, testing::IsEmpty());
  last.reset();
  EXPECT_THAT(mapped_in_waits, testing::ElementsAre(true));
  EXPECT_TRUE(window.expired());
}

TEST_P(Arguments, SegmentsComeFromTheEndOfTheDirectPool) {
  run(1, [](Rank& rank) {
    Config config = SmallCall::config();
    config.direct_bytes = 4100;
    Exchange exchange = rank.connect(config);
    const DirectMemory pool = exchange.direct_memory();
    const auto offset = [&](const Buffer& part) {
      return part ? static_cast<const char*>(part.get()) - static_cast<const char*>(pool.begin) : -1;
    };
    EXPECT_EQ(pool.bytes, 4100);
    EXPECT_EQ(offset(pool.allocate_segment(4101)), -1);
    EXPECT_EQ(offset(pool.allocate_segment(4100)), 0);
    Buffer last = pool.allocate_segment(1024);
    const Buffer middle = pool.allocate_segment(1000);
    EXPECT_EQ(offset(last), 3072);
    EXPECT_EQ(offset(middle), 2048);
    EXPECT_THROW(exchange.allocate(2049), invalid_argument);
    last.reset();
    EXPECT_EQ(offset(pool.allocate_segment(1024)), 3072);
    EXPECT_EQ(offset(pool.allocate_segment(2048)), 0);
    exchange.allocate(1);
    EXPECT_EQ(offset(pool.allocate_segment(2048)), -1);
    EXPECT_EQ(offset(pool.allocate_segment(1536)), 512);
    EXPECT_THAT([&] { pool.allocate_segment(0); }, throws<invalid_argument>("bytes is 0"));
  });
}

INSTANTIATE_TEST_SUITE_P(, Arguments, testing::ValuesIn(all_platforms()), platform_name);

TEST(Configuration, IsChecked) {
  const std::vector<BadArgument<Config>> cases{{[](auto& c) { c.device = "gpu"; }, "device is \"gpu\""},
                                               {[](auto& c) { c.device = "cuda:"; }, "device is \"cuda:\""},
                                               {[](auto& c) { c.window_bytes = 100; }, "window_bytes is 100"},
                                               {[](auto& c) { c.direct_bytes = -1; }, "direct_bytes is -1"},
                                               {[](auto& c) { c.num_sms = -1; }, "num_sms is -1"},
                                               {[](auto& c) { c.timeout_seconds = 0; }, "timeout is 0"}};
  Group group = thread_groups(1)[0];
  for (const BadArgument<Config>& one : cases) {
    Config config{.device = "cpu"};
    one.change(config);
    EXPECT_THAT([&] { const Exchange exchange(group, config); }, throws<invalid_argument>(one.message));
  }
  group.size = kMaxRanks + 1;
  EXPECT_THAT([&] { const Exchange exchange(group, {.device = "cpu"}); },
              throws<invalid_argument>("size is 1025; use a value from 1 to 1024"));
}

}  // namespace
}  // namespace ferry::test
