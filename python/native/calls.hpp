// Dispatch and combine for Python. A call's form is described once, and each call then brings only its
// tensors.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "ferry/exchange.hpp"

namespace ferry {

using Address = std::uintptr_t;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void define_calls(nanobind::module_& module, nanobind::class_<Exchange>& exchange);

}  // namespace ferry
