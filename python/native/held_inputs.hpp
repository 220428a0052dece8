// Keeps the storages of a call's arguments until its receive half, in which a large batch travels, and
// notices if they have changed by then.
#pragma once

#include <nanobind/stl/string.h>

#include "common/text.hpp"
#include "tensors.hpp"

namespace ferry {

class HeldInput {
 public:
  /// `field` is the tensor's position in its call. With `watch`, writing to it is an error too.
  HeldInput(size_t field, nb::handle tensor, bool watch)
      : field_(field),
        tensor_(nb::borrow(tensor)),
        storage_(tensor_methods().untyped_storage(tensor)),
        storage_address_(storage_address()) {
    // An inference tensor counts no writes.
    if (!watch || tensor_methods().is_inference(tensor).is(Py_True)) return;
    version_ = version();
    address_ = data_of(tensor);
  }

  nb::handle tensor() const { return tensor_; }
  nb::handle storage() const { return storage_; }

  /// Runs before the receive half, so that no peer gets what was changed.
  void check_unchanged(nb::handle call) const {
    if (storage_address() != storage_address_ || (version_.is_valid() && !version().equal(version_))) {
      check_change(call);
    }
  }

 private:
  const void* storage_address() const { return to_pointer(tensor_methods().storage_data_ptr(storage_)); }
  nb::object version() const { return nb::getattr(tensor_, tensor_methods().version); }

  /// Throws unless the change leaves the call's values as they were.
  [[gnu::cold, gnu::noinline]] void check_change(nb::handle call) const {
    static constexpr const char* kRemedy = "To go on, call exclude with no ranks on all ranks";
    if (storage_address() != storage_address_ && nb::cast<std::int64_t>(tensor_.attr("numel")()) > 0) {
      throw Error(concat("the storage of ", name_in(call),
                         " was resized between the halves of a call, so its values are gone; free it only "
                         "after receive(). ",
                         kRemedy));
    }
    if (!version_.is_valid() || version().equal(version_)) return;
    // A slice also counts the writes to the rest of its base. A tensor that was only pointed at other memory
    // has left the old values as they were.
    const nb::object base = tensor_.attr("_base");
    if ((base.is_none() || base.attr("nbytes").equal(tensor_.attr("nbytes"))) &&
        data_of(tensor_) == address_) {
      throw Error(
          concat(name_in(call),
                 " was written between the halves of a call, which could send the new values; write to "
                 "it only after receive(), or pass a copy. ",
                 kRemedy));
    }
  }

  std::string name_in(nb::handle call) const {
    const auto name = nb::cast<std::string>(call.attr("_fields")[field_]);
    return name == "routing" ? "topk_idx" : name;
  }

  size_t field_;
  nb::object tensor_;
  nb::object storage_;
  const void* storage_address_;
  nb::object version_;  ///< Null unless writes are watched.
  const void* address_ = nullptr;
};

}  // namespace ferry
