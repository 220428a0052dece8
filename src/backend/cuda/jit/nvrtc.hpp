// A wrapper of NVRTC, which is loaded at run time. It needs no GPU, and building it needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "backend/cuda/jit/compile_options.hpp"
#include "backend/cuda/jit/kernel_source.hpp"

namespace ferry {

class Nvrtc {
 public:
  /// Loads the newest NVRTC up to this major version of CUDA, and never unloads it. Throws an `Error` if
  /// there is none.
  explicit Nvrtc(int newest_major);

  /// Returns a text such as "13.0".
  std::string version() const;

  /// Returns the kernel's symbol, a null byte, and the cubin. Throws an `Error` with the compiler's first
  /// error.
  std::string compile(const CompileOptions& compile_options, std::span<const SourceFile> files) const;

 private:
  struct Program;

  void load_builtins() const;
  void check(int code, const char* action) const;
  std::string first_error(Program* program) const;

  int major_ = 0;
  int minor_ = 0;

  const char* (*error_string_)(int) = nullptr;
  int (*create_)(Program**, const char*, const char*, int, const char* const*, const char* const*) = nullptr;
  int (*destroy_)(Program**) = nullptr;
  int (*add_name_)(Program*, const char*) = nullptr;
  int (*compile_)(Program*, int, const char* const*) = nullptr;
  int (*log_size_)(Program*, std::size_t*) = nullptr;
  int (*log_)(Program*, char*) = nullptr;
  int (*lowered_name_)(Program*, const char*, const char**) = nullptr;
  int (*cubin_size_)(Program*, std::size_t*) = nullptr;
  int (*cubin_)(Program*, char*) = nullptr;
};

}  // namespace ferry
