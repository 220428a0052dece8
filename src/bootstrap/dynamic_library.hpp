// Looks up functions in libraries that are loaded at run time, so that Ferry links none of them.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {

/// The address of a function. It takes the type of the pointer that it initialises.
struct Symbol {
  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address);
  }

  void* address;
};

/// `owner` names the library in the error, which ends with `remedy`.
inline Symbol find_symbol(void* library, const std::string& name, std::string_view owner,
                          std::string_view remedy = "") {
  void* address = dlsym(library, name.c_str());
  if (address == nullptr) throw Error(concat(owner, " lacks ", name, remedy));
  return {address};
}

/// The folder of the binary that holds this function. It is empty in a statically linked program.
template <class Function>
std::filesystem::path folder_of(Function* function) {
  Dl_info info{};
  link_map* binary = nullptr;
  void* address = reinterpret_cast<void*>(function);
  if (dladdr1(address, &info, reinterpret_cast<void**>(&binary), RTLD_DL_LINKMAP) == 0) return {};
  // The main program has no name here, and the one that `dladdr` gives it is only `argv[0]`.
  std::error_code ignored;
  if (*binary->l_name == '\0') return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  return std::filesystem::absolute(binary->l_name).parent_path();
}

}  // namespace ferry
