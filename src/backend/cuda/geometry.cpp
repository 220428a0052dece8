#include "backend/cuda/geometry.hpp"

#include <algorithm>

#include "common/tile_scratch.hpp"

namespace ferry {
namespace {

/// The lead, as a percentage of the tasks that a rank has in flight. A shorter one makes warps wait for
/// rows, and a longer one pushes the rows out of L2 before they are read.
constexpr int32_t kScatterLead = 40;
constexpr int32_t kQuantizingLead = 120;
constexpr int32_t kReduceLead = 15;
/// The most of a rank's share of L2 that the lead's rows may fill, as a percentage.
constexpr int32_t kScatterCache = 9;
constexpr int32_t kQuantizingCache = 12;
constexpr int32_t kReduceCache = 20;
/// The same for the rows of a send buffer that some ranks have read, and others not yet.
constexpr int32_t kPacingCache = 10;

/// What a rank must have on its way to fill a link: 350 GB/s for 2 us.
constexpr int64_t kLinkBytesInFlight = 700'000;

/// What a warp takes at once, when it has no buffer to fill.
constexpr int64_t kBatchBytes = 16 << 10;
constexpr int32_t kRefills = 4;
/// What a warp takes of short partials, which then share their fences and their trips to memory.
constexpr int64_t kReduceBatchBytes = 48 << 10;

int32_t limit_lead(int32_t lead, const Ring& ring, int64_t cache_bytes) {
  const int64_t cached = cache_bytes / std::max<int64_t>(ring.slot_bytes, 1);
  return static_cast<int32_t>(std::max<int64_t>(1, std::min<int64_t>({cached, lead, ring.depth / 2})));
}

bool suits_engine(const DispatchCall& call, int index) {
  const Field& field = call.fields[index];
  if (field.bytes == 0 || (index == 1 && call.scale_map.layout != ScaleLayout::kRow)) return false;
  int64_t bits = reinterpret_cast<std::intptr_t>(field.output) | field.bytes;
  if (!call.quantizer.active()) bits |= reinterpret_cast<std::intptr_t>(field.input) | field.input_stride;
  return bits % 16 == 0;
}

/// A kernel that only reads its peers' rows is faster with few stages, if they cover the link's latency.
bool few_stages_suffice(const CombineCall& call, const Resources& resources) {
  if (call.may_be_low_latency() || call.quantized || SendBuffer::is_pass(call.buffer.step)) return false;
  // The kernel of the rings is faster with the space left to L1 in any case.
  if (!call.buffer.has_local_pass()) return call.direct_offset != RowOffsets::kNotDirect;
  return int64_t{resources.sms} * kRowWarps * ReduceGeometry::kFewStages * ReduceGeometry::kPieceBytes >=
         kLinkBytesInFlight;
}

}  // namespace

PlanGeometry plan_geometry(const PlanCall& call, const Resources& resources) {
  const Shape& shape = call.route.shape;
  if (call.step == PlanStep::kWaitForPeers || call.repeats() || !has_fast_tasks(shape)) return {};
  constexpr int32_t kTaskBytes = sizeof(TaskScratch);
  const int32_t warps = std::min(kPlannerWarps, resources.shared_bytes / kTaskBytes);
  // Much more would take from L1. Where a `SortScratch` is larger still, fewer warps sort.
  const int32_t sort_bytes = has_fast_sort(shape) ? SortScratch::bytes(shape) : 0;
  const int32_t each = std::clamp(sort_bytes, kTaskBytes, kTaskBytes * 3 / 2);
  return {warps, std::min(warps * each, resources.shared_bytes)};
}

ScatterGeometry scatter_geometry(const DispatchCall& call, const Resources& resources) {
  ScatterGeometry geometry;
  int64_t record_bytes = 0;
  for (int i = 0; i < kFields && resources.bulk_copy; ++i) {
    const Field& field = call.fields[i];
    if (!suits_engine(call, i)) continue;
    geometry.bulk_bytes[i] = field.bytes;
    record_bytes = field.offset + field.bytes;
  }
  if (record_bytes > 0) {
    // A whole number of rows or equal pieces a warp, on as many warps as then fit.
    // A low-latency call wants all the warps.
    const int64_t share = resources.shared_bytes / (kRowWarps - (call.has_packet ? 0 : 1));
    const int64_t pieces =
        ceil_div(record_bytes, call.has_packet ? share - 2 * kLineBytes : share + share / 4);
    geometry.piece_bytes = static_cast<int32_t>(round_up(ceil_div(record_bytes, pieces), kLineBytes));
    const int32_t buffer_bytes = geometry.piece_bytes + kBarrierBytes;
    geometry.buffers = std::clamp(static_cast<int32_t>(share / buffer_bytes), 1, 32);
    geometry.warps = std::min(kRowWarps, resources.shared_bytes / (geometry.buffers * buffer_bytes));
    // With short rows a warp refills its buffers several times in a batch, which shares the cost of fetching
    // tickets, tasks and flags, and of the fences.
    geometry.tuning.batch =
        geometry.buffers < kRefills ? geometry.buffers : std::min(32, kRefills * geometry.buffers);
  } else {
    geometry.tuning.batch = static_cast<int32_t>(std::clamp<int64_t>(kBatchBytes / call.record_bytes, 1, 32));
  }
  geometry.tuning.num_blocks = resources.sms;
  geometry.tuning.part_bytes = Quantizer::kUnit;
  const int32_t lead = call.quantizer.active() ? kQuantizingLead : kScatterLead;
  const int32_t cache = call.quantizer.active() ? kQuantizingCache : kScatterCache;
  geometry.tuning.lead = limit_lead(resources.sms * geometry.warps * geometry.tuning.batch * lead / 100,
                                    call.ring, resources.cache_bytes * cache / 100);
  if (call.buffer.has_local_pass()) {
    // A rank's own tasks in flight span several tokens, and a shorter lead would keep its warps from them.
    const int64_t in_flight = int64_t{resources.sms} * geometry.warps * geometry.tuning.batch;
    const int64_t cached = resources.cache_bytes * kPacingCache / 100 / call.record_bytes;
    geometry.tuning.lead = static_cast<int32_t>(
        std::min(std::max(cached, 3 * in_flight / (2 * call.ring.num_peers)), kMaxTokens));
  }
  return geometry;
}

ReduceGeometry reduce_geometry(const CombineCall& call, const Resources& resources) {
  ReduceGeometry geometry;
  if (few_stages_suffice(call, resources) || geometry.shared_bytes() > resources.shared_bytes) {
    geometry.stages = ReduceGeometry::kFewStages;
  }
  // The tasks in flight must leave most of the ring free.
  const int32_t num_warps = resources.sms * kRowWarps;
  const int64_t fit = int64_t{call.ring.depth} * call.ring.num_peers / (4 * num_warps);
  const int64_t batch = 2 * call.row_bytes > geometry.buffer_bytes() ? 1 : kReduceBatchBytes / call.row_bytes;
  geometry.tuning.batch = static_cast<int32_t>(std::clamp<int64_t>(std::min(batch, fit), 1, 32));
  geometry.tuning.lead = limit_lead(num_warps * geometry.tuning.batch * kReduceLead / 100, call.ring,
                                    resources.cache_bytes * kReduceCache / 100);
  geometry.tuning.num_blocks = resources.sms;
  geometry.tuning.part_bytes = ReduceGeometry::kPieceBytes;
  return geometry;
}

}  // namespace ferry
