// Loads libhwloc, and keeps it from loading the GPU vendors' libraries.
#include "bootstrap/hwloc_library.hpp"

#include <dlfcn.h>

#include "bootstrap/extra_variables.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

constexpr const char* kLibraryName = "libhwloc.so.15";  // This is the name of every hwloc 2.x.

template <class Function>
void resolve(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) throw Error(concat(kLibraryName, " lacks ", name, "; install hwloc 2.1 or later"));
}

HwlocLibrary load() {
  void* library = dlopen(kLibraryName, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this message for each thread.
    throw Error(concat("cannot load hwloc (", dlerror(), "); install it (Debian: libhwloc15)"));
  }
  HwlocLibrary hwloc{};
  resolve(library, "hwloc_topology_init", hwloc.topology_init);
  resolve(library, "hwloc_topology_destroy", hwloc.topology_destroy);
  resolve(library, "hwloc_topology_set_components", hwloc.topology_set_components);
  resolve(library, "hwloc_topology_set_flags", hwloc.topology_set_flags);
  resolve(library, "hwloc_topology_set_type_filter", hwloc.topology_set_type_filter);
  resolve(library, "hwloc_topology_set_xmlbuffer", hwloc.topology_set_xmlbuffer);
  resolve(library, "hwloc_topology_load", hwloc.topology_load);
  resolve(library, "hwloc_get_obj_by_depth", hwloc.get_obj_by_depth);
  resolve(library, "hwloc_bitmap_next", hwloc.bitmap_next);
  return hwloc;
}

}  // namespace

const HwlocLibrary& HwlocLibrary::get() {
  static const HwlocLibrary hwloc = load();
  return hwloc;
}

HwlocLibrary::Tree HwlocLibrary::new_tree() const {
  hwloc_topology_t tree = nullptr;
  {
    // `hwloc_topology_init` opens every plugin, and with them the GPU vendors' libraries, unless the
    // environment points it elsewhere.
    const ExtraVariables no_plugins(ExtraVariables::Map{{"HWLOC_PLUGINS_PATH", "/dev/null"}});
    if (topology_init(&tree) != 0) throw Error("hwloc could not start");
  }
  // The GPU components may be built in, or already opened for MPI. "x86" moves the thread to each CPU in
  // turn. The "linux" component finds all that is needed. A name that this hwloc lacks fails harmlessly.
  for (const char* component : {"cuda", "nvml", "opencl", "gl", "rsmi", "levelzero", "x86"}) {
    topology_set_components(tree, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  return {tree, topology_destroy};
}

}  // namespace ferry
