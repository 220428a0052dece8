// The arguments of the kernels. The runtime fills one of these plain structs for each call, and the backend
// passes it by value. The types at the end describe single rows to a backend's `Scatter` and `Reducer`.
#pragma once

#include "common/formats.hpp"
#include "common/list_layout.hpp"
#include "common/node.hpp"
#include "common/packet.hpp"
#include "common/route_layout.hpp"
#include "common/send_buffer.hpp"

namespace ferry {

/// How the warps share out a call's tasks. It affects only the speed, and may differ between ranks.
struct Tuning {
  int32_t batch = 1;  ///< Tasks that a warp takes at once: at most one for each lane.
  int32_t lead = 1;   ///< Tokens by which a ring's producer runs ahead of its consumer. See also `Pacing`.
  int32_t num_blocks = 1;  ///< Of a high-throughput call. A low-latency call may have more.
  /// A low-latency call has fewer rows than warps, so it cuts them into parts of at least this size.
  int32_t part_bytes = 1 << 30;
  int32_t planner_shift = 4;  ///< One block in 2 to this power plans a low-latency dispatch.
  /// The most pieces of a token whose partials a warp of the fast path sums in one go.
  int32_t sum_pieces = 4;
};

/// The halves of a call that a step belongs to.
struct Halves {
  enum Half : uint8_t { kWhole, kSend, kReceive };

  Half half = kWhole;
  uint8_t epoch_index = 0;  ///< See `State::sent_epochs`.
  bool skips = false;       ///< See skipping.hpp.

  FERRY_SHARED bool sends() const { return half != kReceive; }
  FERRY_SHARED bool receives() const { return half != kSend; }
};

/// Which calls a kernel can run. See kernels/paths.hpp.
enum class Scope {
  kHighThroughput,  ///< Within one node, a usual call that is known to be high-throughput.
  kPlain,           ///< The same, for the plainest combine.
  kLowLatency,      ///< Any call within one node. On a GPU a `FastPath` may come first.
  kAcross,
  kBuffered,           ///< Like `kHighThroughput`, in rounds: with a local pass, or pushed.
  kQuantized,          ///< A quantised combine within one node, which no scope above has on a GPU.
  kQuantizedAcross,    ///< The same across nodes.
  kQuantizedPlain,     ///< Like `kPlain`, for a quantised combine of 16-bit rows.
  kQuantizedBuffered,  ///< The same in rounds.
};

FERRY_SHARED constexpr bool is_across(Scope scope) {
  return scope == Scope::kAcross || scope == Scope::kQuantizedAcross;
}
FERRY_SHARED constexpr bool is_plain_quantized(Scope scope) {
  return scope == Scope::kQuantizedPlain || scope == Scope::kQuantizedBuffered;
}
FERRY_SHARED constexpr bool is_quantized(Scope scope) {
  return scope == Scope::kQuantized || scope == Scope::kQuantizedAcross || is_plain_quantized(scope);
}

/// Which low-latency fast path a kernel has. A launch fetches only the first 32 KB of a kernel ahead of time,
/// and each jump beyond that costs 0.4 us. So each usual kind of call has a small kernel, which the host
/// picks.
struct FastPath {
  enum Bit : int32_t {
    kExists = 1,
    kTagged = 2,    ///< This rank has so few tokens that rows may travel as tagged data.
    kByExpert = 4,  ///< Of a dispatch, like the next.
    kQuantizes = 8,
    kRoundsOnce = 4,  ///< Of a combine, which has at most one of this and the next.
    kSumsRows = 8,    ///< A rank's rows for a token have weights, or may be several.
    kPushes = 16,     ///< Of a combine that is not tagged: no peer's rows are read in place.
  };

  static constexpr int32_t kAllBits = 31;

  int32_t bits = 0;

  FERRY_SHARED constexpr bool has(Bit bit) const { return (bits & bit) != 0; }
  constexpr bool is_of_dispatch() const { return has(kExists) && !has(kPushes); }
  constexpr bool is_of_combine() const {
    return has(kExists) && !(has(kRoundsOnce) && has(kSumsRows)) && !(has(kTagged) && has(kPushes));
  }
};

/// One of the equal parts of a row.
struct Part {
  /// Only a row that is shorter than this is cut into several parts.
  static constexpr int32_t kLongest = 1 << 20;

  struct Range {
    int32_t begin;
    int32_t end;
  };

