// Queues a checked call: allocates its outputs, keeps its memory alive, and makes its result.
//
// This is all that a call of a known form does. What is done once for a form, or rarely, is left to the
// methods of `Launch` in _launch.py, which derives from `PreparedLaunch`.
#pragma once

#include <utility>
#include <variant>
#include <vector>

#include "arguments.hpp"
#include "handles.hpp"
#include "held_inputs.hpp"

namespace ferry {

/// A dispatch lists its outputs by `Output`, with the arena in the place of the route.
inline constexpr size_t kNumOutputs = static_cast<size_t>(Output::kScales) + 1;
/// The outputs of a combine, as in _launch.py.
enum CombineOutput { kNewOut, kScalarsOut, kScratch, kCopyOfY };

/// The slots of `Dispatched` and `Route` in _results.py, and of `Pending` in _pending.py.
enum DispatchedSlot { kRouteOfDispatched = 6, kNumDispatchedSlots };
enum RouteSlot { kRoutePlan, kRouteShape, kRouteBackend, kRouteReplicas, kNumRouteSlots };
enum PendingSlot {
  kPendingBackend,
  kPendingCall,
  kPendingGradEnabled,
  kPendingNative,
  kPendingSent,
  kPendingTraced,
  kNumPendingSlots
};

/// What is left of a call once it has been received. For a new dispatch, this stands for its route.
struct StartedCall {
  /// Where an output begins and ends in the arena, in bytes.
  using Span = std::pair<std::int64_t, std::int64_t>;

  /// The tensors that hold the route and its sources, each after its `Output`, or after None for the arena.
  nb::list memory() const;

  std::variant<Pending<Dispatched>, Pending<void>> pending;
  std::optional<Route> route;
  bool flagged = false;
  std::optional<Stream> stream;  ///< That of the route's memory. It is empty if there may be several.

  // Each of torch's allocations is a good part of a decode call's time on the host. So the route and the
  // outputs that are rarely read share one, the arena.
  nb::object arena;
  std::int64_t arena_bytes_needed = 0;  ///< The size that would have held all that belongs in it.
  std::array<std::optional<Span>, static_cast<size_t>(Output::kX)> spans{};
  std::vector<std::pair<Output, nb::object>> beside_arena;
};

/// Throws unless the call is a new dispatch that has been received.
const Route& route_of(const StartedCall* dispatch);

/// What all the calls of one exchange share.
class Launcher {
 public:
  /// `cuda_index` is -1 on CPU.
  Launcher(nb::handle_t<Exchange> exchange, int cuda_index);

  /// Hold it for the length of a call, since another thread may close the launcher.
  nb::object exchange() const;
  /// The library uses the memory and the allocator of a `PendingCall` even if the caller drops it.
  void add_open(nb::handle pending);
  void remove_open(nb::handle pending);
  /// Receives the open call that `started` belongs to, and returns its result.
  nb::object receive(nb::handle_t<StartedCall> started);

  void close() { exchange_.reset(); }
  void drop_open_calls() { std::exchange(open_, {}); }
  void visit_references(const ReferenceVisitor& visit) const;

  const TorchDevice device;
  const RecordType<kNumRouteSlots> route_type;
  const RecordType<kNumDispatchedSlots> dispatched_type;
  const RecordType<kNumPendingSlots> pending_type;
  Handles handles;

 private:
  nb::object exchange_;
  std::vector<nb::object> open_;  ///< The oldest first.
};

/// All of a call but its tensors and its route, so that it can start any call of the same form.
struct PreparedLaunch {
  /// An output that is allocated before the library asks for it.
  struct Allocation {
    size_t index;
    nb::tuple form;  ///< The shape, the strides and the type. Without strides it comes from `empty_rows`.
  };

  /// Queues the send half if the launch is `split`, and otherwise the whole call. Returns a `PendingCall`.
  static nb::object start(nb::handle launch, nb::object call);
  /// The same, but it leaves the result to the caller.
  static nb::object queue(nb::handle launch, nb::object call);
  /// Whether the receive half would read the call's inputs, if no rank has more than `max_tokens`.
  static bool receive_reads_input(nb::handle launch, nb::handle call, std::int64_t max_tokens);

