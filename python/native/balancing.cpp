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

/// `call` is a `PieceMapCall`.
void map_pieces(Exchange& self, const nb::tuple& call, std::int64_t slots_per_rank, nb::handle map,
                nb::handle checksum, Address stream) {
  const auto number = [&](const char* name) { return nb::cast<std::int64_t>(call.attr(name)); };
  const PieceMapArgs args{.slot_experts = data_of<std::int32_t>(call.attr("slot_experts")),
                          .slots_per_rank = slots_per_rank,
                          .first_slot = number("first_slot"),
                          .own_slots = number("own_slots"),
                          .first_expert = number("first_expert"),
                          .experts = number("experts"),
                          .local_experts = data_of<std::int64_t>(call.attr("local_experts")),
                          .pieces = number("pieces"),
                          .map = data_of(map),
                          .checksum = data_of<std::uint32_t>(checksum),
                          .num_sms = nb::cast<int>(call.attr("num_sms")),
                          .stream = pointer(stream)};
  const nb::gil_scoped_release released;
  self.map_pieces(args);
}

}  // namespace

void define_balancing(nb::module_& module, nb::class_<Exchange>& exchange) {
  nb::class_<Balancing>(module, "Balancing")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t>())
      .def("slots", balanced_slots);
  exchange.def("enable_balancing", &Exchange::enable_balancing, nb::call_guard<nb::gil_scoped_release>());
  exchange.def("balance", balance);
  exchange.def("map_pieces", map_pieces);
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
