#include "net/plugins/nixl/library.hpp"

#include <algorithm>
#include <cstdlib>

#include "bootstrap/signal_guard.hpp"

namespace ferry::nixl {
namespace {

/// NIXL promises no stable C API, and its symbols would not show a changed signature.
void check_version(const std::filesystem::path& path) {
  const std::string version = wheel_version(path);
  if (version.empty() || version.starts_with("1.")) return;
  throw Error(concat(path.string(), " is NIXL ", version, ", and Ferry needs 1.x"));
}

Library open_library(const std::filesystem::path& path) {
  // Check before loading, because once it is loaded, its libraries would replace those of the next candidate.
  check_version(path);
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
  link_map* binary = nullptr;
  const std::filesystem::path loaded = dlinfo(handle, RTLD_DI_LINKMAP, &binary) == 0 ? binary->l_name : path;
  check_version(loaded);
  return {handle, loaded};
}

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

Library Library::load(const std::vector<std::filesystem::path>& candidates) {
  const SignalGuard guard;
  // The wheel's UCX has its own libnl, and its EFA module links the system's too. Loaded by that module, the
  // system's would bind to the wheel's, and crash the process as it exits. It need not be installed.
  dlopen("libnl-route-3.so.200", RTLD_NOW | RTLD_LOCAL);
  std::string causes;
  for (const auto& path : candidates) {
    try {
      return open_library(path);
    } catch (const Error& error) {
      causes += concat(causes.empty() ? "" : "; ", error.what());
    }
  }
  throw Error(concat("NIXL cannot be loaded (", causes,
                     "); pip install 'ferry-ep[nixl]', or add the folder of ", kLibraryName,
                     " to LD_LIBRARY_PATH"));
}

const Library& Library::get() {
  // The table is never destroyed, because a rail's thread may outlive `main`.
  static const Library& nixl = *new Library(load(candidates(SearchPaths::of_this_process())));
  return nixl;
}

SearchPaths SearchPaths::of_this_process() {
  SearchPaths where{folder_of(&package_folders)};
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
