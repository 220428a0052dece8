#include "devices/cuda/geometry.hpp"

#include <algorithm>

namespace ferry {
namespace {

/// The lead, as a percentage of the jobs that a rank has in flight. A shorter one makes workers wait for
/// rows, and a longer one pushes the rows out of L2 before they are read.
constexpr int32_t kFanOutLead = 40;
constexpr int32_t kFanInLead = 15;

/// What a warp takes at once, when it has no buffer to fill.
constexpr int64_t kBatchBytes = 16 << 10;

bool suits_engine(const DispatchCall& call, int index) {
  const Field& field = call.fields[index];
  if (field.bytes == 0 || (index == 1 && call.scale_map.layout != ScaleLayout::kRow)) return false;
  int64_t bits = reinterpret_cast<std::intptr_t>(field.output) | field.bytes;
  if (!call.quantizer.active()) bits |= reinterpret_cast<std::intptr_t>(field.input) | field.input_stride;
  return bits % 16 == 0;
}

}  // namespace

FanOutGeometry fan_out_geometry(const DispatchCall& call, const Resources& resources) {
  FanOutGeometry geometry;
  int64_t record_bytes = 0;
  for (int i = 0; i < kFields && resources.bulk_copy; ++i) {
    const Field& field = call.fields[i];
    if (!suits_engine(call, i)) continue;
    geometry.bulk_bytes[i] = field.bytes;
    record_bytes = field.offset + field.bytes;
  }
  if (record_bytes > 0) {
    // A whole number of rows or equal pieces a warp, on as many warps as then fit.
    const int64_t share = resources.shared_bytes / (kMoverWarps - 1);
    const int64_t pieces = ceil_div(record_bytes, share + share / 4);
    geometry.piece_bytes = static_cast<int32_t>(round_up(ceil_div(record_bytes, pieces), kLineBytes));
    const int32_t buffer_bytes = geometry.piece_bytes + kBarrierBytes;
    geometry.pace.batch = std::clamp(static_cast<int32_t>(share / buffer_bytes), 1, 32);
    geometry.warps = std::min(kMoverWarps, resources.shared_bytes / (geometry.pace.batch * buffer_bytes));
  } else {
    geometry.pace.batch = static_cast<int32_t>(std::clamp<int64_t>(kBatchBytes / call.record_bytes, 1, 32));
  }
  geometry.pace.crews = resources.sms;
  geometry.pace.part_bytes = 2 * Quantizer::kUnit;
  geometry.pace.lead = resources.sms * geometry.warps * geometry.pace.batch * kFanOutLead / 100;
  return geometry;
}

FanInGeometry fan_in_geometry(const CombineCall& call, const Resources& resources) {
  FanInGeometry geometry;
  // A direct combine copies no whole rows through the buffer, and runs faster with the space left to L1.
  if (call.direct_offset != Placement::kStaged || geometry.shared_bytes() > resources.shared_bytes) {
    geometry.stages = FanInGeometry::kFewStages;
  }
  const int64_t ring_bytes = geometry.buffer_bytes();
  geometry.pace.batch = static_cast<int32_t>(std::clamp<int64_t>(ring_bytes / call.row_bytes, 1, 32));
  geometry.pace.lead = std::max(1, resources.sms * kMoverWarps * geometry.pace.batch * kFanInLead / 100);
  geometry.pace.crews = resources.sms;
  geometry.pace.part_bytes = FanInGeometry::kPieceBytes;
  return geometry;
}

}  // namespace ferry
