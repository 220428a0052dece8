// A wrapper of NVRTC, which is loaded at run time. It needs no GPU, and building it needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "backend/cuda/jit/compile_options.hpp"
#include "backend/cuda/jit/kernel_source.hpp"
#include "bootstrap/dynamic_library.hpp"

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

  Symbol find(const char* name) const { return find_symbol(library_, name, "NVRTC"); }
  void check(int code, const char* action) const;
  std::string first_error(Program* program) const;

  void* library_;
  std::pair<int, int> version_;

  const char* (*error_string_)(int) = find("nvrtcGetErrorString");
  int (*create_)(Program**, const char*, const char*, int, const char* const*,
                 const char* const*) = find("nvrtcCreateProgram");
  int (*destroy_)(Program**) = find("nvrtcDestroyProgram");
  int (*add_name_)(Program*, const char*) = find("nvrtcAddNameExpression");
  int (*compile_)(Program*, int, const char* const*) = find("nvrtcCompileProgram");
  int (*log_size_)(Program*, std::size_t*) = find("nvrtcGetProgramLogSize");
  int (*log_)(Program*, char*) = find("nvrtcGetProgramLog");
  int (*lowered_name_)(Program*, const char*, const char**) = find("nvrtcGetLoweredName");
  int (*cubin_size_)(Program*, std::size_t*) = find("nvrtcGetCUBINSize");
  int (*cubin_)(Program*, char*) = find("nvrtcGetCUBIN");
};

}  // namespace ferry
