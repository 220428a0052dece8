#include "net/plugins/nixl/agent.hpp"

#include <algorithm>
#include <cstdlib>

#include "bootstrap/descriptor.hpp"
#include "bootstrap/extra_variables.hpp"
#include "bootstrap/signal_guard.hpp"

namespace ferry::nixl {
namespace {

void require(Status status, const std::string& step) {
  if (status == kDone) return;
  throw Error(concat("NIXL cannot ", step, "; it has printed why, and NIXL_LOG_LEVEL=DEBUG says more"));
}

Memory memory_of(const Range& range) { return range.cuda_device < 0 ? Memory::kHost : Memory::kGpu; }
std::uint64_t device_of(const Range& range) { return std::max<std::int64_t>(range.cuda_device, 0); }

}  // namespace

Agent::Agent()
    : nixl_(Library::get()),
      agent_(nullptr, nixl_.destroy_agent),
      options_(nullptr, nixl_.destroy_opt_args),
      notifications_(nullptr, nixl_.destroy_notif_map) {
  // UCX takes over SIGSEGV and SIGHUP as it loads, which any of the set-up calls may be the first to cause.
  const SignalGuard guard;
  const AgentConfig config;
  RawAgent* agent = nullptr;
  // The name is short, because every notification carries it.
  const std::string name = concat("ferry-", std::hex, random_word());
  require(nixl_.create_configured_agent(name.c_str(), &config, &agent), "create an agent");
  agent_.reset(agent);
  RawOptions* options = nullptr;
  require(nixl_.create_opt_args(&options), "create options");
  options_.reset(options);
  require(nixl_.opt_args_set_has_notif(options, true), "ask for notifications");
  RawNotifications* notifications = nullptr;
  require(nixl_.create_notif_map(&notifications), "create a map of notifications");
  notifications_.reset(notifications);
}

std::vector<std::string> Agent::backends() const {
  const SignalGuard guard;
  RawStrings* list = nullptr;
  require(nixl_.get_available_plugins(agent_.get(), &list), "list its back ends");
  const Owned<RawStrings> owner(list, nixl_.destroy_string_list);
  std::size_t count = 0;
  nixl_.string_list_size(list, &count);
  std::vector<std::string> names;
  for (std::size_t i = 0; i < count; ++i) {
    if (const char* name = nullptr; nixl_.string_list_get(list, i, &name) == kDone) names.emplace_back(name);
  }
  return names;
}

std::vector<Memory> Agent::memories(const std::string& backend) const {
  const SignalGuard guard;
  RawMemories* list = nullptr;
  RawParams* defaults = nullptr;
  if (nixl_.get_plugin_params(agent_.get(), backend.c_str(), &list, &defaults) != kDone) return {};
  nixl_.destroy_params(defaults);
  const Owned<RawMemories> owner(list, nixl_.destroy_mem_list);
  std::size_t count = 0;
  nixl_.mem_list_size(list, &count);
  std::vector<Memory> kinds(count);
  for (std::size_t i = 0; i < count; ++i) nixl_.mem_list_get(list, i, &kinds[i]);
  return kinds;
}

void Agent::start(const std::string& backend, const Params& params, const Params& variables) {
  const SignalGuard guard;
  const ExtraVariables extra(variables);
  RawMemories* kinds = nullptr;
  RawParams* all = nullptr;
  require(nixl_.get_plugin_params(agent_.get(), backend.c_str(), &kinds, &all), "load the back end");
  nixl_.destroy_mem_list(kinds);
  const Owned<RawParams> owner(all, nixl_.destroy_params);
  for (const auto& [key, value] : params) {
    require(nixl_.params_add(all, key.c_str(), value.c_str()), "set " + key);
  }
  RawBackend* handle = nullptr;
  require(nixl_.create_backend(agent_.get(), backend.c_str(), all, &handle), "start the back end");
  nixl_.destroy_backend(handle);  // This frees only the handle. The agent owns the back end.
}

void Agent::register_region(const Range& region) {
  RawRegions* list = nullptr;
  require(nixl_.create_reg_dlist(memory_of(region), &list), "create a list of regions");
  const Owned<RawRegions> owner(list, nixl_.destroy_reg_dlist);
  require(nixl_.reg_dlist_add_desc(list, region.start, region.bytes, device_of(region), "", 0),
          "list a region");
  require(
      nixl_.register_mem(agent_.get(), list, nullptr),
      concat("register ", region.bytes, " bytes of ", region.cuda_device < 0 ? "host" : "GPU", " memory"));
}

std::string Agent::metadata() const {
  void* data = nullptr;
  std::size_t bytes = 0;
  require(nixl_.get_local_md(agent_.get(), &data, &bytes), "describe its agent");
  const std::unique_ptr<void, void (*)(void*)> owner(data, std::free);
  return {static_cast<const char*>(data), bytes};
}

std::string Agent::load_peer(std::string_view metadata) {
  char* name = nullptr;
  require(nixl_.load_remote_md(agent_.get(), metadata.data(), metadata.size(), &name),
          "reach a peer, which must have the same release of it and a NIC on the same network");
  const std::unique_ptr<void, void (*)(void*)> owner(name, std::free);
  return name;
}

RawRequest* Agent::prepare(const Range& from, const std::string& peer, const Range& to,
                           std::string_view notification) {
  const auto list_of = [&](const Range& range) {
    RawRanges* list = nullptr;
    nixl_.create_xfer_dlist(memory_of(range), &list);
    Owned<RawRanges> owner(list, nixl_.destroy_xfer_dlist);
    if (nixl_.xfer_dlist_add_desc(list, range.start, range.bytes, device_of(range)) != kDone) owner.reset();
    return owner;
  };
  RawRequest* request = nullptr;
  const bool made =
      nixl_.opt_args_set_notif_msg(options_.get(), notification.data(), notification.size()) == kDone &&
      nixl_.create_xfer_req(agent_.get(), kWriteOperation, list_of(from).get(), list_of(to).get(),
                            peer.c_str(), &request, options_.get()) == kDone;
  return made ? request : nullptr;
}

void Agent::release(RawRequest* request) {
  if (nixl_.release_xfer_req(agent_.get(), request) == kDone) nixl_.destroy_xfer_req(request);
}

bool Agent::notify(const std::string& peer, std::string_view notification) {
  return nixl_.gen_notif(agent_.get(), peer.c_str(), notification.data(), notification.size(), nullptr) ==
         kDone;
}

bool Agent::receive(const std::function<void(const char*, std::string_view)>& take) {
  RawNotifications* notifications = notifications_.get();
  const Status status = nixl_.get_notifs(agent_.get(), notifications, nullptr);
  std::size_t senders = 0;
  nixl_.notif_map_size(notifications, &senders);
  for (std::size_t sender = 0; sender < senders; ++sender) {
    const char* peer = nullptr;
    std::size_t count = 0;
    nixl_.notif_map_get_agent_at(notifications, sender, &peer);
    nixl_.notif_map_get_notifs_size(notifications, peer, &count);
    for (std::size_t i = 0; i < count; ++i) {
      const void* data = nullptr;
      std::size_t bytes = 0;
      nixl_.notif_map_get_notif(notifications, peer, i, &data, &bytes);
      take(peer, {static_cast<const char*>(data), bytes});
    }
  }
  if (senders > 0) nixl_.notif_map_clear(notifications);
  return status == kDone;
}

}  // namespace ferry::nixl
