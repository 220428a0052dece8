// What the host hands to a device: plain values, passed to kernels as they are.
#pragma once

#include "common/formats.hpp"
#include "common/packet.hpp"
#include "common/route_layout.hpp"
#include "common/window_layout.hpp"

namespace ferry {

/// Host memory that the warps write. Each flag is stored after the fields below it.
struct Report {
  static constexpr int64_t kRejected = 0xffffffff;  ///< In place of the rows, for a bad id.
  static constexpr int64_t kFlagged = 0x80000000;   ///< Beside the rows: see `Signature::kFlag`.

  /// Of the last dispatch whose size is known. One word needs no fence across PCIe.
  uint64_t size;
  FERRY_SHARED static uint64_t size_word(uint32_t serial, int64_t rows) {
    return uint64_t{serial} << 32 | rows;
  }

  uint64_t bad_calls;  ///< Dispatches that met an expert id out of range.
  BadId bad_id;

  // Mistakes that fail no call. Each is one word, which the host clears when it raises the error.
  uint64_t overflow;  ///< A dispatch of this rank lost rows to its capacity.
  FERRY_SHARED static uint64_t overflow_word(int32_t capacity, int32_t dropped) {
    return static_cast<uint64_t>(capacity) << 32 | static_cast<uint32_t>(dropped);
  }
  uint64_t lost_rows;  ///< A combine followed such a dispatch, on one less than this rank.
  uint64_t unsent_id;  ///< A combine was given an id that its dispatch was not.
  FERRY_SHARED static uint64_t cell_word(int32_t token, int32_t column) {
    return static_cast<uint64_t>(token + 1) << 32 | static_cast<uint32_t>(column);
  }

  uint64_t error_word;  ///< Non-zero once a call has failed.
  uint64_t failed_epoch;
  bool suspects[kMaxRanks];

  /// The other way round: a failure that the host knows of, which ends any wait. See `raise_abort`.
  alignas(kLineBytes) uint64_t abort_word;
  /// The ticks for which the host's process has run, without those in which it was stopped. 0 if unknown.
  uint64_t running_ticks;
  /// About a millisecond, so that 32 bits count a wait.
  FERRY_SHARED static constexpr int64_t ticks_in(int64_t ns) { return ns >> 20; }
};

/// The ranks that map each other's windows, as one of them sees them.
struct Node {
  int32_t rank = 0;  ///< Within the node.
  int32_t ranks = 0;
  int32_t group_rank = 0;
  int32_t group_ranks = 0;
  int64_t timeout_ns = 0;
  /// How much longer a wait may last because the host's process is stopped, or has died under its kernel.
  int64_t longest_stop_ns = 0;
  /// Whether a call must outlast its readers, because a window dies with its owner.
  bool await_readers = false;
  /// Whether packets are written to their readers' slots, so that a slow link works during the send half.
  bool push = false;
  WindowLayout layout;
  Report* report = nullptr;
  int32_t* status = nullptr;  ///< See `Exchange::status`.
  bool* skipped = nullptr;    ///< See `Exchange::Impl::skip_silent_ranks`.
  Network net;
  std::byte* windows[kMaxNodeRanks] = {};  ///< That of an excluded rank must not be touched.

  FERRY_SHARED bool across() const { return ranks < group_ranks; }
};

/// How a device walks the tasks. It affects the speed alone, and may differ between ranks.
struct Tuning {
  int32_t batch = 1;       ///< Tasks that a warp takes at once: at most one a lane.
  int32_t lead = 1;        ///< Tokens by which a ring's producer runs ahead of its consumer.
  int32_t num_blocks = 1;  ///< Those that stream. A low-latency call may have more.
  /// A low-latency call has fewer rows than warps, so it cuts them into parts of at least this size.
  int32_t part_bytes = 1 << 30;
  int32_t planner_shift = 4;  ///< One block in 2 to this power makes a packet's lists.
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

/// Which steps a piece of code can run. A launch fetches only the first 32 KB of a kernel ahead of time, and
/// each jump beyond that costs 0.4 us. So a GPU has a kernel for each half of a low-latency call.
enum class Scope {
  kHighThroughput,  ///< A call within one node that is known to stream. On a GPU, only a common one.
  kPlain,           ///< The same, for the plainest combine on a GPU.
  kSend,            ///< Within one node, up to the offer.
  kReceive,         ///< Within one node, all after the offer.
  kNode,
  kAcross,
};

/// One of the equal parts of a row.
struct Part {
  /// Only a shorter row has several.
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

/// An id out of range counts nowhere.
struct DispatchLayoutCall {
  Shape shape;
  int32_t tokens = 0;
  int32_t group_ranks = 1;  ///< Consecutive ranks that are also counted as one.
  const void* ids = nullptr;
  bool wide_ids = false;
  int32_t* counts =
      nullptr;  ///< The top-k entries of each expert, then the tokens for each rank and each group.
  std::byte* map = nullptr;  ///< [token][rank]: 1 if it goes there, else 0.

