// What the sources of the Python module share. module.cpp calls the function of each of the others.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "ferry/exchange.hpp"

namespace ferry {

namespace nb = nanobind;
using namespace nb::literals;

using Address = std::uintptr_t;
/// A class shows the garbage collector the Python objects that it holds by passing each to this.
using ReferenceVisitor = std::function<void(nb::handle)>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// `names` are in the order of the values, which start at 0.
template <class Enum, class... Options>
void define_enum(nb::module_& module, const char* name, std::initializer_list<const char*> names,
                 Options... options) {
  nb::enum_<Enum> bound(module, name, options...);
  for (int value = 0; const char* each : names) bound.value(each, static_cast<Enum>(value++));
}

void define_balancing(nb::module_& module, nb::class_<Exchange>& exchange);
void define_calls(nb::module_& module, nb::class_<Exchange>& exchange);
void define_doctor(nb::module_& module);
void define_estimates(nb::module_& module);
void define_segments(nb::module_& module);

}  // namespace ferry
