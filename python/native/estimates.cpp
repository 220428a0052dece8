// Binds the estimate for `ferry plan`, and the seeded routings that it shares with `ferry bench`.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "routings.hpp"
#include "runtime/estimate.hpp"

namespace ferry {
namespace {

using Ids = nb::ndarray<std::int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void construct_estimate(Estimate* self, int64_t ranks, int64_t num_experts, int64_t hidden, int64_t topk,
                        int64_t max_tokens, int64_t ranks_per_node, int64_t tokens, bool on_cpu,
                        bool host_staged, bool push, bool local_pass, Layout layout, Quantize quantize,
                        bool has_capacity, bool rank_partials) {
  const Sizing sizing{ranks, num_experts, hidden, topk, max_tokens};
  new (self) Estimate({sizing, ranks_per_node, tokens, on_cpu, host_staged, push, local_pass, layout,
                       quantize, has_capacity, rank_partials});
}

}  // namespace

void define_estimates(nb::module_& module) {
  define_enum<RoutingDistribution>(module, "RoutingDistribution",
                                   {"UNIFORM", "GROUP_LIMITED", "SKEWED", "ZIPF"});
  module.def("draw_routing", [](RoutingDistribution distribution, std::uint64_t model_seed,
                                std::uint64_t seed, int experts, const Ids& ids) {
    draw_routing(distribution, model_seed, seed, experts, static_cast<int>(ids.shape(1)),
                 {ids.data(), ids.size()});
  });

  nb::class_<Footprint>(module, "Footprint")
      .def_ro("window_bytes", &Footprint::window_bytes)
      .def_ro("host_bytes", &Footprint::host_bytes)
      .def_ro("registered_bytes", &Footprint::registered_bytes);
  nb::class_<RankTraffic>(module, "RankTraffic")
      .def_ro("link_bytes", &RankTraffic::link_bytes)
      .def_ro("link_in", &RankTraffic::link_in)
      .def_ro("link_out", &RankTraffic::link_out)
      .def_ro("net_bytes_sent", &RankTraffic::net_bytes_sent)
      .def_ro("net_bytes_received", &RankTraffic::net_bytes_received)
      .def_ro("credit_bytes", &RankTraffic::credit_bytes)
      .def_ro("messages", &RankTraffic::messages);
  nb::class_<CallTraffic>(module, "CallTraffic")
      .def_ro("low_latency", &CallTraffic::low_latency)
      .def_ro("ranks", &CallTraffic::ranks);
  nb::class_<Estimate>(module, "Estimate")
      .def("__init__", construct_estimate, "ranks"_a, "num_experts"_a, "hidden"_a, "topk"_a, "max_tokens"_a,
           "ranks_per_node"_a, "tokens"_a, "on_cpu"_a, "host_staged"_a, "push"_a, "local_pass"_a, "layout"_a,
           "quantize"_a, "has_capacity"_a, "rank_partials"_a)
      .def("route",
           [](Estimate& self, int source, const Ids& ids) {
             self.route(source, {ids.data(), ids.size()});
           })
      .def("footprints", &Estimate::footprints)
      .def("members",
           [](const Estimate& self) {
             std::vector<std::vector<int>> all(self.nodes().count());
             for (int node = 0; node < self.nodes().count(); ++node) all[node] = self.nodes().members(node);
             return all;
           })
      .def("dispatch", &Estimate::dispatch)
      .def("combine", &Estimate::combine);
}

}  // namespace ferry
