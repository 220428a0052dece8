// The results of DeepEP's low-latency calls, for compat/deep_ep/_low_latency.py. From cold caches, putting
// them together in Python would take a fifth of a call's time on the host.
#pragma once

#include "launch.hpp"

namespace ferry {

/// Takes the last entry of a list that has a `refill` method. `list.pop` would also resize its memory.
inline nb::object take_last(nb::handle supply) {
  if (!supply.is_valid() || !PyList_Check(supply.ptr())) throw nb::type_error("the launch has no supply");
  const Py_ssize_t size = PyList_GET_SIZE(supply.ptr());
  if (size == 0) return call_method(supply, "refill");
  nb::object last = nb::steal(PyList_GET_ITEM(supply.ptr(), size - 1));
  Py_SET_SIZE(supply.ptr(), size - 1);
  return last;
}

/// Starts a new dispatch with a capacity, or a combine, and returns what DeepEP would.
///
/// The launch's `supply` has the objects that do not depend on the call: for a combine an event, and for a
/// dispatch a tuple of an event, a handle and the handle's blank route. The hook is the `PendingCall` itself.
inline nb::object start_for_deep_ep(nb::handle launch, nb::object call) {
  const PreparedLaunch& form = *nb::inst_ptr<PreparedLaunch>(launch);
  const nb::object supplied = take_last(form.supply);
  const nb::object pending_object = PreparedLaunch::queue(launch, std::move(call));
  PendingCall& pending = *nb::inst_ptr<PendingCall>(pending_object);
  pending.leave_out_result();
  const nb::handle hook = form.split ? nb::handle(pending_object) : nb::handle(Py_None);
  if (!pending.is_dispatch()) return tuple_of(pending.sums(), supplied, hook);
  pending.fill_route(item(supplied, 2));
  const nb::handle x = pending.output(Output::kX);
  const nb::handle scales = pending.output(Output::kScales);
  const nb::object rows = scales.is_none() ? nb::borrow(x) : tuple_of(x, scales);
  return tuple_of(rows, pending.output(Output::kCounts), item(supplied, 1), item(supplied, 0), hook);
}

}  // namespace ferry
