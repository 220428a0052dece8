// Reads and allocates torch's tensors through their Python interface, so the module links to no torch.
//
// A decode call runs from cold caches, where its time on the host follows the amount of distinct code that it
// touches. So these functions take the shortest way through Python and torch.
#pragma once

#include "bindings.hpp"

namespace ferry {

/// The attributes that every call looks up.
struct AttributeNames {
  PyObject* backend = PyUnicode_InternFromString("backend");
  PyObject* data_ptr = PyUnicode_InternFromString("data_ptr");
  PyObject* handle_value = PyUnicode_InternFromString("ferry_value");  ///< See _handles.py.
  PyObject* is_inference = PyUnicode_InternFromString("is_inference");
  PyObject* nbytes = PyUnicode_InternFromString("nbytes");
  PyObject* plan = PyUnicode_InternFromString("_plan");
  PyObject* shape = PyUnicode_InternFromString("shape");
  PyObject* untyped_storage = PyUnicode_InternFromString("untyped_storage");
  PyObject* version = PyUnicode_InternFromString("_version");
};

inline const AttributeNames& attribute_names() {
  static const AttributeNames kNames;
  return kNames;
}

/// Takes a new reference from Python's C API, or throws the error that a null stands for.
inline nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object attribute(nb::handle object, PyObject* name) {
  return owned(PyObject_GetAttr(object.ptr(), name));
}

inline nb::object call_method(nb::handle object, PyObject* name) {
  return owned(PyObject_CallMethodNoArgs(object.ptr(), name));
}

template <class... Objects>
nb::object call_function(nb::handle function, const Objects&... arguments) {
  const std::array<PyObject*, sizeof...(Objects)> pointers{arguments.ptr()...};
  return owned(PyObject_Vectorcall(function.ptr(), pointers.data(), pointers.size(), nullptr));
}

/// The tuple keeps it alive.
inline nb::handle item(nb::handle tuple, size_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
inline size_t length(nb::handle tuple) { return PyTuple_GET_SIZE(tuple.ptr()); }

inline void* to_pointer(nb::handle address) {
  void* result = PyLong_AsVoidPtr(address.ptr());
  if (result == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return result;
}

/// Of a tensor or a storage. It is null for None.
template <class T = void>
T* data_of(nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return static_cast<T*>(to_pointer(call_method(tensor, attribute_names().data_ptr)));
}

/// Makes instances of a dataclass without running its `__init__`, which only sets the fields.
class RecordType {
 public:
  explicit RecordType(nb::object type) : type_(std::move(type)), fields_(type_.attr("__match_args__")) {}

  nb::object make(std::initializer_list<nb::handle> values) const {
    if (values.size() != length(fields_)) {
      throw std::logic_error("a dataclass has other fields than expected");
    }
    auto* type = reinterpret_cast<PyTypeObject*>(type_.ptr());
    nb::object record = owned(type->tp_new(type, no_arguments_.ptr(), nullptr));
    for (size_t field = 0; const nb::handle value : values) {
      nb::setattr(record, item(fields_, field++), value);
    }
    return record;
  }

 private:
  nb::object type_;
  nb::object fields_;
  nb::tuple no_arguments_;
};

/// Torch's streams and allocator on one device.
class TorchDevice {
 public:
  /// `cuda_index` is -1 on CPU.
  explicit TorchDevice(int cuda_index) : index_(nb::int_(cuda_index)) {
    const nb::object torch = nb::module_::import_("torch");
    const nb::object core = torch.attr("_C");
    tensor_type_ = torch.attr("Tensor");
    deterministic_ = core.attr("_get_deterministic_algorithms");
    empty_strided_ = core.attr("_dynamo").attr("guards").attr(cuda_index < 0 ? "_empty_strided_cpu"
                                                                             : "_empty_strided_cuda");
    if (cuda_index < 0) return;
    current_device_ = core.attr("_cuda_getDevice");
    current_stream_ = core.attr("_cuda_getCurrentRawStream");
  }

  /// It is null on CPU.
  Stream current_stream() const {
    return current_stream_.is_valid() ? to_pointer(call_function(current_stream_, index_)) : nullptr;
  }

  bool is_tensor(nb::handle value) const { return value.type().is(tensor_type_); }

  /// Whether torch's dispatcher would add nothing to an allocation like this tensor: no subclass, no change
  /// of device, and no fill for deterministic mode.
  bool is_plain(nb::handle like) const {
    return is_tensor(like) && call_function(deterministic_).is(Py_False) &&
           (!current_device_.is_valid() || call_function(current_device_).is(index_));
  }

  /// `form` is a tuple of the shape, the strides and the type. If `like` is `plain`, this allocates as
  /// Inductor's code does, below the dispatcher.
  nb::object empty_strided(nb::handle like, nb::handle form, bool plain) const {
    if (plain) return owned(PyObject_Call(empty_strided_.ptr(), form.ptr(), nullptr));
    return like.attr("new_empty_strided")(item(form, 0), item(form, 1), "dtype"_a = item(form, 2));
  }

 private:
  nb::object index_;  ///< Python has one object for each small integer.
  nb::object tensor_type_;
  nb::object deterministic_;
  nb::object empty_strided_;
  nb::object current_device_;  ///< These two are null on CPU.
  nb::object current_stream_;
};

}  // namespace ferry
