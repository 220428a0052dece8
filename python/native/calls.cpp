// Dispatch and combine for Python. A call's form is described once, and each call then brings only its
// tensors.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "bindings.hpp"

namespace ferry {
namespace {

/// Count, columns, type, and stride in bytes.
using RowsForm = std::tuple<std::int64_t, std::int64_t, Type, std::int64_t>;
/// Kind, top-k, and experts.
using RoutingForm = std::tuple<Routing::Kind, std::int64_t, std::int64_t>;

// The positions of the tensors in `DispatchCall` and `CombineCall` of _requests.py, and of a combine's
// outputs in _launch.py.
enum DispatchField {
  kX = 1,
  kWeights,
  kRouting,
  kScales,
  kGlobalScale,
  kExpectedRanks,
  kDispatchWaitNs,
  kDropped
};
enum CombineField { kY = 1, kTopkIdx = 3, kOut, kReady, kScalars, kBias, kSecondBias, kCombineWaitNs };
enum CombineOutput { kNewOut, kScalarsOut, kScratch, kCopyOfY };

constexpr size_t kNumOutputs = static_cast<size_t>(Output::kScales) + 1;

template <class Sequence>
nb::handle item(const Sequence& sequence, size_t index) {
  return nb::object(sequence[index]);  // The sequence keeps it alive.
}

/// Null for None. The module knows a tensor only by this method, so it does not depend on torch.
template <class T = void>
T* data_of(nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  static PyObject* const kName = PyUnicode_InternFromString("data_ptr");
  const nb::object address = nb::steal(PyObject_CallMethodNoArgs(tensor.ptr(), kName));
  if (!address.is_valid()) throw nb::python_error();
  return pointer<T>(nb::cast<Address>(address));
}

/// Gives a dispatch its memory. Each call back into Python, and each of torch's allocations, is a good part
/// of a decode call's time on the host. So Python allocates ahead what it can: a tensor for each output that
/// it returns, and one arena for the route and the other outputs.
class OutputMemory {
 public:
  /// Where an output begins and ends in the arena, in bytes.
  using Span = std::pair<std::int64_t, std::int64_t>;

  /// `tensors` has a tensor or None for each `Output`, with the arena in the place of the route. `allocate`
  /// is asked for all else. The caller keeps both alive until the call is received, because the library
  /// copies and drops its allocator without the GIL.
  void assign(const nb::list& tensors, std::int64_t arena_bytes, nb::handle allocate) {
    for (size_t i = 0; i < kNumOutputs; ++i) {
      const nb::object tensor = tensors[i];
      if (!tensor.is_none()) given_[i] = data_of(tensor);
    }
    arena_ = static_cast<std::byte*>(std::exchange(given_[0], std::nullopt).value_or(nullptr));
    arena_bytes_ = arena_bytes;
    allocate_ = allocate;
  }

  void* take(Output what, std::int64_t rows, std::int64_t bytes) {
    const auto index = static_cast<size_t>(what);
    if (const std::optional<void*> given = given_[index]) return *given;
    if (what != Output::kCounts && what != Output::kWeights && what != Output::kTopkIdx &&
        what < Output::kX) {
      const std::int64_t start = needed_bytes_;
      needed_bytes_ += (bytes + 15) / 16 * 16;
      if (arena_ != nullptr && needed_bytes_ <= arena_bytes_) {
        spans_[index] = {start, start + bytes};
        return arena_ + start;
      }
    }
    const nb::gil_scoped_acquire held;
    return pointer(nb::cast<Address>(allocate_(what, rows, bytes)));
  }

  /// The size of an arena that would have held all that belongs in it.
  std::int64_t needed_bytes() const { return needed_bytes_; }
  std::optional<Span> span_of(Output what) const { return spans_.at(static_cast<size_t>(what)); }

 private:
  std::array<std::optional<void*>, kNumOutputs> given_{};
  std::array<std::optional<Span>, kNumOutputs> spans_{};
  std::byte* arena_ = nullptr;
  std::int64_t arena_bytes_ = 0;
  std::int64_t needed_bytes_ = 0;
  nb::handle allocate_;
};

/// A call that has been started. Once a new dispatch is received, this stands for its route.
struct StartedCall {
  std::variant<Pending<Dispatched>, Pending<void>> pending;
  OutputMemory outputs;
  std::optional<Route> route;
  bool flagged = false;
  // Python keeps the tensors of the route here, with the stream that they were allocated on.
  nb::object memory;
  std::int64_t stream = 0;

