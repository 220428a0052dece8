// Searches the loaded libraries and the Python package folders for NIXL.
#include "net/plugins/nixl/search.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>

#include "common/text.hpp"

namespace ferry::nixl {
namespace {

using Paths = std::vector<std::filesystem::path>;

constexpr std::string_view kWheelFolderEnd = ".mesonpy.libs";

void add_once(Paths& paths, const std::filesystem::path& path) {
  if (std::ranges::find(paths, path) == paths.end()) paths.push_back(path);
}

/// Ferry's own folder comes first. An editable install lies in no such folder, but torch's libraries do.
Paths package_folders(const SearchPaths& where) {
  Paths folders{where.plugin_folder.parent_path()};
  for (const auto& library : where.loaded) {
    std::filesystem::path folder;
    for (const auto& part : library) {
      folder /= part;
      if (part == "site-packages" || part == "dist-packages") add_once(folders, folder);
    }
  }
  if (where.virtual_env.empty()) return folders;
  std::error_code ignored;
  for (const auto& python : std::filesystem::directory_iterator(where.virtual_env / "lib", ignored)) {
    add_once(folders, python.path() / "site-packages");
  }
  return folders;
}

}  // namespace

SearchPaths SearchPaths::of_this_process() {
  SearchPaths where;
  if (Dl_info own{}; dladdr(reinterpret_cast<void*>(&wheel_version), &own) != 0) {
    where.plugin_folder = std::filesystem::absolute(own.dli_fname).parent_path();
  }
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* paths) {
        static_cast<Paths*>(paths)->push_back(std::filesystem::path(info->dlpi_name).lexically_normal());
        return 0;
      },
      &where.loaded);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): Ferry sets no variable.
  if (const char* folder = std::getenv("VIRTUAL_ENV")) where.virtual_env = folder;
  return where;
}

Paths candidates(const SearchPaths& where) {
  const auto loaded = [&](const char* name) {
    return std::ranges::find_if(where.loaded, [&](const auto& path) { return path.filename() == name; });
  };
  if (const auto core = loaded("libnixl.so"); core != where.loaded.end()) {
    return {core->parent_path() / kLibraryName};
  }

  // Some back ends link the CUDA runtime. Where none is loaded, the older one suits more drivers.
  const int first = loaded("libcudart.so.13") != where.loaded.end() ? 13 : 12;
  const Paths folders = package_folders(where);
  Paths found;
  for (const int cuda : {first, 12 + 13 - first}) {
    for (const auto& folder : folders) {
      const auto path = folder / concat(".nixl_cu", cuda, kWheelFolderEnd) / kLibraryName;
      if (std::error_code ignored; std::filesystem::exists(path, ignored)) add_once(found, path);
    }
  }
  found.emplace_back(kLibraryName);
  return found;
}

std::string wheel_version(const std::filesystem::path& library) {
  const std::string folder = library.parent_path().filename();
  if (!folder.starts_with('.') || !folder.ends_with(kWheelFolderEnd)) return "";
  const std::string start = folder.substr(1, folder.size() - 1 - kWheelFolderEnd.size()) + '-';
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::directory_iterator(library.parent_path().parent_path(), ignored)) {
    const std::string stem = entry.path().stem();
    if (entry.path().extension() == ".dist-info" && stem.starts_with(start)) return stem.substr(start.size());
  }
  return "";
}

}  // namespace ferry::nixl
