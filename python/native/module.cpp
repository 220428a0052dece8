// The C++ API for Python, without a dependence on torch. calls.cpp has dispatch and combine.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "runtime/terms.hpp"

namespace ferry {
namespace {

template <class Call>
auto without_gil(Call call) {
  const nb::gil_scoped_release released;
  return call();
}

Group to_group(int rank, int size, nb::callable all_gather) {
  // The library copies and drops a group without the GIL.
  const std::shared_ptr<nb::callable> shared(new nb::callable(std::move(all_gather)),
                                             [](nb::callable* callable) {
                                               const nb::gil_scoped_acquire held;
                                               delete callable;
                                             });
  return {rank, size, [shared](const std::string& mine) {
            const nb::gil_scoped_acquire held;
            std::vector<std::string> all;
            for (const nb::handle part : (*shared)(nb::bytes(mine.data(), mine.size()))) {
              const auto bytes = nb::cast<nb::bytes>(part);
              all.emplace_back(bytes.c_str(), bytes.size());
            }
            return all;
          }};
}

void check_signals() {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

std::unique_ptr<Exchange> construct(int rank, int size, const nb::callable& all_gather, Config config) {
  const Group group = to_group(rank, size, all_gather);
  config.on_wait = check_signals;
  const nb::gil_scoped_release released;
  return std::make_unique<Exchange>(group, config);
}

std::unique_ptr<Exchange> join_group(const std::string& ticket, const std::string& device, bool wait,
                                     std::optional<double> wait_seconds) {
  return std::make_unique<Exchange>(Exchange::join(ticket, {device, wait, wait_seconds, check_signals}));
}

double plain_write_rate(Exchange& self, int rank, int size, const nb::callable& all_gather,
                        std::int64_t bytes) {
  const Group group = to_group(rank, size, all_gather);
  const nb::gil_scoped_release released;
  return self.plain_write_rate(group, bytes);
}

std::vector<LinkCosts> measure_link(Exchange& self, int rank, int size, const nb::callable& all_gather) {
  const Group group = to_group(rank, size, all_gather);
  const nb::gil_scoped_release released;
  return self.measure_link(group);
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

auto allocate(Exchange& self, std::int64_t bytes, int cuda_index, Address stream) {
  return to_tensor(without_gil([&] { return self.allocate(bytes, pointer(stream)); }), bytes, cuda_index);
}

nb::dict stats(Exchange& self) {
  const Stats totals = without_gil([&] { return self.stats(); });
  nb::dict result;
  result["dispatches"] = totals.dispatches;
  result["combines"] = totals.combines;
  result["host_waits"] = totals.host_waits;
  result["fallbacks"] = totals.fallbacks;
  result["local_pass_ns"] = totals.local_pass_ns;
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
  define_enum<Type>(module, "Type", {"BYTE", "BFLOAT16", "FLOAT16", "FLOAT32"});
  define_enum<Layout>(module, "Layout", {"EXPERT", "RANK", "MASKED"});
  define_enum<Quantize>(module, "Quantize", {"NONE", "FP8", "FP8_POW2", "MXFP8", "NVFP4", "NVFP4_POW2"});
  define_enum<ScaleLayout>(module, "ScaleLayout", {"ROW", "COLUMN", "PACKED", "TILED"});
  define_enum<Summation>(module, "Summation", {"BY_RANK", "BY_COLUMN", "ONCE", "FLAT"});
  define_enum<Routing::Kind>(module, "RoutingKind", {"INT32", "INT64", "MAP"});
  define_enum<Output>(module, "Output",
                      {"ROUTE", "COUNTS", "OVERFLOW", "SOURCE_COUNTS", "SOURCE_RANGES", "WEIGHTS", "TOPK_IDX",
                       "SOURCE_TOKENS", "SOURCE_COLUMNS", "X", "SCALES"},
                      nb::is_arithmetic());
}

void define(nb::module_& module) {
  // An exchange may well be alive at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);
  define_enums(module);
  define_doctor(module);
  define_estimates(module);
  define_segments(module);
  module.def("built_with_cuda", built_with_cuda);
  module.def("default_timeout", default_timeout);
  module.def("most_terms", most_terms);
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
      .def_rw("auto_exclude", &Config::auto_exclude)
      .def_rw("grow", &Config::grow)
      .def_rw("max_ranks", &Config::max_ranks)
      .def_rw("large_batches", &Config::large_batches)
      .def("size_low_latency", [](Config& self, std::int64_t ranks, std::int64_t experts, std::int64_t hidden,
                                  std::int64_t topk, std::int64_t tokens, bool round_once) {
        self.low_latency = Sizing{ranks, experts, hidden, topk, tokens};
        self.low_latency_round_once = round_once;
      });
  nb::class_<Invitation>(module, "Invitation")
      .def_ro("rank", &Invitation::rank)
      .def_ro("config", &Invitation::config)
      .def_ro("note", &Invitation::note);
  module.def("read_ticket", read_ticket);
  nb::class_<Info>(module, "Info")
      .def_ro("max_default_sms", &Info::max_default_sms)
      .def_ro("cycles_per_ns", &Info::cycles_per_ns)
      .def_ro("network", &Info::network);
  nb::class_<LinkCosts>(module, "LinkCosts")
      .def_ro("target", &LinkCosts::target)
      .def_ro("load_ns", &LinkCosts::load_ns)
      .def_ro("idle_fence_ns", &LinkCosts::idle_fence_ns)
      .def_ro("fence_ns", &LinkCosts::fence_ns)
      .def_ro("read_rate", &LinkCosts::read_rate)
      .def_ro("write_rate", &LinkCosts::write_rate)
      .def_ro("verified", &LinkCosts::verified);

  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Exchange> exchange(module, "Exchange");
  define_calls(module, exchange);
  define_balancing(module, exchange);
  exchange.def(nb::new_(&construct))
      .def_static("join", join_group, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), released)
      .def("allocate", allocate)
      .def("direct_memory", &Exchange::direct_memory, released)
      .def("allocate_on_cpu",
           [](Exchange& self, std::int64_t bytes) {
             return to_tensor(self.allocate_output(bytes), bytes, -1);
           })
      .def("synchronize", &Exchange::synchronize, released)
      .def("finish", &Exchange::finish, released)
      .def("abandon", &Exchange::abandon)
      .def("announce_exit", &Exchange::announce_exit)
      .def("exclude", &Exchange::exclude, released)
      .def("include", &Exchange::include, nb::arg(), nb::arg() = false, released)
      .def("excluded", &Exchange::excluded, released)
      .def("invite", &Exchange::invite, released)
      .def("joining", &Exchange::joining)
      .def("set_remedy", &Exchange::set_remedy, released)
      .def("set_masked", &Exchange::set_masked, released)
      .def("masked", &Exchange::masked, released)
      .def("apply_masks", &Exchange::apply_masks, released)
      .def(
          "skip_silent_ranks",
          [](Exchange& self, Address flags) { self.skip_silent_ranks(pointer<bool>(flags)); }, released)
      .def("skipped", &Exchange::skipped, released)
      .def("in_minority", &Exchange::in_minority)
      // It keeps the GIL, since a daemon thread that takes it back as Python exits aborts the process.
      .def("failed", &Exchange::failed)
      .def("awaited", &Exchange::awaited)
      .def("call_count", &Exchange::call_count, released)
      .def("captured", &Exchange::captured)
      .def("flag_heard", &Exchange::flag_heard, released)
      .def_prop_rw("step", &Exchange::step, &Exchange::set_step)
      .def("release", &Exchange::release, released)
      .def("resume", &Exchange::resume, released)
      .def("status",
           [](Exchange& self, int cuda_index) {
             return to_tensor(self.status_buffer(), sizeof(std::int32_t), cuda_index);
           })
      .def("stats", stats)
      .def("window_bytes", &Exchange::window_bytes)
      .def("num_sms", &Exchange::num_sms)
      .def("nodes", &Exchange::nodes)
      .def("info", &Exchange::info)
      .def("measure_link", measure_link)
      .def("plain_write_rate", plain_write_rate);
}

}  // namespace
}  // namespace ferry

NB_MODULE(_native, module) { ferry::define(module); }
