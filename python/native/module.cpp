// The C++ API for Python, with tensors as addresses, so that nothing here depends on torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ferry/exchange.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferry {
namespace {

using Address = std::uintptr_t;
/// Address, count, columns, type, stride in bytes.
using RowsTuple = std::tuple<Address, std::int64_t, std::int64_t, Type, std::int64_t>;
/// Address, kind, topk, experts.
using RoutingTuple = std::tuple<Address, Routing::Kind, std::int64_t, std::int64_t>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Rows to_rows(const RowsTuple& rows) {
  const auto& [address, count, columns, type, stride] = rows;
  return {pointer(address), count, columns, type, stride};
}

void construct(Exchange* self, int rank, int size, const nb::callable& all_gather, const std::string& device,
               std::int64_t window_bytes, std::int64_t direct_bytes, int num_sms, double timeout) {
  const Group group{rank, size, [&](const std::string& mine) {
                      const nb::gil_scoped_acquire held;
                      std::vector<std::string> all;
                      for (const nb::handle part : all_gather(nb::bytes(mine.data(), mine.size()))) {
                        const auto bytes = nb::cast<nb::bytes>(part);
                        all.emplace_back(bytes.c_str(), bytes.size());
                      }
                      return all;
                    }};
  const nb::gil_scoped_release released;
  new (self) Exchange(group, {device, window_bytes, direct_bytes, num_sms, timeout});
}

/// `allocate` returns the address of a tensor, and keeps the tensor alive.
Route dispatch(Exchange& self, const RowsTuple& x, const std::optional<RowsTuple>& scales,
               const std::optional<RoutingTuple>& routing, std::optional<Address> weights, Layout layout,
               std::int64_t align, std::optional<std::int64_t> capacity, const std::optional<Route>& route,
               bool zero_unused, Address stream, const nb::callable& allocate) {
  DispatchArgs args{.x = to_rows(x),
                    .layout = layout,
                    .align = align,
                    .capacity = capacity,
                    .route = route,
                    .zero_unused = zero_unused,
                    .stream = pointer(stream)};
  if (scales) args.scales = to_rows(*scales);
  if (routing) {
    const auto& [address, kind, topk, experts] = *routing;
    args.routing = {pointer(address), kind, topk, experts};
  }
  if (weights) args.weights = pointer<const float>(*weights);
  args.allocator = [&](Output what, std::int64_t rows, std::int64_t bytes) {
    const nb::gil_scoped_acquire held;
    return Buffer(Buffer(), pointer(nb::cast<Address>(allocate(what, rows, bytes))));
  };
  const nb::gil_scoped_release released;
  return self.dispatch(args).route;
}

void combine(Exchange& self, const RowsTuple& y, const Route& route, Address out, Address weights,
             std::optional<std::pair<Address, Address>> scalars, Address stream) {
  CombineArgs args{.y = to_rows(y),
                   .route = route,
                   .out = pointer(out),
                   .weights = pointer<const float>(weights),
                   .stream = pointer(stream)};
  if (scalars) args.scalars = {pointer<const float>(scalars->first), pointer<float>(scalars->second)};
  const nb::gil_scoped_release released;
  self.combine(args);
}

/// A tensor of bytes, made through DLPack. `cuda_index` is -1 on CPU.
nb::ndarray<nb::pytorch, std::uint8_t> allocate(Exchange& self, std::int64_t bytes, int cuda_index) {
  auto* buffer = new Buffer(self.allocate(bytes));
  const nb::capsule owner(buffer, [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return {buffer->get(),
          {static_cast<size_t>(bytes)},
          owner,
          {},
          nb::dtype<std::uint8_t>(),
          cuda_index < 0 ? nb::device::cpu::value : nb::device::cuda::value,
          std::max(cuda_index, 0)};
}

nb::dict stats(Exchange& self) {
  Stats totals;
  {
    const nb::gil_scoped_release released;
    totals = self.stats();
  }
  nb::dict result;
  result["dispatches"] = totals.dispatches;
  result["combines"] = totals.combines;
  result["host_waits"] = totals.host_waits;
  result["link_bytes"] = totals.link_bytes;
  return result;
}

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto errors = [] { return nb::module_::import_("ferry_ep._errors"); };
  try {
    std::rethrow_exception(thrown);
  } catch (const PeerError& error) {
    const nb::object raised = errors().attr("PeerError")(error.what(), error.ranks());
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  } catch (const Error& error) {
    PyErr_SetString(errors().attr("Error").ptr(), error.what());
  }
}

void define_enums(nb::module_& module) {
  nb::enum_<Type>(module, "Type")
      .value("BYTE", Type::kByte)
      .value("BFLOAT16", Type::kBFloat16)
      .value("FLOAT16", Type::kFloat16)
      .value("FLOAT32", Type::kFloat32);
  nb::enum_<Layout>(module, "Layout").value("EXPERT", Layout::kExpert).value("RANK", Layout::kRank);
  nb::enum_<Routing::Kind>(module, "RoutingKind")
      .value("INT32", Routing::Kind::kInt32)
      .value("INT64", Routing::Kind::kInt64)
      .value("MAP", Routing::Kind::kMap);
  nb::enum_<Output>(module, "Output", nb::is_arithmetic())
      .value("ROUTE", Output::kRoute)
      .value("COUNTS", Output::kCounts)
      .value("OVERFLOW", Output::kOverflow)
      .value("WEIGHTS", Output::kWeights)
      .value("TOPK_IDX", Output::kTopkIdx)
      .value("X", Output::kX)
      .value("SCALES", Output::kScales);
}

void define(nb::module_& module) {
  // An exchange may well be alive at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);
  define_enums(module);
  module.def("built_with_cuda", built_with_cuda);
  module.def("window_bytes_for", [](std::int64_t ranks, std::int64_t experts, std::int64_t hidden,
                                    std::int64_t topk, std::int64_t tokens) {
    return window_bytes_for({ranks, experts, hidden, topk, tokens});
  });

  const nb::class_<Route> route(module, "Route");
  nb::class_<Exchange>(module, "Exchange")
      .def("__init__", construct)
      .def("dispatch", dispatch, "x"_a, "scales"_a.none(), "routing"_a.none(), "weights"_a.none(), "layout"_a,
           "align"_a, "capacity"_a.none(), "route"_a.none(), "zero_unused"_a, "stream"_a, "allocate"_a)
      .def("combine", combine, "y"_a, "route"_a, "out"_a, "weights"_a, "scalars"_a.none(), "stream"_a)
      .def("allocate", allocate)
      .def("synchronize", &Exchange::synchronize, nb::call_guard<nb::gil_scoped_release>())
      .def("finish", &Exchange::finish, nb::call_guard<nb::gil_scoped_release>())
      .def("stats", stats)
      .def("window_bytes", &Exchange::window_bytes)
      .def("num_sms", &Exchange::num_sms);
}

}  // namespace
}  // namespace ferry

NB_MODULE(_native, module) { ferry::define(module); }
