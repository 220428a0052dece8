// Tests of the arithmetic that sizes windows, rings and launches.
#include "backend/cuda/bandwidth_model.hpp"
#include "backend/cuda/geometry.hpp"
#include "common/tile_scratch.hpp"
#include "runtime/row_steps.hpp"
#include "runtime/sizing.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

TEST(Shape, DividesExactly) {
  for (const int ranks : {1, 2, 3, 7, 64, kMaxRanks}) {
    for (int experts = 1; experts <= kMaxExperts; experts += experts < 300 ? 1 : 263) {
      const Shape shape = Shape::make(ranks, experts, 1, false, Layout::kExpert);
      for (int expert = 0; expert < experts; ++expert) {
        ASSERT_EQ(shape.rank_of(expert), expert / ((experts + ranks - 1) / ranks))
            << experts << " on " << ranks;
      }
    }
  }
}

TEST(Window, HoldsWhatItWasSizedFor) {
  for (const Sizing& sizing :
       {Sizing{8, 256, 7168, 8, 4096}, Sizing{128, 8192, 7, 64, 1}, Sizing{1, 1, 1, 1, 1},
        Sizing{2, 4, 512, 2, 128}, Sizing{128, 128, 16384, 1, 2}, Sizing{16, 448, 7168, 8, kMaxTokens}}) {
    SCOPED_TRACE(sizing.hidden);
    const int64_t bytes = window_bytes_for(sizing);
    const WindowLayout layout = WindowLayout::within(bytes, 0);
    Node node;
    node.layout = layout;
    EXPECT_EQ(layout.weights_offset(0), bytes);
    EXPECT_EQ((layout.slot_offset(1) + layout.data_offset()) % kLineBytes, 0);
    for (const bool is_map : {false, true}) {
      CombineCall call;
      call.route.shape = Shape::make(static_cast<int>(sizing.ranks), static_cast<int>(sizing.num_experts),
                                     static_cast<int>(sizing.topk), is_map, Layout::kRank);
      DispatchCall dispatch;
      dispatch.fields[0].bytes = sizing.hidden * 2;
      dispatch.plan.route.shape = call.route.shape;
      fit_dispatch(node, dispatch);
      const Ring& ring = dispatch.ring;
      EXPECT_GE(ring.depth, is_map ? Ring::kMinDepth : sizing.max_tokens / 2);
      EXPECT_LE(ring.record_offset({ring.depth, 0}, 0), layout.data_bytes);
      EXPECT_LE(ring.owner_flag({ring.depth, 0}), layout.flags);
      call.row_bytes = sizing.hidden * 4;
      call.scalars.present = true;
      fit_combine(node, false, false, call);
      EXPECT_LE(call.ring.record_offset({Ring::kMinDepth, 0}, 0), layout.data_bytes);
    }
  }
}

TEST(Window, GrowsWithNeitherRanksNorExperts) {
  const int64_t bytes = window_bytes_for({8, 256, 7168, 8, 4096});
  EXPECT_LT(bytes, 128'000'000);
  EXPECT_LT(window_bytes_for({kMaxNodeRanks, kMaxExperts, 7168, 8, 4096}),
            bytes + bytes / (ListLayout::kShare - 1));
}

