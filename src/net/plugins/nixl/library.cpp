// Loads NIXL with `dlopen`, checks its version, and resolves its functions.
#include "net/plugins/nixl/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include "bootstrap/signal_guard.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"
#include "net/plugins/nixl/search.hpp"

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
  Library nixl{};
  link_map* binary = nullptr;
  nixl.path = dlinfo(handle, RTLD_DI_LINKMAP, &binary) == 0 ? binary->l_name : path;
  check_version(nixl.path);

  const auto bind = [&]<class Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(handle, concat("nixl_capi_", name).c_str()));
    if (function == nullptr) throw Error(concat(nixl.path.string(), " lacks nixl_capi_", name));
  };
  bind("create_configured_agent", nixl.create_configured_agent);
  bind("destroy_agent", nixl.destroy_agent);
  bind("get_local_md", nixl.get_local_md);
  bind("load_remote_md", nixl.load_remote_md);
  bind("get_available_plugins", nixl.get_available_plugins);
  bind("string_list_size", nixl.string_list_size);
  bind("string_list_get", nixl.string_list_get);
  bind("destroy_string_list", nixl.destroy_string_list);
  bind("get_plugin_params", nixl.get_plugin_params);
  bind("mem_list_size", nixl.mem_list_size);
  bind("mem_list_get", nixl.mem_list_get);
  bind("destroy_mem_list", nixl.destroy_mem_list);
  bind("params_add", nixl.params_add);
  bind("destroy_params", nixl.destroy_params);
  bind("create_backend", nixl.create_backend);
  bind("destroy_backend", nixl.destroy_backend);
  bind("create_reg_dlist", nixl.create_reg_dlist);
  bind("reg_dlist_add_desc", nixl.reg_dlist_add_desc);
  bind("destroy_reg_dlist", nixl.destroy_reg_dlist);
  bind("register_mem", nixl.register_mem);
  bind("create_opt_args", nixl.create_opt_args);
  bind("opt_args_set_has_notif", nixl.opt_args_set_has_notif);
  bind("opt_args_set_notif_msg", nixl.opt_args_set_notif_msg);
  bind("destroy_opt_args", nixl.destroy_opt_args);
  bind("create_xfer_dlist", nixl.create_xfer_dlist);
  bind("xfer_dlist_add_desc", nixl.xfer_dlist_add_desc);
  bind("destroy_xfer_dlist", nixl.destroy_xfer_dlist);
  bind("create_xfer_req", nixl.create_xfer_req);
  bind("post_xfer_req", nixl.post_xfer_req);
  bind("get_xfer_status", nixl.get_xfer_status);
  bind("release_xfer_req", nixl.release_xfer_req);
  bind("destroy_xfer_req", nixl.destroy_xfer_req);
  bind("gen_notif", nixl.gen_notif);
  bind("get_notifs", nixl.get_notifs);
  bind("create_notif_map", nixl.create_notif_map);
  bind("notif_map_size", nixl.notif_map_size);
  bind("notif_map_get_agent_at", nixl.notif_map_get_agent_at);
  bind("notif_map_get_notifs_size", nixl.notif_map_get_notifs_size);
  bind("notif_map_get_notif", nixl.notif_map_get_notif);
  bind("notif_map_clear", nixl.notif_map_clear);
  bind("destroy_notif_map", nixl.destroy_notif_map);
  return nixl;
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

}  // namespace ferry::nixl
