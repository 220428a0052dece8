// Binds dispatch and combine for Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "deep_ep_results.hpp"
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

// What a decode call uses is bound without nanobind's conversions. Flattened, the code of each function lies
// in one piece, which the CPU fetches ahead.

PendingCall& pending_in(PyObject* self) {
  if (!nb::inst_ready(self)) throw nb::type_error("the PendingCall was not initialised");
  return *nb::inst_ptr<PendingCall>(self);
}

template <auto kStart>
[[gnu::flatten]] PyObject* start_known_form(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return for_python([&] {
    if (!nb::inst_ready(self) || count != 3 || !PyTuple_Check(arguments[0]) || !PyTuple_Check(arguments[1])) {
      throw nb::type_error("start takes a tuple of settings, a tuple of tensors, and a route or None");
    }
    return nb::inst_ptr<LaunchCache>(self)->start<kStart>(arguments[0], arguments[1], arguments[2]);
  });
}

[[gnu::flatten]] PyObject* make_public(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return for_python([&] {
    if (count != 2) throw nb::type_error("make_public takes a Backend and a Traced");
    return pending_in(self).make_public(self, arguments[0], arguments[1]);
  });
}

[[gnu::flatten]] PyObject* receive_without_gradients(PyObject* self, PyObject* public_pending) {
  return for_python([&] { return pending_in(self).receive_without_gradients(self, public_pending); });
}

/// A `PendingCall` is its own hook: calling it queues the receive half on the stream of the send half.
[[gnu::flatten]] PyObject* call_as_hook(PyObject* self, PyObject* arguments, PyObject* keywords) {
  PyObject* result = for_python([&]() -> nb::object {
    if (length(arguments) > 0 || (keywords != nullptr && PyDict_GET_SIZE(keywords) > 0)) {
      throw nb::type_error("the hook takes no arguments");
    }
    pending_in(self).receive_on_send_stream(self);
    return nb::none();
  });
  if (result != nullptr || PyErr_ExceptionMatches(PyExc_ValueError) == 0) return result;
  const nb::python_error error;
  return PyObject_CallMethod(nb::inst_ptr<PendingCall>(self)->launch().ptr(), "raise_from_hook", "O",
                             error.value().ptr());
}

PyObject* get_launch(PyObject* self, void* /*closure*/) {
  return for_python([&] { return pending_in(self).launch(); });
}

PyObject* get_result(PyObject* self, void* /*closure*/) {
  return for_python([&] { return nb::borrow(pending_in(self).result()); });
}

template <class T>
PyType_Slot slot(int id, T* value) {
  return {id, reinterpret_cast<void*>(value)};
}

/// With `traverse`, the garbage collector can free an exchange that was dropped between the halves of a call.
template <class T, class... Slots>
nb::type_slots slots_of(Slots... others) {
  static const std::array kSlots{slot(Py_tp_traverse, traverse<T>), others..., PyType_Slot{}};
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
           "drop"_a, "counted"_a, "agreed"_a, "flag"_a, "dropped_tokens"_a, "auxiliary"_a);
  nb::class_<CombineArgs>(module, "CombineArgs")
      .def("__init__", describe_combine, "y"_a, "given_ids"_a.none(), "sum_scalars"_a.none(),
           "ready"_a.none(), "rank_partials"_a, "num_sms"_a, "summation"_a, "flag"_a, "always_copy"_a,
           "quantize"_a, "terms"_a);
}

void define_launches(nb::module_& module) {
  nb::class_<Launcher>(module, "Launcher", slots_of<Launcher>(slot(Py_tp_clear, drop_open_calls)))
      .def(nb::init<nb::handle_t<Exchange>, int>())
      .def("stream",
           [](const Launcher& self) { return reinterpret_cast<Address>(self.device.current_stream()); })
      .def("wrap", [](Launcher& self, nb::handle value) { return self.handles.wrap(value).tensor; })
      .def("receive", &Launcher::receive)
      .def("close", &Launcher::close)
      .def("drop_open_calls", &Launcher::drop_open_calls);
  nb::class_<PreparedLaunch>(module, "PreparedLaunch", slots_of<PreparedLaunch>())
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
      .def_rw("supply", &PreparedLaunch::supply)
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
  static std::array<PyMethodDef, 3> methods{
      {{"start", std::bit_cast<PyCFunction>(&start_known_form<PreparedLaunch::start>), METH_FASTCALL,
        nullptr},
       {"start_for_deep_ep", std::bit_cast<PyCFunction>(&start_known_form<start_for_deep_ep>), METH_FASTCALL,
        nullptr},
       {}}};
  nb::class_<LaunchCache>(module, "LaunchCache", slots_of<LaunchCache>(slot(Py_tp_methods, methods.data())))
      .def(nb::init<>())
      .def("insert", &LaunchCache::insert)
      .def("size", &LaunchCache::size)
      .def("started", &LaunchCache::started)
      .def("clear", &LaunchCache::clear);
}

void define_started_calls(nb::module_& module) {
  using Self = nb::pointer_and_handle<PendingCall>;
  nb::class_<StartedCall>(module, "Call", nb::pooled())
      .def_prop_ro("memory", &StartedCall::memory)
      .def_ro("flagged", &StartedCall::flagged)
      .def_ro("arena_bytes_needed", &StartedCall::arena_bytes_needed)
      .def("span_in_arena",
           [](const StartedCall& call, Output what) { return call.spans.at(static_cast<size_t>(what)); });
  static std::array<PyMethodDef, 3> methods{
      {{"make_public", std::bit_cast<PyCFunction>(&make_public), METH_FASTCALL, nullptr},
       {"receive_without_gradients", receive_without_gradients, METH_O, nullptr},
       {}}};
  static std::array<PyGetSetDef, 3> properties{{{"launch", get_launch, nullptr, nullptr, nullptr},
                                                {"result", get_result, nullptr, nullptr, nullptr},
                                                {}}};
  nb::class_<PendingCall>(
      module, "PendingCall", nb::pooled(),
      slots_of<PendingCall>(slot(Py_tp_methods, methods.data()), slot(Py_tp_getset, properties.data()),
                            slot(Py_tp_call, call_as_hook)))
      .def(nb::init<nb::handle_t<PreparedLaunch>, nb::tuple>())
      .def_prop_ro("call", &PendingCall::call)
      .def_prop_ro("started", &PendingCall::started)
      .def_prop_ro("outputs", &PendingCall::outputs)
      .def_prop_ro("memory", &PendingCall::memory)
      .def("hold", &PendingCall::hold)
      .def("allocate", [](PendingCall& self, Output what, std::int64_t rows,
                          std::int64_t bytes) { self.allocate(what, rows, bytes); })
      .def("dispatched", &PendingCall::dispatched)
      .def("receive", [](Self self) { return self.p->receive(self.h); });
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
