// What the `ferry` command asks of the library beside an exchange's calls.
#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

/// The settings, and what this host has.
void define_doctor(nanobind::module_& module);
/// Seeded routings, and what an exchange would do with them.
void define_estimates(nanobind::module_& module);

inline void define_inspection(nanobind::module_& module) {
  define_doctor(module);
  define_estimates(module);
}

}  // namespace ferry