  Launcher& launcher() const { return *nb::inst_ptr<Launcher>(launcher_object); }
  void visit_references(const ReferenceVisitor& visit) const {
    visit(launcher_object);
    visit(supply);
  }

  nb::object launcher_object;
  bool split = false;
  bool waits_on_host = false;
  bool has_result_after_send = true;
  bool copies_inputs = false;
  std::int64_t arena_bytes = 0;
  std::vector<Allocation> allocations{};
  nb::object supply{};  ///< See deep_ep_results.hpp.
  std::variant<DispatchArgs, CombineArgs> args{};
};

/// One call and its memory, from its first half to its last.
class PendingCall {
 public:
  PendingCall(nb::handle launch, nb::object call);

  /// `self` is always the Python object that holds this.
  void start(nb::handle self);
  /// Queues the receive half on the current stream, and returns the result.
  nb::object receive(nb::handle self);
  void receive_on_send_stream(nb::handle self);

  /// Keeps the arguments' storages until the receive half. With `watch`, writing to an argument is an error
  /// until then. Returns `started()`.
  nb::object hold(bool watch);
  /// Holds and watches the arguments, and returns a `ferry_ep.Pending`.
  nb::object make_public(nb::handle self, nb::handle backend, nb::handle traced);
  /// Does what that object's `receive` does. If gradients were enabled in either half, or a dispatch mode is
  /// active, it does nothing and returns None.
  nb::object receive_without_gradients(nb::handle self, nb::handle public_pending);
  /// Has Python allocate an output of a dispatch, and returns its address.
  void* allocate(Output what, std::int64_t rows, std::int64_t bytes);
  /// The outputs of a dispatch, with this route.
  nb::object dispatched(nb::handle route) const;

  void make_result();
  /// For a caller that makes a result of its own, from the next four. `result()` then stays None.
  void leave_out_result() { result_ = nb::none(); }
  /// Turns a `Route` without a plan or a shape into that of this dispatch, which is new and has a capacity.
  void fill_route(nb::handle blank) const;
  /// The output of a combine.
  nb::handle sums() const { return item(call_, kOut).is_none() ? output(kNewOut) : item(call_, kOut); }
  bool is_dispatch() const { return std::holds_alternative<DispatchArgs>(form().args); }
  template <class Index>
  nb::handle output(Index index) const {
    const nb::object& tensor = outputs_[static_cast<size_t>(index)];
    return tensor.is_valid() ? nb::handle(tensor) : nb::handle(Py_None);
  }

  const nb::object& launch() const { return launch_; }
  const nb::object& call() const { return call_; }
  const nb::object& started() const { return started_; }
  /// A `Dispatched` or a `Combined`. A combine and a new dispatch with a capacity have it from their send
  /// half on, although only the receive half fills its tensors. Until then it is None.
  nb::handle result() const { return result_.is_valid() ? nb::handle(result_) : nb::none(); }
  nb::list outputs() const;
  nb::list memory() const { return started_call().memory(); }
  void visit_references(const ReferenceVisitor& visit) const;

 private:
  const PreparedLaunch& form() const { return *nb::inst_ptr<PreparedLaunch>(launch_); }
  StartedCall& started_call() const { return *nb::inst_ptr<StartedCall>(started_); }

  void allocate_ahead();
  void use_given(Output what, nb::handle tensor);
  void* take(Output what, std::int64_t rows, std::int64_t bytes);
  void queue(Exchange& exchange, DispatchArgs args, const StartedCall* repeated);
  void queue(Exchange& exchange, CombineArgs args, const StartedCall* dispatch);
  void receive_on(nb::handle self, Stream stream);
  void keep_for_other_stream(nb::handle self);

  nb::object launch_;
  nb::object call_;
  nb::object started_;
  nb::object result_;
  Handle handle_;  ///< Only a public call has one.
  Stream stream_ = nullptr;
  bool makes_route_ = false;
  std::array<nb::object, kNumOutputs> outputs_;
  /// Of the outputs that were allocated ahead. The library's allocator reads them without the GIL.
  std::array<std::optional<void*>, kNumOutputs> addresses_{};
  std::vector<HeldInput> held_;
};

}  // namespace ferry
