// What the `ferry` command asks of the library beside an exchange's calls.
#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

inline void define_inspection(nanobind::module_& /*module*/) {}

}  // namespace ferry
