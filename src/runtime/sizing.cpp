#include "runtime/sizing.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "net/network_region.hpp"

namespace ferry {
namespace {

void require_fit(const Ring& ring, const char* name, int64_t row_bytes, int32_t min_depth) {
  if (ring.depth >= min_depth) return;
  const int64_t needed = WindowLayout::window_bytes_with(2 * (ring.offset + min_depth * ring.slot_bytes));
  reject(name, " has rows of ", row_bytes, " bytes, and the window cannot hold ",
         min_depth == 2 ? "two" : concat(min_depth), " tokens of this call; ", "raise window_bytes to ",
         needed, ", or max_tokens");
}

int32_t min_depth(const Node& node) { return node.across() ? kRoundsHeld : Ring::kMinDepth; }

TaggedDispatch fit_tagged(const DispatchCall& call) {
  const Shape& shape = call.plan.route.shape;
  const int64_t row_at = round_up(shape.num_topk * int64_t{sizeof(Tagged)}, 64);
  const int64_t scales_at = row_at + TaggedPiece::bytes_for(call.fields[0].bytes);
  const int64_t token_bytes = round_up(scales_at + call.fields[1].bytes / 4 * int64_t{sizeof(Tagged)}, 64);
  const int64_t tokens_at =
      round_up(int64_t{shape.ranks} * call.summary.units() * int64_t{sizeof(Tagged)}, kLineBytes);
  const int64_t fit = (kTaggedBytes - tokens_at) / shape.ranks / token_bytes;
  // A batch of no tokens always fits.
  if (fit < 1) return {.tokens = 0};
  int64_t tokens = std::min<int64_t>(fit, kMaxTaggedTokens);
  if (call.quantizer.active()) tokens = std::min(tokens, TaggedDispatch::kQuantizedBytes / call.record_bytes);
  if (!call.aligned || call.quantizer.four_bits()) tokens = 0;
  const auto narrow = [](int64_t bytes) { return static_cast<int32_t>(bytes); };
  return {narrow(tokens),      narrow(tokens_at), narrow(fit * token_bytes),
          narrow(token_bytes), narrow(row_at),    narrow(scales_at)};
}

/// It has no pieces if the row is empty or very long, or has more scales than a piece can take along.
RowPieces cut_into_pieces(const DispatchCall& call) {
  constexpr int64_t kLongest = 1 << 16;
  if (call.fields[0].bytes == 0 || call.fields[0].bytes > kLongest) return {};
  const Quantizer& quantizer = call.quantizer;
  const int64_t count = ceil_div<int64_t>(call.fields[0].bytes, TaggedPiece::kRowBytes);
  // The warp that quantises a piece has just that piece's scales.
  const int64_t words = quantizer.active()
                            ? Quantizer::kUnit / quantizer.block() * quantizer.scale_bytes() / 4
                            : ceil_div(call.fields[1].bytes / 4, count);
  if (words > 32) return {};
  return {
      static_cast<int32_t>(count), static_cast<int32_t>(words),
      std::min(RowPieces::kMaxChunk, RowPieces::kMaxChunkWords / std::max(1, static_cast<int32_t>(words)))};
}

/// It depends only on what the ranks agree on. A sum of tagged partials has at most one operand for each
/// lane, with both biases.
TaggedCombine fit_tagged(const CombineCall& call) {
  const int64_t partial_bytes = TaggedPiece::bytes_for(call.row_bytes);
  const int64_t token_bytes = partial_bytes * call.ring.num_peers;
  if (call.quantized || call.row_bytes % 16 != 0 || call.route.shape.num_topk + 2 > 32 ||
      token_bytes > kTaggedBytes) {
    return {};
  }
  return {
      std::min({static_cast<int32_t>(kTaggedBytes / token_bytes), call.low_latency_tokens, kMaxTaggedTokens}),
      static_cast<int32_t>(partial_bytes), static_cast<int32_t>(token_bytes)};
}

/// The shape as the largest node has it.
Shape widest(const Node& node, Shape shape) {
  if (node.across()) shape.node_ranks = node.net.max_node_ranks;
  return shape;
}

int64_t list_message_bytes(const Shape& shape, int32_t tiles) {
  const int32_t tokens = tiles * kTileTokens;
  return ListMessage{shape.node_ranks * (shape.experts_per_rank + 1), tokens}.bytes(int64_t{tokens} *
                                                                                    shape.num_topk);
}

int64_t row_message_bytes(int64_t record_bytes, int64_t records_per_token = 1) {
  return std::max(StagingLayout::kMinRows, records_per_token) * round_up(record_bytes, kLineBytes) +
         4 * kLineBytes;
}

void require_message(const Node& node, int64_t bytes, const std::string& what) {
  if (bytes <= node.net.chunk_bytes) return;
  reject(what, ", too many for messages of ", node.net.chunk_bytes,
         " bytes between nodes; raise message_bytes to ", bytes, ", or size the exchange for this shape");
}

ListLayout fit_lists(const Node& node, const Shape& shape) {
  const Shape wide = widest(node, shape);
  if (!node.across()) return ListLayout::make(wide, node.layout.data_bytes);
  const int64_t fixed = list_message_bytes(wide, 0);
  const int64_t per_tile = list_message_bytes(wide, 1) - fixed;
  require_message(node, fixed + per_tile,
                  concat("the routing has ", shape.num_topk, " columns and ", shape.experts, " experts"));
  return ListLayout::make(wide, node.layout.data_bytes,
                          std::min(ListLayout::kMaxTiles, (node.net.chunk_bytes - fixed) / per_tile));
}

RowMessage fit_message(const Node& node, const char* name, int64_t row_bytes, int64_t record_bytes,
                       int32_t records_per_token = 1) {
  if (!node.across()) return {};
  require_message(node, row_message_bytes(record_bytes, records_per_token),
                  concat(name, " has rows of ", row_bytes, " bytes"));
  RowMessage message = RowMessage::make(node.net.chunk_bytes, record_bytes);
  message.chunks.tokens /= records_per_token;
  return message;
}

/// The most partials that one rank has for one token, unless the token names an expert twice.
int32_t partials_per_token(const Shape& shape, bool rows_apart) {
  return rows_apart && shape.by_expert ? std::min(shape.num_topk, shape.experts_per_rank) : 1;
}

constexpr int64_t kMaxHeadBytes = RowMessage::head_bytes(Chunks::kMaxChunkTokens);

/// Returns the most tokens of a low-latency combine, as far as the network limits them.
int32_t fit_packets(const Network& net, CombineCall& call) {
  const Shape& shape = call.route.shape;
  const int64_t record = call.message.record_bytes;
  const int64_t indices = std::min<int64_t>(Chunks::kMaxChunkTokens, net.layout.message_bytes / 4);
  const int64_t entries = (net.layout.message_bytes - kMaxHeadBytes) /
                          (record * partials_per_token(shape, rows_travel_apart(call.summation)));
  const int64_t length = std::min(kOutboxes * indices, net.partials_bytes / (record * shape.num_topk));
  call.packets.entries = static_cast<int32_t>(std::clamp<int64_t>(entries, 1, indices));
  if (entries > 0) call.packets.chunked_tokens = static_cast<int32_t>(length / net.max_node_ranks);
  return std::max(call.packets.chunked_tokens, static_cast<int32_t>(indices / net.max_node_ranks));
}

/// Of a row in a 2-byte type, in a ring or a packet.
int64_t record_bytes_of(const Sizing& sizing) { return round_up(sizing.hidden * 2, kLineBytes); }

/// The shape as the largest possible node has it.
Shape shape_of(const Sizing& sizing, bool is_map) {
  require_range("ranks", sizing.ranks, 1, kMaxRanks);
  require_range("num_experts", sizing.num_experts, 1, kMaxExperts);
  require_range("hidden", sizing.hidden, 1, kMaxRowBytes / 4);
  require_range("topk", sizing.topk, 1, kMaxTopk);
  require_range("max_tokens", sizing.max_tokens, 1, kMaxTokens);
  Shape shape = Shape::make(static_cast<int32_t>(sizing.ranks), static_cast<int32_t>(sizing.num_experts),
                            static_cast<int32_t>(sizing.topk), is_map, Layout::kExpert);
  shape.node_ranks = std::min(shape.ranks, kMaxNodeRanks);
  return shape;
}

}  // namespace

void check_pointer(const char* name, const void* pointer, int64_t elements, int64_t alignment) {
  if (elements == 0) return;
  if (pointer == nullptr) reject(name, " is null; pass memory for its ", elements, " elements");
  if (reinterpret_cast<std::uintptr_t>(pointer) % alignment != 0) {
    reject(name, " is at ", pointer, "; align it to its element size, ", alignment);
  }
}

void check_apart(const void* out, int64_t out_bytes, const char* name, const void* other, int64_t bytes) {
  const int64_t ahead = reinterpret_cast<std::intptr_t>(out) - reinterpret_cast<std::intptr_t>(other);
  if (other != nullptr && bytes > 0 && out_bytes > 0 && ahead < bytes && -ahead < out_bytes) {
    reject("out overlaps ", name, ", which the call still needs while it writes; pass other memory");
  }
}

void check_apart(const void* out, int64_t out_bytes, const char* name, const Rows& rows) {
  const int64_t row_bytes = rows.columns * size_of(rows.type);
  const int64_t bytes =
      (rows.count - 1) * (rows.stride_bytes == Rows::kDense ? row_bytes : rows.stride_bytes) + row_bytes;
  if (rows.count > 0) check_apart(out, out_bytes, name, rows.data, bytes);
}

bool all_aligned(int64_t unit, std::initializer_list<const void*> pointers,
                 std::initializer_list<int64_t> sizes) {
  int64_t bits = 0;
  for (const void* pointer : pointers) bits |= reinterpret_cast<std::intptr_t>(pointer);
  for (const int64_t size : sizes) bits |= size;
  return bits % unit == 0;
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

Shape check_shape(const Routing& routing, int ranks, Layout layout) {
  const bool is_map = routing.kind == Routing::Kind::kMap;
  require_range("num_experts", routing.num_experts, 1, kMaxExperts);
  if (!is_map) require_range("topk", routing.topk, 1, kMaxTopk);
  return Shape::make(ranks, static_cast<int32_t>(routing.num_experts), static_cast<int32_t>(routing.topk),
                     is_map, layout);
}

Shape check_routing(const DispatchArgs& args, const Node& node) {
  const Routing& routing = args.routing;
  Shape shape = check_shape(routing, node.group_ranks, args.layout);
  require_range("align", args.align, 1, kMaxRows);
  if (args.layout == Layout::kRank && args.align != 1) {
    reject("align is ", args.align, ", but the rank layout has no padding; use 1, or the expert layout");
  }
  if (args.layout == Layout::kMasked && !args.capacity) {
    reject("capacity is not set, but the masked layout needs it; pass the rows for each expert");
  }
  shape.node_ranks = node.ranks;
  if (args.capacity) {
    require_range("capacity", *args.capacity, 0,
                  kMaxRows / (args.layout == Layout::kMasked ? shape.experts_per_rank : 1));
  }
  const int64_t id_bytes = routing.kind == Routing::Kind::kInt64 ? 8 : 4;
  check_pointer("routing", routing.data, args.x.count * shape.num_topk, shape.is_map ? 1 : id_bytes);
  return shape;
}

void fit_dispatch(const Node& node, DispatchCall& call) {
  const Shape& shape = call.plan.route.shape;
  Field(&fields)[kFields] = call.fields;
  fields[1].offset = round_up(fields[0].bytes, 16);
  call.record_bytes = round_up(fields[1].offset + fields[1].bytes, 16);
  call.plan.lists = fit_lists(node, shape);
  // Across nodes the ring has no flags, and so the same depth on every node.
  call.ring = Ring::make(node.layout, call.plan.lists.bytes, node.across() ? 0 : shape.num_peers(),
                         call.record_bytes, 1);
  require_fit(call.ring, "x", fields[0].bytes + fields[1].bytes, min_depth(node));
  call.message = fit_message(node, "x", fields[0].bytes + fields[1].bytes, call.record_bytes);
  call.packet_tokens = max_packet_tokens(shape, node.sized_tokens);
  if (node.push) call.packet_pitch = node.layout.data_bytes / node.ranks / kLineBytes * kLineBytes;
  call.aligned =
      all_aligned(16, {fields[0].input}, {fields[0].input_stride, fields[0].bytes, call.quantizer.columns}) &&
      all_aligned(4, {fields[1].input}, {fields[1].input_stride, fields[1].bytes});
  call.summary = Summary::make(shape, call.packet_tokens);
  if (node.across()) return;
  call.tagged = fit_tagged(call);
  call.pieces = cut_into_pieces(call);
  call.buffer =
      node.push ? SendBuffer::for_pushes(call.ring.depth / node.ranks) : SendBuffer::make(node, call.ring);
}

bool makes_packet(const Node& node, const DispatchCall& call) {
  const int32_t tokens = call.plan.route.tokens;
  // The receivers count their rows in 32 bits.
  if (tokens > call.packet_tokens || call.plan.align > kMaxLowLatencyAlign) return false;
  const int64_t bytes =
      Packet(call.plan.route.shape, call.summary, tokens, node.across()).record_at(tokens, call.record_bytes);
  return bytes <= (node.push ? call.packet_pitch : node.layout.data_bytes) &&
         (!node.across() || bytes <= node.net.layout.message_bytes);
}

void fit_combine(const Node& node, bool rank_partials, bool split, CombineCall& call) {
  const Shape& shape = call.route.shape;
  const int64_t scalar_bytes = call.scalars.present ? shape.max_columns() * 4 : 0;
  const int64_t sum_bytes = round_up(call.sum_bytes(), 16);
  const auto ring = [&](int32_t num_peers) {
    return Ring::make(node.layout, 0, num_peers, sum_bytes + scalar_bytes, num_peers);
  };
  const int32_t max_peers = relays_forward(call.summation) ? shape.num_topk : widest(node, shape).num_peers();
  call.ring = ring(relays_forward(call.summation) ? shape.num_topk : shape.num_peers());
  if (relays_forward(call.summation) && node.across()) {
    require_fit(call.ring, "y", call.row_bytes, kChunksHeld);
    call.message =
        fit_message(node, "y", call.row_bytes, sum_bytes + int64_t{sizeof(ColumnSet)}, shape.num_topk);
    call.message.chunks.tokens = std::min(call.message.chunks.tokens, call.ring.depth / kChunksHeld);
  } else {
    require_fit(ring(max_peers), "y", call.row_bytes, min_depth(node));
    call.message = fit_message(node, "y", call.row_bytes, sum_bytes + max_peers * scalar_bytes);
  }

  // The send buffer has only one record for each task.
  const bool too_many = rows_travel_apart(call.summation) && node.layout.send_buffer_bytes > 0;
  if ((node.push && !node.across()) || too_many) {
    call.buffer = SendBuffer::for_pushes(call.ring.depth);
  } else {
    call.buffer = SendBuffer::make(node, call.ring);
  }
  if (call.scalars.present || (node.across() && call.summation == Summation::kByColumn)) return;
  call.low_latency_tokens =
      std::min(ring(max_peers).depth, std::max(kMaxLowLatencyTokens, node.sized_tokens));
  if (!node.across()) {
    call.tagged = fit_tagged(call);
    return;
  }
  call.low_latency_tokens = std::min(call.low_latency_tokens, fit_packets(node.net, call));
  if (!rank_partials && !split) call.packets.own_tokens = PartialPackets::kWholeCallTokens;
}

bool stays_low_latency(const Node& node, bool rank_partials, const CombineCall& call, int64_t max_tokens) {
  if (max_tokens > call.low_latency_tokens) return false;
  if (!node.across()) return true;
  // Another rank may make a whole call, and a token may name one expert in all its columns.
  if (!rank_partials && max_tokens > PartialPackets::kWholeCallTokens) return false;
  const Shape& shape = call.route.shape;
  const auto length = static_cast<int32_t>(node.net.max_node_ranks * max_tokens);
  // A smaller batch has fewer messages, but each holds no more than `entries`, or than these do.
  const int32_t chunk = call.packets.chunks(static_cast<int32_t>(max_tokens), length).length(length, 0);
  const int32_t records = std::max(chunk, std::min(length, call.packets.entries)) *
                          (rows_travel_apart(call.summation) && shape.by_expert ? shape.num_topk : 1);
  return records < RowMessage::kNoRecord &&
         kMaxHeadBytes + records * call.message.record_bytes <= node.net.layout.message_bytes;
}

int32_t slice_tokens(const Node& node, const CombineCall& call) {
  if (!node.across()) return 0;
  const int64_t depth = std::min({node.net.staging_layout.data_bytes / call.ring.slot_bytes,
                                  StagingLayout::kFlags / call.ring.num_peers, int64_t{call.ring.depth}});
  const int32_t chunk = call.message.chunks.tokens;
  // The slices are of even size.
  return ceil_div(chunk, ceil_div(chunk, std::max(1, static_cast<int32_t>(depth / kRoundsHeld))));
}

int64_t window_bytes_for(const Sizing& sizing) {
  const Shape ids = shape_of(sizing, false);
  const Shape map = shape_of(sizing, true);
  const int64_t row = record_bytes_of(sizing);

  // A small batch has a record for each peer index of each token: its partials, or its packets if they are
  // pushed.
  constexpr int64_t kMaxLowLatencyBytes = 30'000'000;
  const auto tokens = static_cast<int32_t>(std::min<int64_t>(sizing.max_tokens, kMaxLowLatencyTokens));
  const int64_t low_latency =
      round_up(Packet(ids, {}, tokens, false).record_at(tokens, row), kLineBytes) * ids.num_peers();
  // A large one passes through the ring in two phases, beside its lists.
  const int64_t rows = ceil_div<int64_t>(sizing.max_tokens, 2) * row;
  const int64_t dispatch = rows + ListLayout::make(ids, rows + rows / (ListLayout::kShare - 1)).bytes;
  // The widest token: FP32, from every rank, with scalars.
  const int64_t widest =
      round_up(2 * row + int64_t{4} * std::max(map.max_columns(), ids.num_topk), kLineBytes);
  const int64_t min_bytes =
      2 * std::max({ListLayout::tile_bytes(map), ListLayout::tile_bytes(ids),
                    Ring::kMinDepth * widest * std::max(map.num_peers(), ids.num_peers())});
  // Across nodes, a combine that rounds once holds every row of a few tokens, which may be FP32.
  const int64_t rows_apart = kChunksHeld * 2 * row * ids.num_topk;
  return WindowLayout::window_bytes_with(
      std::max({dispatch, std::min(low_latency, kMaxLowLatencyBytes), min_bytes + kLineBytes, rows_apart}));
}

LowLatencySizes low_latency_sizes(const Config& config, const Nodes& nodes, bool push) {
  if (!config.low_latency) return {};
  const Sizing& sizing = *config.low_latency;
  Shape shape = shape_of(sizing, false);
  shape.node_ranks = nodes.largest();
  if (sizing.max_tokens > kMaxSizedTokens) return {};
  const int32_t packet_tokens = max_packet_tokens(shape, static_cast<int32_t>(sizing.max_tokens));
  const int32_t tokens = std::min(packet_tokens, static_cast<int32_t>(sizing.max_tokens));
  if (tokens < 0) return {};

  const bool across = nodes.count() > 1;
  const bool once = config.low_latency_round_once;
  const int64_t row = record_bytes_of(sizing);
  const int64_t packet = round_up(
      Packet(shape, Summary::make(shape, packet_tokens), tokens, across).record_at(tokens, row), kLineBytes);
  const int64_t peers = once ? shape.num_topk : shape.num_peers();
  const int64_t flags = tokens * (peers + 1) - WindowLayout::kMinFlags;
  const int64_t data_bytes = std::max({packet * (push ? shape.node_ranks : 1), tokens * peers * row,
                                       flags * WindowLayout::kDataBytesPerFlag});
  if (!across) return {tokens, data_bytes};

  // All tokens of a node may go to one rank, which then sends them back in all its outboxes.
  const int64_t length = std::min(shape.node_ranks * tokens, kOutboxes * Chunks::kMaxChunkTokens);
  const int64_t record = row + int64_t{sizeof(ColumnSet)};
  const int64_t partials = ceil_div<int64_t>(length, kOutboxes) * partials_per_token(shape, once) * record;
  const int64_t message_bytes = std::max(packet, round_up(kMaxHeadBytes + partials, kLineBytes));
  return {tokens, data_bytes, std::min(message_bytes, kMaxMessageBytes), length * shape.num_topk * record,
          packet};
}

WindowLayout layout_for(const Config& config, const LowLatencySizes& sizes, bool send_buffer) {
  const auto within = [&](int64_t bytes) {
    return WindowLayout::within(std::max(bytes, WindowLayout::window_bytes_with(sizes.data_bytes)),
                                config.direct_bytes);
  };
  const WindowLayout plain = within(config.window_bytes);
  if (!send_buffer) return plain;

  // Large batches then need no ring, so a large window of the default size gives the buffer up to half of its
  // slots. The largest usual combine takes two rounds, and its window stays within 256 MB.
  constexpr int64_t kLargeWindowBytes = 64'000'000;
  constexpr int64_t kMaxAddedBytes = 128'000'000;
  constexpr int64_t kMaxMovedBytes = 64'000'000;
  constexpr int64_t kDecodeTokens = 128;
  WindowLayout layout = plain;
  if (config.low_latency && !config.grow && config.window_bytes > kLargeWindowBytes &&
      config.window_bytes == window_bytes_for(*config.low_latency)) {
    Sizing decode = *config.low_latency;
    decode.max_tokens = std::min(decode.max_tokens, kDecodeTokens);
    const int64_t partials =
        decode.max_tokens * shape_of(decode, false).num_peers() * record_bytes_of(decode);
    const int64_t kept = std::max({window_bytes_for(decode), WindowLayout::window_bytes_with(partials),
                                   config.window_bytes - std::min(config.window_bytes / 2, kMaxMovedBytes)});
    layout = within(std::min(kept, config.window_bytes));
  }
  layout.send_buffer_bytes =
      std::min(kSlots * plain.data_bytes, kMaxAddedBytes) + kSlots * (plain.data_bytes - layout.data_bytes);
  return layout;
}

int64_t min_message_bytes(const Sizing& sizing) {
  int64_t min_bytes = row_message_bytes(sizing.hidden * 4 + 32, shape_of(sizing, false).num_topk);
  for (const bool is_map : {false, true}) {
    const Shape shape = shape_of(sizing, is_map);
    const int64_t widest =
        round_up(sizing.hidden * 4, 16) + int64_t{4} * shape.num_peers() * shape.max_columns();
    min_bytes = std::max({min_bytes, list_message_bytes(shape, 1), row_message_bytes(widest)});
  }
  return min_bytes;
}

int64_t message_bytes_for(const Sizing& sizing) {
  const int64_t min_bytes = min_message_bytes(sizing);
  return min_bytes <= kMinDefaultMessageBytes
             ? 0
             : std::clamp(min_bytes, kMaxDefaultMessageBytes, kMaxMessageBytes);
}

}  // namespace ferry
