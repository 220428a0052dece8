// Finds the launch of an earlier call of the same form. _launch_cache.py decides what is added.
#pragma once

#include <bit>
#include <unordered_map>

#include "launch.hpp"

namespace ferry {

class LaunchCache {
 public:
  /// If the call's form is known, this passes its launch and the call to `kStart`, and returns the result.
  /// Otherwise it returns None. `route` is that of a combine or of a repeated dispatch, and else None.
  template <auto kStart>
  nb::object start(nb::handle settings, nb::handle tensors, nb::handle route) {
    const std::shared_ptr<const Form> form = find(settings, tensors);
    if (form == nullptr) return nb::none();
    // A named tuple has the layout of a plain one.
    const nb::handle model = form->call;
    PyTypeObject* type = Py_TYPE(model.ptr());
    nb::object call = owned(type->tp_alloc(type, static_cast<Py_ssize_t>(length(model))));
    for (size_t field = 0; field < length(model); ++field) {
      nb::handle value = item(model, field);
      if (field == 0 && !route.is_none()) value = route;
      if (field > 0 && field <= length(tensors)) value = item(tensors, field - 1);
      PyTuple_SET_ITEM(call.ptr(), field, value.inc_ref().ptr());
    }
    nb::object result = kStart(form->launch, std::move(call));
    ++started_;
    return result;
  }

  /// `accepts` takes those of a call's tensors that are not None, and says whether they have this form.
  /// `call` has all fields but the tensors, and a route only if it makes a new one. Nothing is added if a
  /// setting could change and still be found, as a number in a tensor could.
  void insert(const nb::tuple& settings, const nb::tuple& tensors, nb::callable accepts,
              nb::handle_t<PreparedLaunch> launch, nb::tuple call) {
    const std::optional<size_t> hash = hash_of(settings, tensors);
    if (!hash) return;
    forms_[*hash].push_back(std::make_shared<const Form>(Form{
        settings, given_among(tensors), Function(std::move(accepts)), nb::borrow(launch), std::move(call)}));
    ++size_;
  }

  size_t size() const { return size_; }
  /// How many calls it has ever started.
  size_t started() const { return started_; }
  void clear() {
    size_ = 0;
    latest_.reset();
    std::exchange(forms_, {});
  }

  void visit_references(const ReferenceVisitor& visit) const {
    for (const auto& [hash, forms] : forms_) {
      for (const auto& form : forms) {
        visit(form->launch);
        visit(form->call);
      }
    }
  }

 private:
  static constexpr int kMaxDepth = 2;  ///< The settings are a tuple, and may hold others.

  struct Form {
    nb::object settings;
    std::uint32_t given;  ///< A bit for each tensor that is not None.
    Function accepts;
    nb::object launch;
    nb::object call;

    /// `present` are the tensors that are not None. This runs no Python code.
    bool matches(nb::handle its_settings, std::uint32_t its_given, nb::handle present) const {
      return given == its_given && same(settings, its_settings) && accepts.apply(present).is(Py_True);
    }
  };

  static std::uint32_t given_among(nb::handle tensors) {
    std::uint32_t bits = 0;
    for (size_t i = 0; i < length(tensors); ++i) bits |= item(tensors, i).is_none() ? 0 : 1U << i;
    return bits;
  }

  /// Returns false unless `value` is None, a bool, an int, a string, or tuples of those up to `kDepth` deep.
  template <int kDepth = kMaxDepth>
  static bool add_to_hash(nb::handle value, size_t& hash) {
    PyObject* object = value.ptr();
    if constexpr (kDepth > 0) {
      if (PyTuple_Check(object)) {
        for (size_t i = 0; i < length(value); ++i) {
          if (!add_to_hash<kDepth - 1>(item(value, i), hash)) return false;
        }
        return true;
      }
    }
    const bool hashed = PyLong_CheckExact(object) || PyUnicode_CheckExact(object);
    hash = hash * 1'000'003 + (hashed ? PyObject_Hash(object) : reinterpret_cast<std::intptr_t>(object));
    return hashed || object == Py_None || PyBool_Check(object);
  }

  /// The size of the first tensor tells most forms of equal settings apart.
  static std::optional<size_t> hash_of(nb::handle settings, nb::handle tensors) {
    size_t hash = 0;
    if (length(tensors) == 0 || !add_to_hash(settings, hash)) return std::nullopt;
    const nb::object bytes = nb::steal(PyObject_GetAttr(item(tensors, 0).ptr(), tensor_methods().nbytes));
    if (bytes.is_valid()) return add_to_hash(bytes, hash) ? std::optional(hash) : std::nullopt;
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();  // The checks will say what is wrong.
    return std::nullopt;
  }

  /// The types tell 1 from True, which are equal but do not pass the same checks.
  template <int kDepth = kMaxDepth>
  static bool same(nb::handle first, nb::handle second) {
    if (first.is(second)) return true;
    if (!first.type().is(second.type())) return false;
    if constexpr (kDepth > 0) {
      if (PyTuple_Check(first.ptr())) {
        if (length(first) != length(second)) return false;
        for (size_t i = 0; i < length(first); ++i) {
          if (!same<kDepth - 1>(item(first, i), item(second, i))) return false;
        }
        return true;
      }
    }
    return first.equal(second);
  }

  /// The result is shared, because another thread may clear the cache while the call runs.
  std::shared_ptr<const Form> find(nb::handle settings, nb::handle tensors) {
    const std::uint32_t given = given_among(tensors);
    const nb::object present = owned(PyTuple_New(std::popcount(given)));
    for (size_t i = 0, next = 0; i < length(tensors); ++i) {
      if ((given >> i & 1) != 0) PyTuple_SET_ITEM(present.ptr(), next++, item(tensors, i).inc_ref().ptr());
    }
    // The layers of a model pass one form after each other, which then needs no hash.
    if (latest_ != nullptr && latest_->matches(settings, given, present)) return latest_;
    return look_up(settings, tensors, present);
  }

  [[gnu::noinline]] std::shared_ptr<const Form> look_up(nb::handle settings, nb::handle tensors,
                                                        nb::handle present) {
    const std::optional<size_t> hash = hash_of(settings, tensors);
    const auto found = hash ? forms_.find(*hash) : forms_.end();
    if (found == forms_.end()) return nullptr;
    // Nothing in this loop runs Python code, so the cache cannot change under it.
    for (const auto& form : found->second) {
      if (form->matches(settings, given_among(tensors), present)) return latest_ = form;
    }
    return nullptr;
  }

  std::shared_ptr<const Form> latest_;  ///< One of `forms_`, or null.
  std::unordered_map<size_t, std::vector<std::shared_ptr<const Form>>> forms_;
  size_t size_ = 0;
  size_t started_ = 0;
};

}  // namespace ferry