  int32_t index = 0;
  int32_t count = 1;

  /// Parts start at multiples of `unit`, a power of two, so the last may be empty.
  FERRY_SHARED Range of(int32_t length, int32_t unit) const {
    if (count == 1 || length == 0) return {0, length};
    const int32_t share = (small_quotient(length - 1, count) + unit) & -unit;
    return {min(index * share, length), min((index + 1) * share, length)};
  }
};

/// Ids are int64 if they are `wide`, else int32.
FERRY_SHARED int64_t read_id(const void* ids, bool wide, int64_t cell) {
  return wide ? static_cast<const int64_t*>(ids)[cell] : static_cast<const int32_t*>(ids)[cell];
}

FERRY_SHARED void store_id(void* ids, bool wide, int64_t cell, int32_t id) {
  if (wide) {
    static_cast<int64_t*>(ids)[cell] = id;
  } else {
    static_cast<int32_t*>(ids)[cell] = id;
  }
}

/// Counts where a routing's tokens go, without sending anything. An id that is out of range counts nowhere.
struct DispatchLayoutCall {
  Shape shape;
  int32_t tokens = 0;
  int32_t group_ranks = 1;  ///< Consecutive ranks that are also counted as one.
  const void* ids = nullptr;
  bool wide_ids = false;
  /// The top-k entries of each expert, then the tokens for each rank, then those for each group of ranks.
  int32_t* counts = nullptr;
  std::byte* map = nullptr;  ///< [token][rank]: 1 if it goes there, else 0.

  FERRY_SHARED int32_t length() const {
    return shape.experts + shape.ranks + ceil_div(shape.ranks, group_ranks);
  }
};

enum class PlanStep {
  kAll,
  kLists,         ///< Only the task lists, after `kAll` found too little room for them.
  kWeights,       ///< The route is complete, and only new weights travel.
  kWaitForPeers,  ///< No call: waits until the node is done with every call that this rank is done with.
};

/// What planning does about an expert id out of range, besides selecting nothing.
enum class BadIds : uint8_t {
  kReject,  ///< The host learns of it in time to raise an error before anything is sent.
  kReport,
  kKnown,  ///< The send half has reported it.
};

struct PlanCall {
  PlanStep step = PlanStep::kAll;
  Halves halves;
  bool opens = false;  ///< Whether this step is the first to send the peers anything of the call.
  int32_t sms = 0;     ///< Asked for by the caller, or 0.
  RouteView route;
  ListLayout lists;
  uint64_t signature = 0;
  const float* global_scale = nullptr;      ///< Or `DispatchArgs::checksum`. The ranks compare its bits.
  const uint8_t* expected_ranks = nullptr;  ///< See `DispatchArgs`.

  const void* routing = nullptr;
  bool wide_ids = false;  ///< int64, in `routing` and `out_ids`.
  bool weighted = false;
  const float* weights = nullptr;
  int64_t align = 1;
  int64_t capacity = -1;
  uint32_t serial = 0;
  BadIds bad_ids = BadIds::kReport;

  int64_t room = 0;  ///< The rows that the route, `out_ids` and `out_weights` can hold.
  int32_t* out_counts = nullptr;
  int32_t* out_overflow = nullptr;
  void* out_ids = nullptr;
  float* out_weights = nullptr;
  /// See `Dispatched::Sources`. Null unless they are asked for.
  struct Sources {
    int32_t* counts = nullptr;
    int32_t* ranges = nullptr;
    int32_t* tokens = nullptr;
    int32_t* columns = nullptr;
  } sources;
  /// See `DispatchArgs::Dropped`.
  struct Dropped {
    uint8_t* table = nullptr;
    int32_t tokens = 0;
  } dropped;

