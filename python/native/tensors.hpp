// Reads and allocates torch's tensors through their Python interface, so the module links to no torch.
#pragma once

#include "python_calls.hpp"

namespace ferry {

/// What calls use of tensors and storages.
struct TensorMethods {
  // These two references are never dropped, since this outlives the interpreter.
  nb::handle tensor_type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  nb::handle storage_type = nb::object(nb::module_::import_("torch").attr("UntypedStorage")).release();
  Method data_ptr{tensor_type, "data_ptr"};
  Method is_inference{tensor_type, "is_inference"};
  Method untyped_storage{tensor_type, "untyped_storage"};
  Method storage_data_ptr{storage_type, "data_ptr"};
  PyObject* handle_cell = PyUnicode_InternFromString("ferry_cell");  ///< See _handles.py.
  PyObject* nbytes = PyUnicode_InternFromString("nbytes");
  PyObject* version = PyUnicode_InternFromString("_version");
};

[[gnu::cold, gnu::noinline]] inline const TensorMethods* find_tensor_methods() { return new TensorMethods; }

inline const TensorMethods& tensor_methods() {
  // The GIL guards it. The lock of an initialiser could deadlock with the GIL, which an import may release.
  static const TensorMethods* methods = nullptr;
  if (methods == nullptr) methods = find_tensor_methods();
  return *methods;
}

inline bool is_tensor(nb::handle value) { return value.type().is(tensor_methods().tensor_type); }

/// Torch reads sizes with the same function, so its code is at hand.
inline void* to_pointer(nb::handle address) {
  const Py_ssize_t number = PyLong_AsSsize_t(address.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) nb::raise_python_error();
  return pointer(static_cast<Address>(number));
}

/// It is null for None.
template <class T = void>
T* data_of(nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return static_cast<T*>(to_pointer(tensor_methods().data_ptr(tensor)));
}

/// Torch's modes, and its streams and allocator on one device.
class TorchDevice {
 public:
  /// `cuda_index` is -1 on CPU.
  explicit TorchDevice(int cuda_index) : index_(nb::int_(cuda_index)) {
    const nb::object core = nb::module_::import_("torch").attr("_C");
    grad_enabled_ = Function(core.attr("is_grad_enabled"));
    dispatch_modes_ = Function(core.attr("_len_torch_dispatch_stack"));
    deterministic_ = Function(core.attr("_get_deterministic_algorithms"));
    empty_strided_ = Function(core.attr("_dynamo").attr("guards").attr(
        cuda_index < 0 ? "_empty_strided_cpu" : "_empty_strided_cuda"));
    if (cuda_index < 0) return;
    current_device_ = Function(core.attr("_cuda_getDevice"));
    current_stream_ = Function(core.attr("_cuda_getCurrentRawStream"));
  }

  bool grad_enabled() const { return grad_enabled_().is(Py_True); }
  bool in_dispatch_mode() const { return !dispatch_modes_().is(zero_); }

  /// It is null on CPU.
  Stream current_stream() const { return current_stream_ ? to_pointer(current_stream_(index_)) : nullptr; }

  /// Whether torch's dispatcher would add nothing to an allocation like this tensor: no subclass, no change
  /// of device, and no fill for deterministic mode.
  bool is_plain(nb::handle like) const {
    return is_tensor(like) && deterministic_().is(Py_False) &&
           (!current_device_ || current_device_().is(index_));
  }

  /// `form` is a tuple of the shape, the strides and the type. If `like` is `plain`, this allocates as
  /// Inductor's code does, below the dispatcher.
  nb::object empty_strided(nb::handle like, nb::handle form, bool plain) const {
    if (plain) return empty_strided_.apply(form);
    return like.attr("new_empty_strided")(item(form, 0), item(form, 1), "dtype"_a = item(form, 2));
  }

 private:
  // Python has one object for each small integer.
  nb::object index_;
  nb::object zero_ = nb::int_(0);
  Function grad_enabled_;
  Function dispatch_modes_;
  Function deterministic_;
  Function empty_strided_;
  Function current_device_;  ///< These two are empty on CPU.
  Function current_stream_;
};

}  // namespace ferry
