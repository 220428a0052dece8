// What the host hands to a device: plain values, passed to kernels as they are.
#pragma once

#include "core/route_layout.hpp"
#include "core/window_layout.hpp"

namespace ferry {

/// Host memory that the workers write. Each flag is stored after the fields below it.
struct Report {
  static constexpr int64_t kRejected = 0xffffffff;  ///< In place of the rows, for a bad id.

  /// Of the last dispatch whose size is known. One word needs no fence across PCIe.
  uint64_t size;
  FERRY_SHARED static uint64_t size_word(uint32_t serial, int64_t rows) {
    return uint64_t{serial} << 32 | rows;
  }

  uint64_t bad_calls;  ///< Dispatches that met an expert id out of range.
  BadId bad_id;

  uint64_t notice;  ///< Non-zero once a call has failed.
  bool accused[kMaxRanks];
};

/// The ranks that map each other's windows, as one of them sees them.
struct Node {
  int32_t rank = 0;  ///< Within the node.
  int32_t ranks = 0;
  int32_t group_rank = 0;
  int32_t group_ranks = 0;
  int64_t timeout_ns = 0;
  /// Whether a call must outlast its readers, because a window dies with its owner.
  bool linger = false;
  WindowLayout layout;
  Report* report = nullptr;
  Network net;
  std::byte* windows[kMaxNodeRanks] = {};

  FERRY_SHARED bool across() const { return ranks < group_ranks; }
};

/// How a device walks the jobs. It affects the speed alone, and may differ between ranks.
struct Pace {
  int32_t batch = 1;  ///< Jobs that a worker takes at once: at most one a lane.
  int32_t lead = 1;   ///< Tokens by which a ring's producer runs ahead of its consumer.
};

enum class PlanStep {
  kAll,
  kLists,    ///< After `kAll` found too little room for them.
  kWeights,  ///< The route is complete, and only new weights travel.
};

struct PlanCall {
  PlanStep step = PlanStep::kAll;
  RouteView route;
  ListLayout lists;
  uint64_t signature = 0;

  const void* routing = nullptr;
  bool wide_ids = false;  ///< int64, in `routing` and `out_ids`.
  bool weighted = false;
  const float* weights = nullptr;
  int64_t align = 1;
  int64_t capacity = -1;
  uint32_t serial = 0;
  /// Whether the host hears of a bad id in time to raise it before anything is sent.
  bool reject_bad_ids = false;

  int64_t room = 0;  ///< The rows that the route, `out_ids` and `out_weights` can hold.
  int32_t* out_counts = nullptr;
  int32_t* out_overflow = nullptr;
  void* out_ids = nullptr;
  float* out_weights = nullptr;
};

/// One of the matrices that a dispatch moves.
struct Field {
  const std::byte* input = nullptr;
  int64_t input_stride = 0;
  std::byte* output = nullptr;
  int64_t bytes = 0;   ///< Per row; 0 if the field is absent.
  int64_t offset = 0;  ///< In a ring's record.
};
inline constexpr int kFields = 2;

struct DispatchCall {
  RouteView route;
  Ring ring;
  uint64_t signature = 0;
  bool greeted = false;  ///< Whether planning has opened the call.
  bool zero_unused = false;
  int64_t rows = 0;
  Field fields[kFields];
  RowMessage message;  ///< Across nodes.
};

struct CombineCall {
  RouteView route;
  Ring ring;
  uint64_t signature = 0;
  Type type = Type::kBFloat16;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  const std::byte* input = nullptr;
  int64_t input_stride = 0;
  int64_t direct_offset = Placement::kStaged;
  const float* weights = nullptr;
  std::byte* output = nullptr;

  bool has_scalars = false;
  int64_t scalars_offset = 0;  ///< In a ring's record.
  const float* scalars_in = nullptr;
  float* scalars_out = nullptr;

  // Across nodes. A message's record has the scalars of every seat.
  RowMessage message;
  int32_t slice_tokens = 0;
};

/// One row for the fan-out mover.
struct Spread {
  bool active = false;
  Job job{};                          ///< Its output rows.
  const std::byte* record = nullptr;  ///< To read from; null for this rank's input row `job.token`.
  std::byte* stage = nullptr;         ///< A record to write as well, or null.

  FERRY_SHARED const std::byte* source(const Field& field) const {
    return record != nullptr ? record + field.offset : field.input + job.token * field.input_stride;
  }
};

/// One row for the fan-in mover. The terms of a group are adjacent. They are summed apart, and rounded to
/// the row type before they join the total.
struct Term {
  const std::byte* row = nullptr;  ///< Null for no term.
  float weight = 1;
  int32_t group = 0;    ///< Not negative.
  bool staged = false;  ///< The row is a ring's record, which nobody reads again.
};

/// Where a sum goes. A partial is one group. It is read again soon, and only as a term, so the sign of its
/// zeros and the payload of its NaNs do not matter.
enum class Sum { kPartial, kFinal };

}  // namespace ferry