  FERRY_SHARED bool repeats() const { return step == PlanStep::kWeights; }
  FERRY_SHARED int32_t id_bytes() const { return wide_ids ? 8 : 4; }
  FERRY_SHARED int64_t id_in(const void* ids, int64_t cell) const { return read_id(ids, wide_ids, cell); }
  /// The id in a cell of the routing, unchecked. For a map it is the column's own index, or -1.
  FERRY_SHARED int64_t id_at(int32_t cell) const {
    if (!route.shape.is_map) return id_in(routing, cell);
    return static_cast<const uint8_t*>(routing)[cell] != 0 ? cell % route.shape.num_topk : -1;
  }
  FERRY_SHARED void write_source(Target target, int32_t token) const {
    if (sources.tokens != nullptr) sources.tokens[target.row] = token;
    if (sources.columns != nullptr) sources.columns[target.row] = target.column;
  }
  /// `source` is a rank of the group, and `rank` is this one.
  FERRY_SHARED void mark_dropped(int32_t rank, int32_t source, int32_t token, int32_t local_expert) const {
    const int32_t experts = route.shape.experts_on(rank);
    if (token >= dropped.tokens || local_expert >= experts) return;
    dropped.table[(int64_t{source} * dropped.tokens + token) * experts + local_expert] = 1;
  }
  FERRY_SHARED void write_id(int64_t cell, int32_t expert) const {
    store_id(out_ids, wide_ids, cell, expert);
    route.ids[cell] = static_cast<int16_t>(expert);
  }
  /// Calls `visit(memory, bytes)` for these cells of the output's ids, and of the route's copy of them.
  template <class Visit>
  FERRY_SHARED void for_both_ids(int64_t first, int64_t cells, Visit visit) const {
    for (int i = 0; i < 2; ++i) {
      const int64_t bytes = i == 0 ? id_bytes() : 2;
      visit(static_cast<std::byte*>(i == 0 ? out_ids : route.ids) + first * bytes, cells * bytes);
    }
  }
};

/// Gives a dispatch that reuses a route the ids of the first.
struct CopyIdsCall {
  const int16_t* ids = nullptr;
  int64_t cells = 0;
  void* out_ids = nullptr;
  bool wide_ids = false;

  FERRY_SHARED void copy(int64_t cell) const { store_id(out_ids, wide_ids, cell, ids[cell]); }
};

/// One of the matrices that a dispatch moves.
struct Field {
  const std::byte* input = nullptr;
  int64_t input_stride = 0;
  std::byte* output = nullptr;
  int64_t bytes = 0;   ///< Per row, once quantised; 0 if the call has no such field.
  int64_t offset = 0;  ///< In a record.

  /// Where to read the field: in `record`, or if that is null, in the input row of `token`.
  FERRY_SHARED const std::byte* source(const std::byte* record, int32_t token) const {
    return record != nullptr ? record + offset : input + token * input_stride;
  }
};
inline constexpr int kFields = 2;

/// Where a scatter writes a row: to a record, or to a row of the output.
struct Destination {
  std::byte* data = nullptr;  ///< Null for nowhere.
  std::byte* scales = nullptr;
  int64_t word_stride = 4;  ///< See `ScaleMap`.
};

/// How a fast path cuts a token: see low_latency/fast/chunks.hpp.
struct RowPieces {
  /// What a warp has in flight at once.
  static constexpr int32_t kMaxChunk = 14;
  static constexpr int32_t kMaxChunkWords = 64;

  int32_t count = 0;
  int32_t words = 0;  ///< Of scales, that go with each piece.
  int32_t max_chunk = 0;
};

struct DispatchCall {
  /// A low-latency call that falls back to high-throughput mode runs this plan in its own kernel.
  PlanCall plan;
  Ring ring;
  bool has_packet = false;  ///< Whether this rank's batch makes a packet.
  bool zero_unused = false;
  /// Whether rows are whole units of 16 bytes and of 16 channels, and scales whole units of 4 bytes.
  bool aligned = false;
  int32_t packet_tokens = -1;  ///< See `max_packet_tokens`.
  int64_t packet_pitch = 0;    ///< Between the sources' packets in a slot, if they are pushed; else 0.
  Summary summary;
  TaggedDispatch tagged;
  RowPieces pieces;
  int64_t rows = 0;
  int64_t* wait_ns = nullptr;
  int64_t record_bytes = 0;  ///< In a packet.
  Field fields[kFields];
  Quantizer quantizer;
  ScaleMap scale_map;
  RowMessage message;  ///< Across nodes.
  SendBuffer buffer;

