// Finds the places where NIXL may be installed, in pip's wheels or on the system.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace ferry::nixl {

inline constexpr const char* kLibraryName = "libnixl_capi.so";

struct SearchPaths {
  std::filesystem::path plugin_folder;
  std::vector<std::filesystem::path> loaded{};  ///< The process's libraries.
  std::filesystem::path virtual_env{};

  static SearchPaths of_this_process();
};

/// Returns the paths to pass to `dlopen`, the best first. A process can hold only one NIXL, so one that is
/// loaded is the only candidate.
std::vector<std::filesystem::path> candidates(const SearchPaths& where);

/// Returns a version such as "1.5.2". NIXL cannot be asked for it, so it is empty unless `library` came from
/// a wheel. `library` may also be a folder beside the wheel's libraries.
std::string wheel_version(const std::filesystem::path& library);

}  // namespace ferry::nixl
