#include "exchange/sizing.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace ferry {
namespace {

void require_fit(const Ring& ring, const char* name, int64_t row_bytes) {
  if (ring.places >= Ring::kLeastPlaces) return;
  const int64_t needed =
      WindowLayout::window_bytes_with(2 * (ring.offset + Ring::kLeastPlaces * ring.place_bytes));
  reject(name, " has rows of ", row_bytes, " bytes, and the window cannot hold two tokens of this call; ",
         "raise window_bytes to ", needed, ", or max_tokens");
}

}  // namespace

void check_pointer(const char* name, const void* pointer, int64_t elements, int64_t alignment) {
  if (elements == 0) return;
  if (pointer == nullptr) reject(name, " is null; pass memory for its ", elements, " elements");
  if (reinterpret_cast<std::uintptr_t>(pointer) % alignment != 0) {
    reject(name, " is at ", pointer, "; align it to its element size, ", alignment);
  }
}

Field check_rows(const char* name, const Rows& rows) {
  const int64_t element = size_of(rows.type);
  if (rows.columns < 1 || rows.columns > kMaxRowBytes / element) {
    reject(name, " has ", rows.columns, " columns; use from 1 to ", kMaxRowBytes / element);
  }
  const int64_t bytes = rows.columns * element;
  const int64_t stride = rows.stride_bytes == Rows::kDense ? bytes : rows.stride_bytes;
  if (stride < 0 || stride % element != 0) {
    reject(name, " has a stride of ", stride, " bytes; use a multiple of ", element, " that is 0 or more");
  }
  check_pointer(name, rows.data, rows.count * rows.columns, element);
  return {static_cast<const std::byte*>(rows.data), stride, nullptr, bytes, 0};
}

Shape check_routing(const DispatchArgs& args, int ranks) {
  const Routing& routing = args.routing;
  const bool is_map = routing.kind == Routing::Kind::kMap;
  require_range("num_experts", routing.num_experts, 1, kMaxExperts);
  if (!is_map) require_range("topk", routing.topk, 1, kMaxTopk);
  require_range("align", args.align, 1, kMaxRows);
  if (args.layout == Layout::kRank && args.align != 1) {
    reject("align is ", args.align, ", but the rank layout has no padding; use 1, or the expert layout");
  }
  if (args.capacity) require_range("capacity", *args.capacity, 0, kMaxRows);
  const Shape shape = Shape::make(ranks, static_cast<int32_t>(routing.num_experts),
                                  static_cast<int32_t>(routing.topk), is_map, args.layout);
  const int64_t id_bytes = routing.kind == Routing::Kind::kInt64 ? 8 : 4;
  check_pointer("routing", routing.data, args.x.count * shape.width, is_map ? 1 : id_bytes);
  return shape;
}

Ring dispatch_ring(const WindowLayout& layout, const Shape& shape, Field (&fields)[kFields]) {
  fields[1].offset = round_up(fields[0].bytes, 16);
  const int64_t offset = ListLayout::make(shape, layout.data_bytes).bytes;
  const Ring ring = Ring::make(layout, offset, shape.seats(), fields[1].offset + fields[1].bytes, 1);
  require_fit(ring, "x", fields[0].bytes + fields[1].bytes);
  return ring;
}

Ring combine_ring(const WindowLayout& layout, CombineCall& call) {
  const Shape& shape = call.route.shape;
  call.scalars_offset = round_up(call.row_bytes, 16);
  const int64_t record_bytes = call.scalars_offset + (call.has_scalars ? shape.columns_on(0) * 4 : 0);
  const Ring ring = Ring::make(layout, 0, shape.seats(), record_bytes, shape.seats());
  require_fit(ring, "y", call.row_bytes);
  return ring;
}

uint64_t signature_of(std::initializer_list<int64_t> values) {
  uint64_t hash = 0;
  for (const int64_t value : values) {
    hash = (hash ^ static_cast<uint64_t>(value)) * 0x9e3779b97f4a7c15U + 1;
    hash ^= hash >> 32;
  }
  return hash;
}

int64_t window_bytes_for(const Sizing& sizing) {
  require_range("ranks", sizing.ranks, 1, kMaxRanks);
  require_range("num_experts", sizing.num_experts, 1, kMaxExperts);
  require_range("hidden", sizing.hidden, 1, kMaxRowBytes / 4);
  require_range("topk", sizing.topk, 1, kMaxTopk);
  require_range("max_tokens", sizing.max_tokens, 1, kMaxTokens);
  const auto shape = [&](bool is_map) {
    return Shape::make(static_cast<int32_t>(sizing.ranks), static_cast<int32_t>(sizing.num_experts),
                       static_cast<int32_t>(sizing.topk), is_map, Layout::kExpert);
  };
  const Shape ids = shape(false);
  const Shape map = shape(true);
  const int64_t row = round_up(sizing.hidden * 2, kLineBytes);

  // Dispatch takes the batch in one lap, beside its lists.
  const int64_t rows = sizing.max_tokens * row;
  const int64_t dispatch = rows + ListLayout::make(ids, rows + rows / (ListLayout::kShare - 1)).bytes;
  // Combine does so for a small batch. For a large one it only needs to cover the rows in flight.
  constexpr int64_t kCombineBytes = 16 << 20;
  const int64_t combine = std::min(rows * ids.seats(), kCombineBytes);
  // The widest token: FP32, from every rank, with scalars.
  const int64_t widest = round_up(2 * row + int64_t{4} * std::max(map.columns_on(0), ids.width), kLineBytes);
  const int64_t least = 2 * std::max({ListLayout::block_bytes(map), ListLayout::block_bytes(ids),
                                      Ring::kLeastPlaces * widest * std::max(map.seats(), ids.seats())});
  return WindowLayout::window_bytes_with(std::max({dispatch, combine, least + kLineBytes}));
}

}  // namespace ferry