  /// Whether the step runs the low-latency code, if only to tell the peers that this rank falls back.
  FERRY_SHARED bool low_latency() const { return has_packet || !plan.halves.receives(); }
  FERRY_SHARED bool pushes() const { return packet_pitch != 0; }
  /// Across nodes, a batch that goes round the ring needs chunks so small that the ring holds several.
  FERRY_SHARED RowMessage message_for(int32_t max_tokens) const {
    if (max_tokens <= ring.depth) return message;
    return {{min(message.chunks.tokens, ring.depth / kRoundsHeld)}, message.record_bytes};
  }
  FERRY_SHARED bool planned() const { return !plan.repeats() || plan.weighted; }
  FERRY_SHARED Destination destination_at(std::byte* record) const {
    return {record, record + fields[1].offset};
  }
  FERRY_SHARED Destination destination_for(int32_t row) const {
    return {fields[0].output + row * fields[0].bytes, fields[1].output + scale_map.offset_of(row),
            scale_map.word_stride};
  }
};

struct CombineCall {
  /// Signals from the experts, so that the call can start on the rows that are finished. See
  /// `CombineArgs::Ready`.
  struct Ready {
    const int32_t* signals = nullptr;  ///< Null if all rows are finished when the call starts.
    int32_t value = 0;
    int32_t rows = kMaxRows;  ///< The rows that one signal stands for.
    int32_t per_expert = 1;
  };
  /// Where the send half saves the rows that the receive half would read. See `CombineArgs::Copy`.
  struct Copy {
    std::byte* rows = nullptr;
    bool always = false;
  };
  /// The weights that the token's rank applies, when every row travels alone.
  struct TokenWeights {
    /// As a weight, this leaves the row out of the sum. No arithmetic gives this NaN.
    static constexpr uint32_t kLeftOut = 0xff800001;

    const float* values = nullptr;  ///< Shaped like the dispatch's routing. Null if all are 1.
    // The send half fills `values` from these, if the caller's ids may differ from the dispatch's.
    const void* given_ids = nullptr;
    bool wide_ids = false;
    int32_t given_columns = 0;
    const float* given_values = nullptr;
  };
  /// Rows that each token's sum starts with.
  struct Biases {
    int32_t count = 0;
    const std::byte* first = nullptr;
    const std::byte* second = nullptr;
  };
  /// Values that travel back beside the rows. See `CombineArgs::Scalars`.
  struct Scalars {
    bool present = false;
    bool summed = false;
    const float* in = nullptr;
    float* out = nullptr;
  };

  Halves halves;
  RouteView route;
  uint64_t signature = 0;
  int32_t sms = 0;  ///< Asked for by the caller, or 0.
  /// The call is low-latency if no rank has more tokens than this, which is equal on all ranks. -1 for never.
  int32_t low_latency_tokens = -1;

  Type type = Type::kBFloat16;
  Summation summation = Summation::kByRank;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  const std::byte* input = nullptr;
  int64_t input_stride = 0;
  int64_t direct_offset = RowOffsets::kNotDirect;  ///< Of `input` in the window, if peers read it in place.
  const float* weights = nullptr;                  ///< One for each row of `input`.
  std::byte* output = nullptr;
  bool aligned = false;    ///< Whether the rows of all the matrices are whole units of 16 bytes.
  bool narrow = false;     ///< Whether no sum has more than 32 operands.
  bool quantized = false;  ///< Whether sums travel as a `QuantizedRecord`. See `Sum`.

  Ring ring;
  TaggedCombine tagged;
  RowMessage message;        ///< Across nodes. A record there has the scalars of every peer index.
  int32_t slice_tokens = 0;  ///< Across nodes: the tokens of one round.
  PartialPackets packets;    ///< Across nodes.

  // Options that most calls leave off.
  Ready ready;
  Copy copy;
  TokenWeights token_weights;
  Biases biases;
  Scalars scalars;
  int64_t* wait_ns = nullptr;
  SendBuffer buffer;
  int32_t terms = 0;  ///< See `CombineArgs::terms`. An operand's group is then the index of its term.

