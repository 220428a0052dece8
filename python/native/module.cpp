// The C++ API for Python, with tensors as addresses, so that nothing here depends on torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "block.hpp"
#include "inspection.hpp"
#include "runtime/impl.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferry {
namespace {

/// The benchmark also needs what the public class hides.
using Impl = Exchange::Impl;
using Address = std::uintptr_t;
/// Address, count, columns, type, stride in bytes.
using RowsTuple = std::tuple<Address, std::int64_t, std::int64_t, Type, std::int64_t>;
/// Address, kind, topk, experts, layout, align, capacity.
using RoutingTuple = std::tuple<Address, Routing::Kind, std::int64_t, std::int64_t, Layout, std::int64_t,
                                std::optional<std::int64_t>>;

/// Address, kind, topk, and the address of the scratch memory.
using GivenIdsTuple = std::tuple<Address, Routing::Kind, std::int64_t, Address>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Rows to_rows(const RowsTuple& rows) {
  const auto& [address, count, columns, type, stride] = rows;
  return {pointer(address), count, columns, type, stride};
}

/// `all_gather` must outlive the result.
Group to_group(int rank, int size, const nb::callable& all_gather) {
  return {rank, size, [&](const std::string& mine) {
            const nb::gil_scoped_acquire held;
            std::vector<std::string> all;
            for (const nb::handle part : all_gather(nb::bytes(mine.data(), mine.size()))) {
              const auto bytes = nb::cast<nb::bytes>(part);
              all.emplace_back(bytes.c_str(), bytes.size());
            }
            return all;
          }};
}

std::shared_ptr<Impl> construct(int rank, int size, const nb::callable& all_gather, Config config) {
  config.on_wait = [] {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  const nb::gil_scoped_release released;
  return {new Impl(to_group(rank, size, all_gather), config), Impl::dispose};
}

double plain_write_rate(Impl& self, int rank, int size, const nb::callable& all_gather, std::int64_t bytes) {
  const nb::gil_scoped_release released;
  return self.net_context()->plain_write_rate(to_group(rank, size, all_gather), bytes);
}

/// `allocate` returns the address of a tensor, and keeps the tensor alive. The caller keeps it and `block`
/// alive until the call is received, as the library copies and drops its allocator without the GIL.
Allocator to_allocator(nb::handle allocate, Block* block) {
  return [allocate, block](Output what, std::int64_t rows, std::int64_t bytes) {
    if (const auto packed = block != nullptr ? block->take(what, bytes) : std::nullopt) {
      return Buffer(Buffer(), pointer(*packed));
    }
    const nb::gil_scoped_acquire held;
    return Buffer(Buffer(), pointer(nb::cast<Address>(allocate(what, rows, bytes))));
  };
}

void describe_dispatch(DispatchArgs* self, const RowsTuple& x, const std::optional<RowsTuple>& scales,
                       Quantize quantize, Address global_scale, ScaleLayout scale_layout,
                       const std::variant<Route, RoutingTuple>& how, std::optional<Address> weights,
                       bool zero_unused, bool sources, Address wait_ns, int num_sms, Address stream,
                       bool drop, bool counted, const std::string& agreed, Address expected_ranks,
                       nb::handle allocate, Block* block) {
  DispatchArgs& args = *new (self) DispatchArgs{.x = to_rows(x),
                                                .quantize = quantize,
                                                .global_scale = pointer<const float>(global_scale),
                                                .scale_layout = scale_layout,
                                                .zero_unused = zero_unused,
                                                .sources = sources,
                                                .wait_ns = pointer<std::int64_t>(wait_ns),
                                                .num_sms = num_sms,
                                                .stream = pointer(stream),
                                                .drop = drop,
                                                .counted = counted,
                                                .agreed = agreed,
                                                .expected_ranks = pointer(expected_ranks)};
  if (scales) args.scales = to_rows(*scales);
  if (const auto* routing = std::get_if<RoutingTuple>(&how)) {
    const auto& [address, kind, topk, experts, layout, align, capacity] = *routing;
    args.routing = {pointer(address), kind, topk, experts};
    args.layout = layout;
    args.align = align;
    args.capacity = capacity;
  } else {
    args.route = std::get<Route>(how);
  }
  if (weights) args.weights = pointer<const float>(*weights);
  args.allocator = to_allocator(allocate, block);
}

/// The same call on other memory, of the same forms.
DispatchArgs dispatch_again(DispatchArgs args, Address x, Address routing, Address stream,
                            nb::handle allocate, Block* block) {
  args.x.data = pointer(x);
  args.routing.data = pointer(routing);
  args.stream = pointer(stream);
  args.allocator = to_allocator(allocate, block);
  return args;
}

void describe_combine(CombineArgs* self, const RowsTuple& y, const Route& route, Address out, Address weights,
                      std::optional<std::tuple<Address, Address, bool>> scalars,
                      std::optional<std::tuple<Address, std::int64_t, std::int64_t>> ready,
                      bool rank_partials, int num_sms, Summation summation, Address topk_weights,
                      std::pair<Address, Address> biases, Address wait_ns, Address stream,
                      const std::optional<GivenIdsTuple>& choices,
                      std::optional<std::pair<Address, bool>> copy, bool flag) {
  CombineArgs& args = *new (self) CombineArgs{.y = to_rows(y),
                                              .route = route,
                                              .out = pointer(out),
                                              .weights = pointer<const float>(weights),
                                              .stream = pointer(stream),
                                              .rank_partials = rank_partials,
                                              .num_sms = num_sms,
                                              .summation = summation,
                                              .topk_weights = pointer<const float>(topk_weights),
                                              .biases = {pointer(biases.first), pointer(biases.second)},
                                              .wait_ns = pointer<std::int64_t>(wait_ns),
                                              .flag = flag};
  if (scalars) {
    const auto& [from, to, summed] = *scalars;
    args.scalars = {pointer<const float>(from), pointer<float>(to), summed};
  }
  // The value of an unsigned signal wraps.
  if (ready) {
    const auto& [signals, value, block_rows] = *ready;
    args.ready = {pointer<const std::int32_t>(signals), static_cast<std::int32_t>(value), block_rows};
  }
  if (choices) {
    const auto& [ids, kind, topk, scratch] = *choices;
    args.given_ids = {{pointer(ids), kind, topk}, pointer<float>(scratch)};
  }
  if (copy) args.copy = {pointer(copy->first), copy->second};
}

CombineArgs combine_again(CombineArgs args, Address y, Address out, Address topk_weights, Address ids,
                          Address scratch, Address copy, const Route& route, Address stream) {
  args.y.data = pointer(y);
  args.out = pointer(out);
  args.topk_weights = pointer<const float>(topk_weights);
  if (args.given_ids) {
    args.given_ids->ids.data = pointer(ids);
    args.given_ids->scratch = pointer<float>(scratch);
  }
  if (args.copy) args.copy->rows = pointer(copy);
  args.route = route;
  args.stream = pointer(stream);
  return args;
}

void dispatch_layout(Impl& self, Address ids, Routing::Kind kind, std::int64_t tokens, std::int64_t topk,
                     std::int64_t experts, int ranks, int group_ranks, Address counts, Address map,
                     Address stream) {
  self.dispatch_layout({pointer(ids), kind, topk, experts}, tokens, ranks, group_ranks,
                       pointer<std::int32_t>(counts), pointer<std::byte>(map), pointer(stream));
}

/// A tensor of bytes, made through DLPack. `cuda_index` is -1 on CPU.
nb::ndarray<nb::pytorch, std::uint8_t> to_tensor(Buffer memory, std::int64_t bytes, int cuda_index) {
  auto* buffer = new Buffer(std::move(memory));
  const nb::capsule owner(buffer, [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return {buffer->get(),
          {static_cast<size_t>(bytes)},
          owner,
          {},
          nb::dtype<std::uint8_t>(),
          cuda_index < 0 ? nb::device::cpu::value : nb::device::cuda::value,
          std::max(cuda_index, 0)};
}

auto allocate(Impl& self, std::int64_t bytes, int cuda_index, Address stream) {
  Buffer memory;
  {
    const nb::gil_scoped_release released;
    memory = self.allocate(bytes, pointer(stream));
  }
  return to_tensor(std::move(memory), bytes, cuda_index);
}

nb::dict stats(Impl& self) {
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
  result["net_bytes_sent"] = totals.net_bytes_sent;
  result["net_writes"] = totals.net_writes;
  result["wait_ns"] = totals.wait_ns;
  result["expert_rows"] = totals.expert_rows;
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
  nb::enum_<Layout>(module, "Layout")
      .value("EXPERT", Layout::kExpert)
      .value("RANK", Layout::kRank)
      .value("MASKED", Layout::kMasked);
  nb::enum_<Quantize>(module, "Quantize")
      .value("NONE", Quantize::kNone)
      .value("FP8", Quantize::kFp8)
      .value("FP8_POW2", Quantize::kFp8Pow2)
      .value("MXFP8", Quantize::kMxFp8)
      .value("NVFP4", Quantize::kNvFp4)
      .value("NVFP4_POW2", Quantize::kNvFp4Pow2);
  nb::enum_<ScaleLayout>(module, "ScaleLayout")
      .value("ROW", ScaleLayout::kRow)
      .value("COLUMN", ScaleLayout::kColumn)
      .value("PACKED", ScaleLayout::kPacked)
      .value("TILED", ScaleLayout::kTiled);
  nb::enum_<Summation>(module, "Summation")
      .value("BY_RANK", Summation::kByRank)
      .value("BY_COLUMN", Summation::kByColumn)
      .value("ONCE", Summation::kOnce)
      .value("FLAT", Summation::kFlat);
  nb::enum_<Routing::Kind>(module, "RoutingKind")
      .value("INT32", Routing::Kind::kInt32)
      .value("INT64", Routing::Kind::kInt64)
      .value("MAP", Routing::Kind::kMap);
  nb::enum_<Output>(module, "Output", nb::is_arithmetic())
      .value("ROUTE", Output::kRoute)
      .value("COUNTS", Output::kCounts)
      .value("OVERFLOW", Output::kOverflow)
      .value("SOURCE_COUNTS", Output::kSourceCounts)
      .value("SOURCE_RANGES", Output::kSourceRanges)
      .value("WEIGHTS", Output::kWeights)
      .value("TOPK_IDX", Output::kTopkIdx)
      .value("SOURCE_TOKENS", Output::kSourceTokens)
      .value("SOURCE_COLUMNS", Output::kSourceColumns)
      .value("X", Output::kX)
      .value("SCALES", Output::kScales);
}

nb::class_<Impl> define_calls(nb::module_& module) {
  const nb::class_<Route> route(module, "Route");
  nb::class_<Dispatched>(module, "Dispatched")
      .def_ro("unexpected", &Dispatched::unexpected)
      .def_prop_ro("route", [](const Dispatched& got) { return got.route; });
  const nb::class_<Pending<Dispatched>> pending_dispatch(module, "PendingDispatch");
  const nb::class_<Pending<void>> pending_combine(module, "PendingCombine");
  nb::class_<Block>(module, "Block")
      .def(nb::init<Address, std::int64_t, std::optional<Block::Given>>(), "address"_a, "size"_a,
           "given"_a = nb::none())
      .def("needed_bytes", &Block::needed_bytes)
      .def("spot_of", &Block::spot_of);
  nb::class_<DispatchArgs>(module, "DispatchArgs")
      .def("__init__", describe_dispatch, "x"_a, "scales"_a.none(), "quantize"_a, "global_scale"_a,
           "scale_layout"_a, "how"_a, "weights"_a.none(), "zero_unused"_a, "sources"_a, "wait_ns"_a,
           "num_sms"_a, "stream"_a, "drop"_a, "counted"_a, "agreed"_a, "expected_ranks"_a, "allocate"_a,
           "block"_a.none())
      .def("again", dispatch_again);
  nb::class_<CombineArgs>(module, "CombineArgs")
      .def("__init__", describe_combine, "y"_a, "route"_a, "out"_a, "weights"_a, "scalars"_a.none(),
           "ready"_a.none(), "rank_partials"_a, "num_sms"_a, "summation"_a, "topk_weights"_a, "biases"_a,
           "wait_ns"_a, "stream"_a, "choices"_a.none(), "copy"_a.none(), "flag"_a)
      .def("again", combine_again);

  // A thread that holds the exchange's lock may need the GIL, to allocate.
  const nb::call_guard<nb::gil_scoped_release> released;
  return nb::class_<Impl>(module, "Exchange")
      .def("run", &Impl::dispatch, released)
      .def("reads_late", nb::overload_cast<const DispatchArgs&, std::int64_t>(&Impl::reads_late), released)
      .def("reads_late", nb::overload_cast<const CombineArgs&, std::int64_t>(&Impl::reads_late), released)
      .def("run", &Impl::combine, released)
      .def("send", nb::overload_cast<const DispatchArgs&>(&Impl::send), released)
      .def("send", nb::overload_cast<const CombineArgs&>(&Impl::send), released)
      .def(
          "receive",
          [](Impl& self, const Pending<Dispatched>& pending, Address stream) {
            return self.receive(pending, pointer(stream));
          },
          released)
      .def(
          "receive",
          [](Impl& self, const Pending<void>& pending, Address stream) {
            self.receive(pending, pointer(stream));
          },
          released);
}

void define(nb::module_& module) {
  // An exchange may well be alive at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);
  define_enums(module);
  define_inspection(module);
  module.def("built_with_cuda", built_with_cuda);
  module.def("default_timeout", default_timeout);
  module.def("window_bytes_for", [](std::int64_t ranks, std::int64_t experts, std::int64_t hidden,
                                    std::int64_t topk, std::int64_t tokens) {
    return window_bytes_for({ranks, experts, hidden, topk, tokens});
  });
  module.def("message_bytes_for", [](std::int64_t ranks, std::int64_t experts, std::int64_t hidden,
                                     std::int64_t topk, std::int64_t tokens) {
    return message_bytes_for({ranks, experts, hidden, topk, tokens});
  });
  nb::class_<Config>(module, "Config")
      .def(nb::init<>())
      .def_rw("device", &Config::device)
      .def_rw("window_bytes", &Config::window_bytes)
      .def_rw("direct_bytes", &Config::direct_bytes)
      .def_rw("num_sms", &Config::num_sms)
      .def_rw("timeout_seconds", &Config::timeout_seconds)
      .def_rw("transport", &Config::transport)
      .def_rw("ranks_per_node", &Config::ranks_per_node)
      .def_rw("message_bytes", &Config::message_bytes)
      .def_rw("auto_exclude", &Config::auto_exclude);

  const nb::call_guard<nb::gil_scoped_release> released;
  define_calls(module)
      .def(nb::new_(&construct))
      .def("dispatch_layout", dispatch_layout, released)
      .def("allocate", allocate)
      .def("allocate_on_cpu",
           [](Impl& self, std::int64_t bytes) { return to_tensor(self.allocate_output(bytes), bytes, -1); })
      .def("synchronize", &Impl::synchronize, released)
      .def("finish", &Impl::finish, released)
      .def("abandon", &Impl::abandon)
      .def("exclude", &Impl::exclude, released)
      .def("include", &Impl::include, released)
      .def("excluded", &Impl::excluded, released)
      .def("set_masked", &Impl::set_masked, released)
      .def("masked", &Impl::masked, released)
      .def("apply_masks", &Impl::apply_masks, released)
      .def(
          "skip_silent_ranks",
          [](Impl& self, Address flags) { self.skip_silent_ranks(pointer<bool>(flags)); }, released)
      .def("skipped", &Impl::skipped, released)
      .def("in_minority", &Impl::in_minority)
      // It keeps the GIL, since a daemon thread that takes it back as Python exits aborts the process.
      .def("awaited", &Impl::awaited)
      .def("next_epoch", &Impl::next_epoch, released)
      .def("captured", &Impl::captured)
      .def("flag_heard", &Impl::flag_heard, released)
      .def_prop_rw(
          "step", [](Impl& self) { return self.step().get(); },
          [](Impl& self, std::int64_t step) { self.step().set(step); })
      .def("release", &Impl::release, released)
      .def("resume", &Impl::resume, released)
      .def("status",
           [](Impl& self, int cuda_index) {
             return to_tensor(self.status(), sizeof(std::int32_t), cuda_index);
           })
      .def("stats", stats)
      .def("window_bytes", &Impl::window_bytes)
      .def("num_sms", &Impl::num_sms)
      .def("most_default_sms", [](Impl& self) { return self.connection().max_default_sms; })
      .def("cycles_per_ns", [](Impl& self) { return self.connection().cycles_per_ns; })
      .def("nodes", &Impl::nodes)
      .def("network",
           [](Impl& self) { return self.net_context() != nullptr ? self.net_context()->describe() : ""; })
      .def("plain_write_rate", plain_write_rate);
}

}  // namespace
}  // namespace ferry

NB_MODULE(_native, module) { ferry::define(module); }