/// With uniform routing a rank has 23,100 tasks.
TEST(Window, HoldsHalfOfALargeCombineInItsSendBuffer) {
  const Sizing sizing{8, 256, 7168, 8, 4096};
  Config config{.window_bytes = window_bytes_for(sizing), .low_latency = sizing};
  const auto fit = [&] {
    const Node node{.ranks = 8, .group_ranks = 8, .layout = layout_for(config, {}, true), .net = {}};
    CombineCall combine;
    combine.route.shape = Shape::make(8, 256, 8, false, Layout::kRank);
    combine.row_bytes = 14336;
    fit_combine(node, false, false, combine);
    EXPECT_LE(node.layout.total_bytes(), 256'000'000);
    return combine;
  };
  EXPECT_GE(fit().buffer.records, 12'000);
  EXPECT_GE(fit().low_latency_tokens, 128);
  // A window of the user's size keeps its slots.
  ++config.window_bytes;
  EXPECT_GE(fit().low_latency_tokens, 256);
}

TEST(Window, DecodeIsLowLatencyOnAnyLink) {
  Node node{.ranks = 8, .group_ranks = 8, .push = true, .layout = {}, .net = {}};
  EXPECT_LT(window_bytes_for({8, 256, 7168, 8, 128}), 64'000'000);
  for (const int tokens : {1, 128, 256}) {
    node.layout = WindowLayout::within(window_bytes_for({8, 256, 7168, 8, tokens}), 0);
    DispatchCall dispatch;
    CombineCall combine;
    dispatch.plan.route.shape = combine.route.shape = Shape::make(8, 256, 8, false, Layout::kMasked);
    dispatch.plan.route.tokens = tokens;
    dispatch.fields[0].bytes = combine.row_bytes = 14336;
    fit_dispatch(node, dispatch);
    fit_combine(node, false, false, combine);
    EXPECT_TRUE(makes_packet(node, dispatch)) << tokens;
    EXPECT_GE(combine.low_latency_tokens, tokens);
  }
}

TEST(Geometry, FitsSharedMemory) {
  const Resources hopper{8, 232448, true};
  for (int64_t bytes = 16; bytes < 300'000; bytes += bytes / 160 * 16 + 16) {
    DispatchCall call;
    call.fields[0] = {.input_stride = bytes, .bytes = bytes};
    call.record_bytes = bytes;
    const ScatterGeometry geometry = scatter_geometry(call, hopper);
    ASSERT_LE(geometry.shared_bytes(), hopper.shared_bytes) << bytes;
    ASSERT_GE(geometry.warps, kRowWarps / 2) << bytes;
    ASSERT_EQ(geometry.bulk_bytes[0], bytes);
    call.fields[0].input_stride += 2;
    ASSERT_EQ(scatter_geometry(call, hopper).bulk_bytes[0], 0);
  }
}

TEST(Geometry, ReduceFitsEachGpu) {
  CombineCall call;
  call.row_bytes = 14336;
  for (const Resources& gpu : {Resources{8, 101376, false}, {8, 166912, false}, {8, 232448, true}}) {
    EXPECT_LE(reduce_geometry(call, gpu).shared_bytes(), gpu.shared_bytes);
    EXPECT_LE(kScratchBytes, gpu.shared_bytes);
  }
}

TEST(Geometry, PlanHasRoomForItsFastPathOnEachGpu) {
  PlanCall call;
  for (const Resources& gpu : {Resources{8, 101376, false}, {8, 166912, false}, {8, 232448, true}}) {
    call.route.shape = Shape::make(8, 256, 8, false, Layout::kExpert);
    const PlanGeometry geometry = plan_geometry(call, gpu);
    EXPECT_LE(geometry.shared_bytes, gpu.shared_bytes);
    EXPECT_GE(geometry.warps, 16);
    EXPECT_GE(geometry.shared_bytes, geometry.warps * int32_t{sizeof(TaskScratch)});
    call.route.shape = Shape::make(8, 256, 8, true, Layout::kExpert);
    EXPECT_EQ(plan_geometry(call, gpu).shared_bytes, 0);
  }
}

TEST(BandwidthModel, LargePassesOverlapTheRoundsWithAGpuEach) {
  constexpr int64_t kLarge = 180'000'000;
  const Hardware own{.ranks = 8, .ranks_on_gpu = 1, .nvlinks = 18};
  const Hardware shared{.ranks = 8, .ranks_on_gpu = 8, .nvlinks = 18};
  Settings settings;
  EXPECT_TRUE(overlaps_passes(own, settings, kLarge));
  EXPECT_FALSE(overlaps_passes(own, settings, kLarge / 10));
  EXPECT_FALSE(overlaps_passes(shared, settings, kLarge));
  settings.overlap_passes = Toggle::kOn;
  EXPECT_TRUE(overlaps_passes(shared, settings, kLarge / 10));
  settings.overlap_passes = Toggle::kOff;
  EXPECT_FALSE(overlaps_passes(own, settings, kLarge));
}

TEST(BandwidthModel, FollowsTheLink) {
  Hardware hardware{
      .sms = 132, .generation = 9, .memory_rate = 4800, .ranks = 8, .ranks_on_gpu = 1, .nvlinks = 18};
  EXPECT_EQ(default_sms(hardware), 19);
  EXPECT_EQ(max_default_sms(hardware), 44);
  EXPECT_EQ(max_default_sms({.sms = 132, .ranks = 4, .ranks_on_gpu = 4}), 16);
  EXPECT_FALSE(link_bound(hardware, 8));
  EXPECT_TRUE(link_bound(hardware, 32));
  hardware.nvlinks = 8;
  EXPECT_EQ(default_sms(hardware), 9);
  hardware.nvlinks = 0;
  EXPECT_EQ(default_sms(hardware), 4);
  EXPECT_TRUE(link_bound(hardware, 4));
  hardware.ranks = hardware.ranks_on_gpu = 64;
  EXPECT_EQ(default_sms(hardware), 2);
}

TEST(BandwidthModel, APassTakesMoreSmsForAFasterMemory) {
  EXPECT_EQ(sms_that_fill_memory({.sms = 108, .memory_rate = 2039}), 54);
  EXPECT_EQ(sms_that_fill_memory({.sms = 132, .memory_rate = 4800}), 96);
  EXPECT_EQ(sms_that_fill_memory({.sms = 148, .memory_rate = 8000}), 148);
}

TEST(LocalPasses, AreQueuedOnlyWhileTheRankMayHaveRecordsLeft) {
  constexpr int64_t kInRound = 100;
  EXPECT_EQ((RecordGuess{100, 900}.rounds(kInRound)), 1);
  EXPECT_EQ((RecordGuess{101, 101}.rounds(kInRound)), 2);
  EXPECT_EQ((RecordGuess{170, 260}.rounds(kInRound)), 2);
  // Each later pass would find room for only 50.
  EXPECT_EQ((RecordGuess{400, 800}.rounds(kInRound)), 7);
  // With a capacity, this rank may itself be the fullest.
  EXPECT_EQ((RecordGuess{170, 260, false}.rounds(kInRound)), 3);
}

TEST(BandwidthModel, LargeBatchesTakeALocalPassWithAGpuEachOnNvlink) {
  const Hardware own{.ranks = 8, .ranks_on_gpu = 1, .nvlinks = 18};
  const Hardware shared{.ranks = 8, .ranks_on_gpu = 2, .nvlinks = 18};
  const Config large{.low_latency = Sizing{8, 256, 7168, 8, 4096}, .max_ranks = 8};
  const Sizing decode{8, 256, 7168, 8, 128};
  const Config small{.window_bytes = window_bytes_for(decode), .low_latency = decode, .max_ranks = 8};
  const Config roomy{.window_bytes = 128 << 20, .low_latency = decode, .max_ranks = 8};
  Settings settings;
  EXPECT_TRUE(takes_local_pass(own, settings, large));
  EXPECT_FALSE(takes_local_pass(own, settings, small));
  EXPECT_TRUE(takes_local_pass(own, settings, roomy));
  Config once = roomy;
  once.low_latency_round_once = true;
  EXPECT_FALSE(takes_local_pass(own, settings, once));
  once.large_batches = true;
  EXPECT_TRUE(takes_local_pass(own, settings, once));
  EXPECT_FALSE(takes_local_pass(shared, settings, large));
  EXPECT_FALSE(takes_local_pass({.ranks = 8, .ranks_on_gpu = 1, .nvlinks = 0}, settings, large));
  settings.local_pass = Toggle::kOff;
  EXPECT_FALSE(takes_local_pass(own, settings, large));
  settings.local_pass = Toggle::kOn;
  EXPECT_TRUE(takes_local_pass(shared, settings, small));
  settings.push = Toggle::kOn;
  EXPECT_FALSE(takes_local_pass(own, settings, large));
}

}  // namespace
}  // namespace ferry::test
