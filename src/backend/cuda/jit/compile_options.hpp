// Turns a kernel's key into the file, template arguments and options that NVRTC compiles.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/jit/kernel_key.hpp"

namespace ferry {

struct CompileOptions {
  std::string file;
  std::string kernel;  ///< The kernel template and its arguments, as C++ text.
  std::vector<std::string> options;

  /// Returns all the fields on one line.
  std::string describe() const;
};

/// `architecture` is 90 for SM90.
CompileOptions compile_options_for(const KernelKey& key, int architecture);

}  // namespace ferry