  void finish(Dispatched got) {
    route = std::move(got.route);
    flagged = got.flagged;
  }
};

const Route& route_of(const StartedCall* dispatch) {
  if (dispatch == nullptr || !dispatch->route) {
    throw std::invalid_argument("route is from a dispatch that has not been received; call its hook first");
  }
  return *dispatch->route;
}

Rows to_rows(const RowsForm& form) {
  const auto& [count, columns, type, stride] = form;
  return {nullptr, count, columns, type, stride};
}

Routing to_routing(const RoutingForm& form, const void* data = nullptr) {
  const auto& [kind, topk, experts] = form;
  return {data, kind, topk, experts};
}

void describe_dispatch(DispatchArgs* self, const RowsForm& x, const std::optional<RowsForm>& scales,
                       const std::optional<RoutingForm>& routing, Layout layout, std::int64_t align,
                       std::optional<std::int64_t> capacity, Quantize quantize, ScaleLayout scale_layout,
                       bool zero_unused, bool sources, int num_sms, bool drop, bool counted,
                       const std::string& agreed, bool flag, std::int64_t dropped_tokens) {
  new (self) DispatchArgs{.x = to_rows(x),
                          .scales = scales ? std::optional(to_rows(*scales)) : std::nullopt,
                          .quantize = quantize,
                          .scale_layout = scale_layout,
                          .routing = routing ? to_routing(*routing) : Routing{},
                          .layout = layout,
                          .align = align,
                          .capacity = capacity,
                          .zero_unused = zero_unused,
                          .sources = sources,
                          .num_sms = num_sms,
                          .drop = drop,
                          .counted = counted,
                          .agreed = agreed,
                          .flag = flag,
                          .dropped = {nullptr, dropped_tokens}};
}

void describe_combine(CombineArgs* self, const RowsForm& y, const std::optional<RoutingForm>& given_ids,
                      std::optional<bool> sum_scalars,
                      std::optional<std::pair<std::int64_t, std::int64_t>> ready, bool rank_partials,
                      int num_sms, Summation summation, bool flag, bool always_copy) {
  CombineArgs& args = *new (self) CombineArgs{.y = to_rows(y),
                                              .rank_partials = rank_partials,
                                              .num_sms = num_sms,
                                              .summation = summation,
                                              .flag = flag};
  if (given_ids) args.given_ids = {to_routing(*given_ids)};
  if (sum_scalars) args.scalars = {.summed = *sum_scalars};
  // The value of an unsigned signal wraps.
  if (ready) args.ready = {nullptr, static_cast<std::int32_t>(ready->first), ready->second};
  if (always_copy) args.copy = {nullptr, true};
}

void add_inputs(DispatchArgs& args, const nb::tuple& call, const StartedCall* repeated) {
  args.x.data = data_of(item(call, kX));
  if (const nb::handle weights = item(call, kWeights); !weights.is_none()) {
    args.weights = data_of<float>(weights);
  }
  args.routing.data = data_of(item(call, kRouting));
  if (args.scales) args.scales->data = data_of(item(call, kScales));
  args.global_scale = data_of<float>(item(call, kGlobalScale));
  args.expected_ranks = data_of(item(call, kExpectedRanks));
  args.wait_ns = data_of<std::int64_t>(item(call, kDispatchWaitNs));
  if (args.dropped.tokens > 0) args.dropped.table = data_of(item(call, kDropped));
  if (repeated != nullptr) args.route = route_of(repeated);
}

void add_inputs(CombineArgs& args, const nb::tuple& call, const StartedCall* dispatch) {
  args.route = route_of(dispatch);
  args.y.data = data_of(item(call, kY));
  (args.summation == Summation::kOnce ? args.topk_weights : args.weights) =
      data_of<float>(item(call, kWeights));
  if (args.given_ids) args.given_ids->ids.data = data_of(item(call, kTopkIdx));
  args.out = data_of(item(call, kOut));
  if (args.ready) args.ready->signals = data_of<std::int32_t>(item(call, kReady));
  if (args.scalars) args.scalars->in = data_of<float>(item(call, kScalars));
  args.biases = {data_of(item(call, kBias)), data_of(item(call, kSecondBias))};
  args.wait_ns = data_of<std::int64_t>(item(call, kCombineWaitNs));
}

// All calls release the GIL, because the thread that holds the exchange's lock may need it to allocate.

std::unique_ptr<StartedCall> start_dispatch(Exchange& self, DispatchArgs args, const nb::tuple& call,
                                            const nb::list& outputs, std::int64_t arena_bytes,
                                            const StartedCall* route, Address stream, nb::handle allocate,
                                            bool split) {
  auto started = std::make_unique<StartedCall>();
  started->stream = static_cast<std::int64_t>(stream);
  started->outputs.assign(outputs, arena_bytes, allocate);
  add_inputs(args, call, route);
  args.stream = pointer(stream);
  args.allocator = [&memory = started->outputs](Output what, std::int64_t rows, std::int64_t bytes) {
    return Buffer(Buffer(), memory.take(what, rows, bytes));
  };
  const nb::gil_scoped_release released;
  if (split) {
    started->pending = self.send(args);
  } else {
    started->finish(self.dispatch(args));
  }
  return started;
}

std::unique_ptr<StartedCall> start_combine(Exchange& self, CombineArgs args, const nb::tuple& call,
                                           const nb::list& outputs, std::int64_t /*arena_bytes*/,
                                           const StartedCall* route, Address stream, nb::handle /*allocate*/,
                                           bool split) {
  auto started = std::make_unique<StartedCall>();
  add_inputs(args, call, route);
  args.stream = pointer(stream);
  if (args.out == nullptr) args.out = data_of(item(outputs, kNewOut));
  if (args.scalars) args.scalars->out = data_of<float>(item(outputs, kScalarsOut));
  if (args.given_ids) args.given_ids->scratch = data_of<float>(item(outputs, kScratch));
  if (const nb::handle copy = item(outputs, kCopyOfY); !copy.is_none()) {
    args.copy = {data_of(copy), args.copy.has_value()};
  }
  const nb::gil_scoped_release released;
  if (split) {
    started->pending = self.send(args);
  } else {
    self.combine(args);
  }
  return started;
}

void receive(Exchange& self, StartedCall& call, Address stream) {
  if (const auto* dispatch = std::get_if<Pending<Dispatched>>(&call.pending)) {
    call.finish(self.receive(*dispatch, pointer(stream)));
  } else {
    self.receive(std::get<Pending<void>>(call.pending), pointer(stream));
  }
}

template <class Args>
bool receive_reads_input(Exchange& self, Args args, const nb::tuple& call, const StartedCall* route,
                         Address stream, std::int64_t max_tokens) {
  add_inputs(args, call, route);
  args.stream = pointer(stream);
  const nb::gil_scoped_release released;
  return self.receive_reads_input(args, max_tokens);
}

void dispatch_layout(Exchange& self, nb::handle ids, const RoutingForm& routing, std::int64_t tokens,
                     int ranks, int node_ranks, nb::handle counts, nb::handle in_rank, Address stream) {
  const DispatchLayoutArgs args{
      to_routing(routing, data_of(ids)), tokens,           ranks,          node_ranks,
      data_of<std::int32_t>(counts),     data_of(in_rank), pointer(stream)};
  const nb::gil_scoped_release released;
  self.dispatch_layout(args);
}

using Description = std::pair<std::vector<std::int64_t>, std::int64_t>;

Description describe_route(const Exchange& self, const StartedCall* dispatch) {
  RouteDescription description = self.describe_route(route_of(dispatch));
  return {std::move(description.numbers), description.bytes};
}

void copy_route(Exchange& self, const StartedCall* dispatch, Address memory, Address stream) {
  self.copy_route(route_of(dispatch), pointer(memory), pointer(stream));
}

std::unique_ptr<StartedCall> restore_route(const Exchange& self, const Description& description,
                                           Address memory) {
  Route route;
  {
    const nb::gil_scoped_release released;
    route = self.restore_route({description.first, description.second}, Buffer(Buffer(), pointer(memory)));
  }
  auto restored = std::make_unique<StartedCall>();
  restored->route = std::move(route);
  return restored;
}

}  // namespace

void define_calls(nb::module_& module, nb::class_<Exchange>& exchange) {
  nb::class_<StartedCall>(module, "Call")
      .def_rw("memory", &StartedCall::memory)
      .def_rw("stream", &StartedCall::stream)
      .def_ro("flagged", &StartedCall::flagged)
      .def_prop_ro("arena_bytes_needed", [](const StartedCall& call) { return call.outputs.needed_bytes(); })
      .def("span_in_arena", [](const StartedCall& call, Output what) { return call.outputs.span_of(what); });
  nb::class_<DispatchArgs>(module, "DispatchArgs")
      .def("__init__", describe_dispatch, "x"_a, "scales"_a.none(), "routing"_a.none(), "layout"_a, "align"_a,
           "capacity"_a.none(), "quantize"_a, "scale_layout"_a, "zero_unused"_a, "sources"_a, "num_sms"_a,
           "drop"_a, "counted"_a, "agreed"_a, "flag"_a, "dropped_tokens"_a);
  nb::class_<CombineArgs>(module, "CombineArgs")
      .def("__init__", describe_combine, "y"_a, "given_ids"_a.none(), "sum_scalars"_a.none(),
           "ready"_a.none(), "rank_partials"_a, "num_sms"_a, "summation"_a, "flag"_a, "always_copy"_a);

  const auto define_call = [&](auto start, auto reads_input) {
    exchange.def("start", start, "args"_a, "call"_a, "outputs"_a, "arena_bytes"_a, "route"_a.none(),
                 "stream"_a, "allocate"_a, "split"_a);
    exchange.def("receive_reads_input", reads_input, "args"_a, "call"_a, "route"_a.none(), "stream"_a,
                 "max_tokens"_a);
  };
  define_call(start_dispatch, receive_reads_input<DispatchArgs>);
  define_call(start_combine, receive_reads_input<CombineArgs>);
  exchange.def("receive", receive, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("dispatch_layout", dispatch_layout);
  exchange.def("describe_route", describe_route, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("copy_route", copy_route, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("restore_route", restore_route);
}

}  // namespace ferry
