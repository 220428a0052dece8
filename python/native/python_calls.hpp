// The shortest ways between C++ and Python.
//
// A decode call runs from cold caches, where its time on the host follows the amount of distinct code that it
// touches. So these look a name up once, and then go around the interpreter's general code.
#pragma once

#include <array>
#include <bit>
#include <utility>

#include "bindings.hpp"

// It needs Python.h before it.
#include <structmember.h>

namespace ferry {

/// Takes a new reference from Python's C API, or throws the error that a null stands for.
inline nb::object owned(PyObject* result) {
  if (result == nullptr) nb::raise_python_error();
  return nb::steal(result);
}

/// The tuple keeps it alive.
inline nb::handle item(nb::handle tuple, size_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
inline size_t length(nb::handle tuple) { return PyTuple_GET_SIZE(tuple.ptr()); }

/// As `nb::make_tuple` for Python objects, without its conversions.
template <class... Items>
nb::object tuple_of(const Items&... items) {
  nb::object tuple = owned(PyTuple_New(sizeof...(Items)));
  Py_ssize_t next = 0;
  for (const nb::handle each : {nb::handle(items)...}) {
    PyTuple_SET_ITEM(tuple.ptr(), next++, each.inc_ref().ptr());
  }
  return tuple;
}

/// For what a call seldom needs of Python. It keeps that code away from the code that every call runs.
template <class... Arguments>
[[gnu::cold, gnu::noinline]] nb::object call_method(nb::handle object, const char* name,
                                                    const Arguments&... arguments) {
  return object.attr(name)(arguments...);
}

/// Any callable. If it is written in C, and takes its arguments as they are given, it is called directly.
class Function {
 public:
  Function() = default;
  explicit Function(nb::object callable) : callable_(std::move(callable)) {
    if (!PyCFunction_CheckExact(callable_.ptr())) return;
    code_ = PyCFunction_GET_FUNCTION(callable_.ptr());
    self_ = PyCFunction_GET_SELF(callable_.ptr());
    flags_ = PyCFunction_GET_FLAGS(callable_.ptr());
  }

  explicit operator bool() const { return callable_.is_valid(); }

  nb::object operator()() const {
    return owned(flags_ == METH_NOARGS ? code_(self_, nullptr) : PyObject_CallNoArgs(callable_.ptr()));
  }
  nb::object operator()(nb::handle argument) const {
    return owned(flags_ == METH_O ? code_(self_, argument.ptr())
                                  : PyObject_CallOneArg(callable_.ptr(), argument.ptr()));
  }
  /// `arguments` is a tuple.
  nb::object apply(nb::handle arguments) const {
    if (flags_ == METH_VARARGS) return owned(code_(self_, arguments.ptr()));
    if (flags_ == METH_FASTCALL) {
      using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
      return owned(std::bit_cast<FastCall>(code_)(self_, PySequence_Fast_ITEMS(arguments.ptr()),
                                                  PyTuple_GET_SIZE(arguments.ptr())));
    }
    if (flags_ != (METH_VARARGS | METH_KEYWORDS)) {
      return owned(PyObject_Call(callable_.ptr(), arguments.ptr(), nullptr));
    }
    return owned(std::bit_cast<PyCFunctionWithKeywords>(code_)(self_, arguments.ptr(), nullptr));
  }

 private:
  nb::object callable_;
  PyCFunction code_ = nullptr;
  PyObject* self_ = nullptr;
  int flags_ = 0;
};

/// A method without arguments, of any object. If `type` has it in C, it is called directly for that type.
class Method {
 public:
  /// `type` must outlive this.
  Method(nb::handle type, const char* name) : name_(PyUnicode_InternFromString(name)) {
    const nb::object method = type.attr(name);
    if (!Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) return;
    const PyMethodDef& definition = *reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
    if (definition.ml_flags != METH_NOARGS) return;
    type_ = type;
    code_ = definition.ml_meth;
  }

  nb::object operator()(nb::handle self) const {
    return owned(self.type().is(type_) ? code_(self.ptr(), nullptr)
                                       : PyObject_CallMethodNoArgs(self.ptr(), name_));
  }

 private:
  nb::handle type_;
  PyCFunction code_ = nullptr;
  PyObject* name_;
};

/// A Python class with `kFields` slots, whose `__init__` only sets them. They count in the order of
/// `__slots__`.
template <size_t kFields>
class RecordType {
 public:
  explicit RecordType(nb::object type) : type_(std::move(type)), names_(type_.attr("__slots__")) {
    if (nb::len(names_) != kFields) throw std::logic_error("a class has other slots than expected");
    for (size_t field = 0; field < kFields; ++field) {
      const nb::object slot = type_.attr(item(names_, field));
      if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type)) throw std::logic_error("a class hides a slot");
      offsets_[field] =
          static_cast<int>(reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset);
    }
  }

  nb::object make(const std::array<nb::handle, kFields>& values) const {
    nb::object record = owned(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type_.ptr()), 0));
    for (size_t field = 0; field < kFields; ++field) slot(record, field) = values[field].inc_ref().ptr();
    return record;
  }

  // These two also take an object of another class, and then use its attribute.

  nb::object get(nb::handle record, size_t field) const {
    if (record.type().is(type_) && slot(record, field) != nullptr) return nb::borrow(slot(record, field));
    return nb::getattr(record, item(names_, field));
  }
  void set(nb::handle record, size_t field, nb::handle value) const {
    if (!record.type().is(type_)) return nb::setattr(record, item(names_, field), value);
    Py_XDECREF(std::exchange(slot(record, field), value.inc_ref().ptr()));
  }

 private:
  PyObject*& slot(nb::handle record, size_t field) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<std::byte*>(record.ptr()) + offsets_[field]);
  }

  nb::object type_;
  nb::tuple names_;
  std::array<int, kFields> offsets_{};
};

/// Sets Python's error from the exception that is being handled, as nanobind does for its own functions.
[[gnu::cold, gnu::noinline]] inline void raise_current_exception() {
  const nb::object rethrow =
      nb::cpp_function([error = std::current_exception()] { std::rethrow_exception(error); });
  Py_XDECREF(PyObject_CallNoArgs(rethrow.ptr()));
}

/// The frame of a function that Python calls without nanobind. `body` returns an `nb::object`.
template <class Body>
PyObject* for_python(const Body& body) {
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    raise_current_exception();
    return nullptr;
  }
}

}  // namespace ferry
