// The part of NIXL's C API that Ferry calls. The wheels hold no headers, so it is declared here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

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

/// Each function is NIXL's `nixl_capi_` followed by its name.
struct Library {
  std::filesystem::path path;

  Status (*create_configured_agent)(const char* name, const AgentConfig*, RawAgent**);
  Status (*destroy_agent)(RawAgent*);
  Status (*get_local_md)(RawAgent*, void** allocated, std::size_t* bytes);
  Status (*load_remote_md)(RawAgent*, const void*, std::size_t bytes, char** allocated_name);

  Status (*get_available_plugins)(RawAgent*, RawStrings**);
  Status (*string_list_size)(RawStrings*, std::size_t*);
  Status (*string_list_get)(RawStrings*, std::size_t index, const char**);
  Status (*destroy_string_list)(RawStrings*);
  Status (*get_plugin_params)(RawAgent*, const char* backend, RawMemories**, RawParams**);
  Status (*mem_list_size)(RawMemories*, std::size_t*);
  Status (*mem_list_get)(RawMemories*, std::size_t index, Memory*);
  Status (*destroy_mem_list)(RawMemories*);
  Status (*params_add)(RawParams*, const char* key, const char* value);
  Status (*destroy_params)(RawParams*);
  Status (*create_backend)(RawAgent*, const char* backend, RawParams*, RawBackend**);
  Status (*destroy_backend)(RawBackend*);

  Status (*create_reg_dlist)(Memory, RawRegions**);
  Status (*reg_dlist_add_desc)(RawRegions*, std::uintptr_t, std::size_t bytes, std::uint64_t device,
                               const void* extra, std::size_t extra_bytes);
  Status (*destroy_reg_dlist)(RawRegions*);
  Status (*register_mem)(RawAgent*, RawRegions*, RawOptions*);

  Status (*create_opt_args)(RawOptions**);
  Status (*opt_args_set_has_notif)(RawOptions*, bool);
  Status (*opt_args_set_notif_msg)(RawOptions*, const void*, std::size_t bytes);
  Status (*destroy_opt_args)(RawOptions*);
  Status (*create_xfer_dlist)(Memory, RawRanges**);
  Status (*xfer_dlist_add_desc)(RawRanges*, std::uintptr_t, std::size_t bytes, std::uint64_t device);
  Status (*destroy_xfer_dlist)(RawRanges*);
  Status (*create_xfer_req)(RawAgent*, int operation, RawRanges* here, RawRanges* there, const char* peer,
                            RawRequest**, RawOptions*);
  Status (*post_xfer_req)(RawAgent*, RawRequest*, RawOptions*);
  Status (*get_xfer_status)(RawAgent*, RawRequest*);
  Status (*release_xfer_req)(RawAgent*, RawRequest*);
  Status (*destroy_xfer_req)(RawRequest*);

  Status (*gen_notif)(RawAgent*, const char* peer, const void*, std::size_t bytes, RawOptions*);
  Status (*get_notifs)(RawAgent*, RawNotifications*, RawOptions*);
  Status (*create_notif_map)(RawNotifications**);
  Status (*notif_map_size)(RawNotifications*, std::size_t*);
  Status (*notif_map_get_agent_at)(RawNotifications*, std::size_t index, const char**);
  Status (*notif_map_get_notifs_size)(RawNotifications*, const char* peer, std::size_t*);
  Status (*notif_map_get_notif)(RawNotifications*, const char* peer, std::size_t index, const void**,
                                std::size_t*);
  Status (*notif_map_clear)(RawNotifications*);
  Status (*destroy_notif_map)(RawNotifications*);

  /// Loads the first usable candidate, and never unloads it. Throws an `Error` that says what each one lacks.
  static Library load(const std::vector<std::filesystem::path>& candidates);
  /// Returns the process's one NIXL, which the first call loads.
  static const Library& get();
};

}  // namespace ferry::nixl