  FERRY_SHARED int32_t length() const {
    return shape.experts + shape.ranks + ceil_div(shape.ranks, group_ranks);
  }
};

enum class PlanStep {
  kAll,
  kLists,         ///< After `kAll` found too little room for them.
  kWeights,       ///< The route is complete, and only new weights travel.
  kWaitForPeers,  ///< No call: waits until the node is done with every call that this rank is done with.
};

/// What planning does about an expert id out of range, besides selecting nothing.
enum class BadIds : uint8_t {
  kReject,  ///< The host hears of it in time to raise it before anything is sent.
  kReport,
  kKnown,  ///< The send half has reported it.
};

struct PlanCall {
  PlanStep step = PlanStep::kAll;
  Halves halves;
  bool opens = false;  ///< Whether the peers have heard nothing of the call yet.
  int32_t sms = 0;     ///< Asked for by the caller, or 0.
  RouteView route;
  ListLayout lists;
  uint64_t signature = 0;
  const float* global_scale = nullptr;      ///< The ranks must agree on its value too.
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

  FERRY_SHARED bool repeats() const { return step == PlanStep::kWeights; }
  FERRY_SHARED int32_t id_bytes() const { return wide_ids ? 8 : 4; }
  FERRY_SHARED int64_t id_in(const void* ids, int64_t cell) const { return read_id(ids, wide_ids, cell); }
  /// Of the routing, unchecked. A map's column holds its own index or -1.
  FERRY_SHARED int64_t id_at(int32_t cell) const {
    if (!route.shape.is_map) return id_in(routing, cell);
    return static_cast<const uint8_t*>(routing)[cell] != 0 ? cell % route.shape.num_topk : -1;
  }
  FERRY_SHARED void write_source(Target target, int32_t token) const {
    if (sources.tokens != nullptr) sources.tokens[target.row] = token;
    if (sources.columns != nullptr) sources.columns[target.row] = target.column;
  }
  FERRY_SHARED void write_id(int64_t cell, int32_t expert) const {
    if (wide_ids) {
      static_cast<int64_t*>(out_ids)[cell] = at_offset<int64_t>(route.ids, 0)[cell] = expert;
    } else {
      static_cast<int32_t*>(out_ids)[cell] = at_offset<int32_t>(route.ids, 0)[cell] = expert;
    }
  }
  /// Calls `visit` for the output's ids, and for the route's copy of them.
  template <class Visit>
  FERRY_SHARED void for_both_ids(Visit visit) const {
    for (int i = 0; i < 2; ++i) visit(i == 0 ? static_cast<std::byte*>(out_ids) : route.ids);
  }
};

/// One of the matrices that a dispatch moves.
struct Field {
  const std::byte* input = nullptr;
  int64_t input_stride = 0;
  std::byte* output = nullptr;
  int64_t bytes = 0;   ///< Per row, once quantised; 0 if the field is excluded.
  int64_t offset = 0;  ///< In a record.

  /// In `record`, or if that is null in the input.
  FERRY_SHARED const std::byte* source(const std::byte* record, int32_t token) const {
    return record != nullptr ? record + offset : input + token * input_stride;
  }
};
inline constexpr int kFields = 2;

/// Where the scatter mover writes a row: to a record, or to a row of the output.
struct Destination {
  std::byte* data = nullptr;  ///< Null for nowhere.
  std::byte* scales = nullptr;
  int64_t word_stride = 4;  ///< See `ScaleMap`.
};

struct DispatchCall {
  /// A low-latency call that has to stream after all runs this itself.
  PlanCall plan;
  Ring ring;
  bool has_packet = false;  ///< Whether this rank's batch makes a packet.
  bool zero_unused = false;
  bool aligned =
      false;  ///< Whether rows are whole units of 16 bytes and of 16 channels, and scales of 4 bytes.
  int32_t packet_tokens = -1;  ///< See `max_packet_tokens`.
  int64_t packet_pitch = 0;    ///< Between the sources' packets in a slot, if they are pushed; else 0.
  int64_t rows = 0;
  int64_t* wait_ns = nullptr;
  int64_t record_bytes = 0;  ///< In a packet.
  Field fields[kFields];
  Quantizer quantizer;
  ScaleMap scale_map;
  RowMessage message;  ///< Across nodes.

