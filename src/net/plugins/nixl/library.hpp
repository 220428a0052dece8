// Finds NIXL, in pip's wheels or on the system, and loads it. The wheels hold no headers, so the part of its
// C API that Ferry calls is declared here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "bootstrap/dynamic_library.hpp"

namespace ferry::nixl {

/// Errors are negative, and say no more than that: NIXL prints the cause.
using Status = int;
inline constexpr Status kDone = 0;
inline constexpr Status kInProgress = 1;

/// Greater values are kinds of storage.
enum class Memory : int { kHost, kGpu };
inline constexpr int kWriteOperation = 1;

struct AgentConfig {
  bool progress_thread = false;
  bool listen_thread = false;
  int listen_port = 0;  ///< Later releases read 16 bits of it.
  int thread_sync = 0;  ///< 0 turns NIXL's own locking off.
  unsigned workers = 1;
  std::uint64_t progress_delay_us = 0;
  std::uint64_t listen_delay_us = 100'000;
  bool telemetry = false;
};

struct RawAgent;
struct RawBackend;
struct RawMemories;
struct RawNotifications;
struct RawOptions;
struct RawParams;
struct RawRanges;
struct RawRegions;
struct RawRequest;
struct RawStrings;

struct Library {
  Symbol find(const char* name) const {
    return find_symbol(handle, concat("nixl_capi_", name), path.string());
  }

  void* handle;
  std::filesystem::path path;

  Status (*create_configured_agent)(const char* name, const AgentConfig*,
                                    RawAgent**) = find("create_configured_agent");
  Status (*destroy_agent)(RawAgent*) = find("destroy_agent");
  Status (*get_local_md)(RawAgent*, void** allocated, std::size_t* bytes) = find("get_local_md");
  Status (*load_remote_md)(RawAgent*, const void*, std::size_t bytes,
                           char** allocated_name) = find("load_remote_md");

  Status (*get_available_plugins)(RawAgent*, RawStrings**) = find("get_available_plugins");
  Status (*string_list_size)(RawStrings*, std::size_t*) = find("string_list_size");
  Status (*string_list_get)(RawStrings*, std::size_t index, const char**) = find("string_list_get");
  Status (*destroy_string_list)(RawStrings*) = find("destroy_string_list");
  Status (*get_plugin_params)(RawAgent*, const char* backend, RawMemories**,
                              RawParams**) = find("get_plugin_params");
  Status (*mem_list_size)(RawMemories*, std::size_t*) = find("mem_list_size");
  Status (*mem_list_get)(RawMemories*, std::size_t index, Memory*) = find("mem_list_get");
  Status (*destroy_mem_list)(RawMemories*) = find("destroy_mem_list");
  Status (*params_add)(RawParams*, const char* key, const char* value) = find("params_add");
  Status (*destroy_params)(RawParams*) = find("destroy_params");
  Status (*create_backend)(RawAgent*, const char* backend, RawParams*, RawBackend**) = find("create_backend");
  Status (*destroy_backend)(RawBackend*) = find("destroy_backend");

  Status (*create_reg_dlist)(Memory, RawRegions**) = find("create_reg_dlist");
  Status (*reg_dlist_add_desc)(RawRegions*, std::uintptr_t, std::size_t bytes, std::uint64_t device,
                               const void* extra, std::size_t extra_bytes) = find("reg_dlist_add_desc");
  Status (*destroy_reg_dlist)(RawRegions*) = find("destroy_reg_dlist");
  Status (*register_mem)(RawAgent*, RawRegions*, RawOptions*) = find("register_mem");

  Status (*create_opt_args)(RawOptions**) = find("create_opt_args");
  Status (*opt_args_set_has_notif)(RawOptions*, bool) = find("opt_args_set_has_notif");
  Status (*opt_args_set_notif_msg)(RawOptions*, const void*,
                                   std::size_t bytes) = find("opt_args_set_notif_msg");
  Status (*destroy_opt_args)(RawOptions*) = find("destroy_opt_args");
  Status (*create_xfer_dlist)(Memory, RawRanges**) = find("create_xfer_dlist");
  Status (*xfer_dlist_add_desc)(RawRanges*, std::uintptr_t, std::size_t bytes,
                                std::uint64_t device) = find("xfer_dlist_add_desc");
  Status (*destroy_xfer_dlist)(RawRanges*) = find("destroy_xfer_dlist");
  Status (*create_xfer_req)(RawAgent*, int operation, RawRanges* here, RawRanges* there, const char* peer,
                            RawRequest**, RawOptions*) = find("create_xfer_req");
  Status (*post_xfer_req)(RawAgent*, RawRequest*, RawOptions*) = find("post_xfer_req");
  Status (*get_xfer_status)(RawAgent*, RawRequest*) = find("get_xfer_status");
  Status (*release_xfer_req)(RawAgent*, RawRequest*) = find("release_xfer_req");
  Status (*destroy_xfer_req)(RawRequest*) = find("destroy_xfer_req");

  Status (*gen_notif)(RawAgent*, const char* peer, const void*, std::size_t bytes,
                      RawOptions*) = find("gen_notif");
  Status (*get_notifs)(RawAgent*, RawNotifications*, RawOptions*) = find("get_notifs");
  Status (*create_notif_map)(RawNotifications**) = find("create_notif_map");
  Status (*notif_map_size)(RawNotifications*, std::size_t*) = find("notif_map_size");
  Status (*notif_map_get_agent_at)(RawNotifications*, std::size_t index,
                                   const char**) = find("notif_map_get_agent_at");
  Status (*notif_map_get_notifs_size)(RawNotifications*, const char* peer,
                                      std::size_t*) = find("notif_map_get_notifs_size");
  Status (*notif_map_get_notif)(RawNotifications*, const char* peer, std::size_t index, const void**,
                                std::size_t*) = find("notif_map_get_notif");
  Status (*notif_map_clear)(RawNotifications*) = find("notif_map_clear");
  Status (*destroy_notif_map)(RawNotifications*) = find("destroy_notif_map");

  /// Loads the first usable candidate, and never unloads it. Throws an `Error` that says what each one lacks.
  static Library load(const std::vector<std::filesystem::path>& candidates);
  /// Returns the process's one NIXL, which the first call loads.
  static const Library& get();
};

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
