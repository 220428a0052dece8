// Tensors that stand for started calls, as only tensors can pass through a compiled graph. See _handles.py.
#pragma once

#include <vector>

#include "tensors.hpp"

namespace ferry {

struct Handle {
  nb::object tensor;
  nb::object cell;  ///< The tensor's storage holds it, and it holds the value.

  /// Returns null if the tensor was copied.
  static nb::object value_of(nb::handle tensor) {
    const TensorMethods& methods = tensor_methods();
    const nb::object cell = nb::getattr(methods.untyped_storage(tensor), methods.handle_cell, nb::none());
    return PyCell_Check(cell.ptr()) ? nb::borrow(PyCell_GET(cell.ptr())) : nb::object();
  }
};

/// Makes handles in batches, because from cold caches the first of a batch costs as much as ten others.
class Handles {
 public:
  Handle wrap(nb::handle value) {
    if (unused_.empty()) add_batch();
    Handle handle = std::move(unused_.back());
    unused_.pop_back();
    PyCell_Set(handle.cell.ptr(), value.ptr());
    return handle;
  }

  /// Keeps a handle whose value has no further use for a later call, unless something else refers to it.
  void give_back(Handle handle) {
    if (Py_REFCNT(handle.tensor.ptr()) > 1) return;
    PyCell_Set(handle.cell.ptr(), nullptr);
    unused_.push_back(std::move(handle));
  }

 private:
  static constexpr int kBatch = 32;

  [[gnu::cold, gnu::noinline]] void add_batch() {
    const nb::object batch = nb::module_::import_("ferry_ep._handles").attr("make_empty")(kBatch);
    for (const nb::handle each : batch) unused_.push_back({each[0], each[1]});
  }

  std::vector<Handle> unused_;
};

}  // namespace ferry
