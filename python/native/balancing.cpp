// Binds balancing, and its estimate for `ferry plan` and `ferry bench`.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "runtime/balance_estimate.hpp"

namespace ferry {
namespace {

using IdsToBalance = nb::ndarray<std::int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

/// `args` describes the `DispatchCall` in `call`.
void balance(Exchange& self, DispatchArgs args, const nb::tuple& call, nb::handle routing,
             nb::handle slot_experts, nb::handle expert_rows, Address stream) {
  add_inputs(args, call);
  args.stream = pointer(stream);
  const BalanceOutputs outputs{.routing = data_of(routing),
                               .slot_experts = data_of<std::int32_t>(slot_experts),
                               .expert_rows = data_of<std::int32_t>(expert_rows)};
  const nb::gil_scoped_release released;
  self.balance(args, outputs);
}

}  // namespace

void define_balancing(nb::module_& module, nb::class_<Exchange>& exchange) {
  nb::class_<Balancing>(module, "Balancing")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t>())
      .def("slots", balanced_slots);
  exchange.def("enable_balancing", &Exchange::enable_balancing, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("balance", balance);
  nb::class_<BalanceEstimate>(module, "BalanceEstimate")
      .def(nb::init<const Balancing&, std::vector<std::int32_t>, std::int64_t, std::int64_t>())
      .def("count",
           [](BalanceEstimate& self, int source, const IdsToBalance& ids) {
             self.count(source, {ids.data(), ids.size()});
           })
      .def("assign",
           [](BalanceEstimate& self, int source, const IdsToBalance& ids) {
             self.assign(source, {ids.data(), ids.size()});
           })
      .def("slot_experts", &BalanceEstimate::slot_experts);
}

}  // namespace ferry
