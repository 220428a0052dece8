// What to ask of NVRTC for a key.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/jit/kernel_key.hpp"

namespace ferry {

struct CompileOptions {
  std::string file;
  std::string kernel;  ///< The template and its arguments, in C++.
  std::vector<std::string> options;

  /// All of it, on one line.
  std::string describe() const;
};

/// `architecture` is 90 for SM90.
CompileOptions compile_options_for(const KernelKey& key, int architecture);

}  // namespace ferry