  FERRY_SHARED int32_t rows_per_token() const { return max(terms, 1); }
  FERRY_SHARED int64_t output_bytes() const { return int64_t{route.tokens} * rows_per_token() * row_bytes; }
  FERRY_SHARED std::byte* output_row(int32_t token, int32_t term) const {
    return output + (int64_t{token} * rows_per_token() + term) * row_bytes;
  }
  /// Whether a group of a token's operands goes into its output row `term`.
  FERRY_SHARED bool is_in_term(int32_t group, int32_t term) const { return terms == 0 || group == term; }
  FERRY_SHARED QuantizedRecord quantized_record() const {
    return {type, static_cast<int32_t>(row_bytes) >> (type == Type::kFloat32 ? 2 : 1)};
  }
  /// What a record holds of a sum.
  FERRY_SHARED int64_t sum_bytes() const { return quantized ? quantized_record().bytes() : row_bytes; }
  /// Where a record that is not quantised goes on after its row, with the scalars or a `ColumnSet`.
  FERRY_SHARED int64_t tail_offset() const { return (row_bytes + 15) & -16; }
  /// See `CallHeader::kUnusual`.
  FERRY_SHARED bool weights_are_unusual() const {
    return weights != nullptr && direct_offset != RowOffsets::kNotDirect && !route.shape.by_expert;
  }
  /// Whether `DirectRows` can describe the rows, unless some were dropped.
  FERRY_SHARED bool has_direct_rows() const {
    return direct_offset != RowOffsets::kNotDirect && weights == nullptr &&
           token_weights.given_ids == nullptr && input_stride <= DirectRows::kMaxStride &&
           route.shape.ranks * route.shape.bins_per_rank() <= DirectRows::kMaxBins;
  }
  /// As far as this rank's host can tell.
  bool may_be_low_latency() const { return route.tokens <= min(low_latency_tokens, packets.own_tokens); }
};

/// Whether each row travels as a partial of its own, whose peer index is its last column.
FERRY_SHARED constexpr bool rows_travel_apart(Summation summation) { return summation == Summation::kOnce; }
/// Whether relays forward their node's partials, because the sum has no level for nodes.
FERRY_SHARED constexpr bool relays_forward(Summation summation) { return summation >= Summation::kOnce; }

/// One row for a `Scatter` to copy.
struct RowCopy {
  bool active = false;
  Task task{};                        ///< Its output rows.
  const std::byte* record = nullptr;  ///< To read from; null for this rank's input row `task.token`.
  std::byte* record_out = nullptr;    ///< A record to write as well, or null.

  FERRY_SHARED const std::byte* source(const Field& field) const { return field.source(record, task.token); }
};

/// One row for a `Reducer` to sum. The operands of a group are adjacent. Each group is summed by itself, and
/// rounded to the row type before it is added to the total.
struct Operand {
  const std::byte* row = nullptr;  ///< Null for no operand.
  float weight = 1;
  int32_t group = 0;     ///< Not negative.
  bool in_ring = false;  ///< The row is a ring's record, which nobody reads again.
  bool remote = false;   ///< The row is in a peer's window.
  /// The row is a partial or a node's sum that has travelled, and is not tagged. In a quantised call it is a
  /// `QuantizedRecord`, whose scales take the place of the weight.
  bool is_record = false;
};

/// One row of one of several partials that are summed together. Those of a partial are in adjacent lanes.
struct PartialOperand {
  const std::byte* row = nullptr;  ///< Null for none.
  float weight = 1;
  bool last = false;  ///< Whether it is the last row of its partial.
  std::byte* output = nullptr;
};

/// The parts of a sum start at multiples of this many bytes.
inline constexpr int32_t kSumUnit = 1024;

/// The kind of a sum.
///
/// In a quantised call, the output of the first two kinds is a `QuantizedRecord`. A group that stands for
/// such a record is quantised in the same way before it joins the total. So a token's result does not depend
/// on which of its sums have travelled.
enum class Sum {
  /// One rank's share of a token's sum, which has one group. It is read again soon, and only as an operand,
  /// so the sign of its zeros and the payload of its NaNs do not matter.
  kPartial,
  kNode,         ///< A relay's sum of its node's partials.
  kFinal,        ///< Each record is a group of its own, and every other group stands for one.
  kFinalByNode,  ///< Each group is the partials of a node, and stands for the sum of a relay.
};

/// Whether a `Reducer` has the code for quantised calls. As a constant, it keeps that out of other kernels.
enum class Quantizes { kNever, kIfAsked, kAlways };

template <class Reducer>
FERRY_SHARED bool quantizes(const CombineCall& call) {
  return Reducer::kQuantizes == Quantizes::kIfAsked ? call.quantized
                                                    : Reducer::kQuantizes == Quantizes::kAlways;
}

/// `call.sum_bytes()`, for a kernel that may have no code for quantised calls.
template <class Reducer>
FERRY_SHARED int64_t sum_bytes(const CombineCall& call) {
  return quantizes<Reducer>(call) ? call.sum_bytes() : call.row_bytes;
}

}  // namespace ferry
