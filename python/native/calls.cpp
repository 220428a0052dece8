// Binds dispatch and combine for Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "launch_cache.hpp"

namespace ferry {
namespace {

template <class T>
int traverse(PyObject* self, visitproc visit, void* argument) {
  int result = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), argument);
  if (!nb::inst_ready(self)) return result;
  nb::inst_ptr<T>(self)->visit_references([&](nb::handle held) {
    if (result == 0 && held.is_valid()) result = visit(held.ptr(), argument);
  });
  return result;
}

/// An open call refers to its launcher, which refers to it. This breaks that cycle.
int drop_open_calls(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<Launcher>(self)->drop_open_calls();
  return 0;
}

/// Lets the garbage collector free an exchange that was dropped between the halves of a call.
template <class T, inquiry kClear = nullptr>
nb::type_slots collected() {
  static const std::array<PyType_Slot, 3> kSlots{
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse<T>)},
       {kClear != nullptr ? Py_tp_clear : 0, reinterpret_cast<void*>(kClear)},
       {0, nullptr}}};
  return {kSlots.data()};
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
                                           const nb::object& memory) {
  auto restored = std::make_unique<StartedCall>();
  restored->beside_arena.emplace_back(Output::kRoute, memory);
  // Its stream stays unknown on a GPU, so that each call keeps the memory from reuse for its own.
  if (!nb::cast<bool>(memory.attr("is_cuda"))) restored->stream = nullptr;
  const Buffer buffer(Buffer(), data_of(memory));
  const nb::gil_scoped_release released;
  restored->route = self.restore_route({description.first, description.second}, buffer);
  return restored;
}

void define_arguments(nb::module_& module) {
  nb::class_<DispatchArgs>(module, "DispatchArgs")
      .def("__init__", describe_dispatch, "x"_a, "scales"_a.none(), "routing"_a.none(), "layout"_a, "align"_a,
           "capacity"_a.none(), "quantize"_a, "scale_layout"_a, "zero_unused"_a, "sources"_a, "num_sms"_a,
           "drop"_a, "counted"_a, "agreed"_a, "flag"_a, "dropped_tokens"_a);
  nb::class_<CombineArgs>(module, "CombineArgs")
      .def("__init__", describe_combine, "y"_a, "given_ids"_a.none(), "sum_scalars"_a.none(),
           "ready"_a.none(), "rank_partials"_a, "num_sms"_a, "summation"_a, "flag"_a, "always_copy"_a);
}

void define_launches(nb::module_& module) {
  nb::class_<Launcher>(module, "Launcher", collected<Launcher, drop_open_calls>())
      .def(nb::init<nb::handle_t<Exchange>, int>())
      .def("stream",
           [](const Launcher& self) { return reinterpret_cast<Address>(self.device.current_stream()); })
      .def("receive", &Launcher::receive)
      .def("close", &Launcher::close)
      .def("drop_open_calls", &Launcher::drop_open_calls);
  nb::class_<PreparedLaunch>(module, "PreparedLaunch", collected<PreparedLaunch>())
      .def("__init__",
           [](PreparedLaunch* self, nb::handle_t<Launcher> launcher, bool split) {
             new (self) PreparedLaunch{nb::borrow(launcher), split};
           })
      .def_ro("split", &PreparedLaunch::split)
      .def_rw("args", &PreparedLaunch::args)
      .def_rw("waits_on_host", &PreparedLaunch::waits_on_host)
      .def_rw("has_result_after_send", &PreparedLaunch::has_result_after_send)
      .def_rw("copies_inputs", &PreparedLaunch::copies_inputs)
      .def_rw("arena_bytes", &PreparedLaunch::arena_bytes)
      .def(
          "allocate_ahead",
          [](PreparedLaunch& self, size_t index, const nb::tuple& shape,
             const std::optional<nb::tuple>& strides, nb::handle dtype) {
            require_range("index", static_cast<std::int64_t>(index), 0, kNumOutputs - 1);
            self.allocations.push_back({index, nb::make_tuple(shape, strides, dtype)});
          },
          "index"_a, "shape"_a, "strides"_a.none(), "dtype"_a)
      .def("start", [](nb::handle_t<PreparedLaunch> self,
                       const nb::tuple& call) { return PreparedLaunch::start(self, call); })
      .def("receive_reads_input",
           [](nb::handle_t<PreparedLaunch> self, const nb::tuple& call, std::int64_t max_tokens) {
             return PreparedLaunch::receive_reads_input(self, call, max_tokens);
           });
  nb::class_<LaunchCache>(module, "LaunchCache", collected<LaunchCache>())
      .def(nb::init<>())
      .def("start", &LaunchCache::start, nb::arg(), nb::arg(), nb::arg().none())
      .def("insert", &LaunchCache::insert)
      .def("size", &LaunchCache::size)
      .def("clear", &LaunchCache::clear);
}

void define_started_calls(nb::module_& module) {
  using Self = nb::pointer_and_handle<PendingCall>;
  nb::class_<StartedCall>(module, "Call")
      .def_prop_ro("memory", &StartedCall::memory)
      .def_ro("flagged", &StartedCall::flagged)
      .def_ro("arena_bytes_needed", &StartedCall::arena_bytes_needed)
      .def("span_in_arena",
           [](const StartedCall& call, Output what) { return call.spans.at(static_cast<size_t>(what)); });
  nb::class_<PendingCall>(module, "PendingCall", collected<PendingCall>())
      .def(nb::init<nb::handle_t<PreparedLaunch>, nb::tuple>())
      .def_prop_ro("launch", &PendingCall::launch)
      .def_prop_ro("call", &PendingCall::call)
      .def_prop_ro("started", &PendingCall::started)
      .def_prop_ro("result", &PendingCall::result)
      .def_prop_ro("outputs", &PendingCall::outputs)
      .def_prop_ro("memory", &PendingCall::memory)
      .def("hold", &PendingCall::hold)
      .def("allocate", [](PendingCall& self, Output what, std::int64_t rows,
                          std::int64_t bytes) { self.allocate(what, rows, bytes); })
      .def("dispatched", &PendingCall::dispatched)
      .def("receive", [](Self self) { return self.p->receive(self.h); })
      .def("receive_on_send_stream", [](Self self) { self.p->receive_on_send_stream(self.h); });
}

}  // namespace

void define_calls(nb::module_& module, nb::class_<Exchange>& exchange) {
  define_arguments(module);
  define_launches(module);
  define_started_calls(module);
  exchange.def("dispatch_layout", dispatch_layout);
  exchange.def("describe_route", describe_route, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("copy_route", copy_route, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("restore_route", restore_route);
}

}  // namespace ferry