  /// Whether the step runs a low-latency call, or only declines one.
  FERRY_SHARED bool low_latency() const { return has_packet || !plan.halves.receives(); }
  FERRY_SHARED bool pushes() const { return packet_pitch != 0; }
  FERRY_SHARED bool planned() const { return !plan.repeats() || plan.weighted; }
  FERRY_SHARED int32_t input_bytes() const {
    return quantizer.active() ? quantizer.columns * quantizer.element_bytes()
                              : static_cast<int32_t>(fields[0].bytes);
  }
  FERRY_SHARED Destination destination_at(std::byte* record) const {
    return {record, record + fields[1].offset};
  }
  FERRY_SHARED Destination destination_for(int32_t row) const {
    return {fields[0].output + row * fields[0].bytes, fields[1].output + scale_map.offset_of(row),
            scale_map.word_stride};
  }
};

/// See `CombineArgs::GivenIds`.
struct GivenRouting {
  /// As a weight: the row is no operand of the sum. No arithmetic gives this NaN.
  static constexpr uint32_t kLeftOut = 0xff800001;

  const void* ids = nullptr;
  bool wide_ids = false;
  int32_t columns = 0;
  const float* weights = nullptr;
  float* matched = nullptr;  ///< The call's `topk_weights`, once they are written.
};

struct CombineCall {
  Halves halves;
  RouteView route;
  Ring ring;
  /// The call is low-latency if no rank has more tokens. Equal on all ranks; -1 for never.
  int32_t low_latency_tokens = -1;
  int32_t sms = 0;  ///< Asked for by the caller, or 0.
  uint64_t signature = 0;
  Type type = Type::kBFloat16;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  const std::byte* input = nullptr;
  int64_t input_stride = 0;
  bool aligned = false;  ///< Whether the rows of all the matrices are whole units of 16 bytes.
  bool narrow = false;   ///< Whether no sum has more than 32 operands.
  int64_t direct_offset = RowOffsets::kNotDirect;
  const float* weights = nullptr;
  std::byte* output = nullptr;
  const int32_t* signals = nullptr;  ///< See `CombineArgs::Ready`.
  int32_t signal_value = 0;
  int32_t signal_rows = kMaxRows;  ///< That one signal stands for.
  int32_t expert_signals = 1;
  std::byte* input_copy = nullptr;  ///< See `CombineArgs::Copy`.
  bool copies_always = false;
  int64_t* wait_ns = nullptr;

  Summation summation = Summation::kByRank;
  const float* topk_weights = nullptr;
  GivenRouting given;
  int32_t biases = 0;
  const std::byte* first_bias = nullptr;
  const std::byte* second_bias = nullptr;

  bool has_scalars = false;
  bool sums_scalars = false;
  int64_t scalars_offset = 0;  ///< In a ring's record.
  const float* scalars_in = nullptr;
  float* scalars_out = nullptr;

  // Across nodes. A message's record has the scalars of every peer index.
  RowMessage message;
  int32_t slice_tokens = 0;

  /// Whether each row is a partial of its own, whose peer index is its last column.
  FERRY_SHARED bool rows_apart() const { return summation == Summation::kOnce; }
  /// Whether relays pass partials on, and do not sum them.
  FERRY_SHARED bool passes_on() const { return summation >= Summation::kOnce; }
  FERRY_SHARED bool matches_weights() const { return rows_apart() && given.ids != nullptr; }
  /// As far as this rank's host can tell.
  bool may_be_low_latency() const { return route.tokens <= low_latency_tokens; }
};

/// One row for the scatter mover.
struct RowCopy {
  bool active = false;
  Task task{};                        ///< Its output rows.
  const std::byte* record = nullptr;  ///< To read from; null for this rank's input row `task.token`.
  std::byte* record_out = nullptr;    ///< A record to write as well, or null.

  FERRY_SHARED const std::byte* source(const Field& field) const { return field.source(record, task.token); }
};

/// One row for the reduce mover. The operands of a group are adjacent. They are summed apart, and rounded to
/// the row type before they join the total.
struct Operand {
  const std::byte* row = nullptr;  ///< Null for no operand.
  float weight = 1;
  int32_t group = 0;     ///< Not negative.
  bool in_ring = false;  ///< The row is a ring's record, which nobody reads again.
};

/// One row of one of several partials that are summed together. Those of a partial are in adjacent lanes.
struct PartialOperand {
  const std::byte* row = nullptr;  ///< Null for none.
  float weight = 1;
  bool last = false;  ///< Of its partial.
  std::byte* output = nullptr;
};

/// The parts of a sum start at multiples of this many bytes.
inline constexpr int32_t kSumUnit = 1024;

/// Where a sum goes. A partial is one group. It is read again soon, and only as an operand, so the sign of
/// its zeros and the payload of its NaNs do not matter.
enum class Sum { kPartial, kFinal };

}  // namespace ferry
