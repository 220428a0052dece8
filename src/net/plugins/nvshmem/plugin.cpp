// The entry point of the NVSHMEM plugin. It uses only NVSHMEM's public API, so that it works with each of
// NVSHMEM's own transports.
#include <nvshmem_host.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "bootstrap/host_id.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"
#include "net/gpu_initiated/kernels.hpp"
#include "net/plugins/nvshmem/heap.hpp"
#include "net/plugins/nvshmem/port.hpp"
#include "net/plugins/nvshmem/preferences.hpp"
#include "net/transport.hpp"

namespace ferry {
namespace {

/// The process-wide state. NVSHMEM allows a process one set of PEs and one GPU. Ferry starts NVSHMEM if the
/// application has not, and never finalises it, because that waits for every PE.
struct NvshmemWorld {
  uint64_t id;  ///< It is equal on all PEs, and not 0.
  int device;
  std::string origin;  ///< Who started NVSHMEM and how, for the log.
  NvshmemQueues queues;
  NvshmemHeap heap;
  std::mutex mutex{};  ///< Guards `heap`.
};

/// Whether anyone has begun to initialise NVSHMEM in this process.
bool nvshmem_has_started() { return nvshmemx_init_status() != NVSHMEM_STATUS_NOT_INITIALIZED; }

/// It is never freed, because an exchange may be closed while the process exits.
std::atomic<NvshmemWorld*> the_world = nullptr;
/// NVSHMEM cannot undo a partial start.
std::atomic<bool> start_failed = false;

struct Member {
  uint64_t process;
  uint64_t world;  ///< It is 0 before Ferry has joined a world.
  int32_t pe;      ///< It is -1 before NVSHMEM has started.
  int32_t pes;
  bool has_nics;
  bool allows_own_queues;
};

Member describe_member(int device, const NvshmemPreferences& preferences) {
  if (start_failed) {
    throw Error("NVSHMEM failed to start earlier; restart the process, or use another transport");
  }
  const NvshmemWorld* world = the_world;
  if (world != nullptr && world->device != device) {
    throw Error(concat("device is \"cuda:", device,
                       "\", but NVSHMEM serves one GPU a process, which is cuda:", world->device,
                       "; use that GPU, or another transport"));
  }
  const bool started = nvshmem_has_started();
  return {process_id(),
          world != nullptr ? world->id : 0,
          started ? nvshmem_my_pe() : -1,
          started ? nvshmem_n_pes() : 0,
          !preferences.nics().empty(),
          preferences.allows_own_queues()};
}

/// Allocation is collective over all PEs, so no other group can use NVSHMEM.
void check_members(const std::vector<Member>& members) {
  const auto size = static_cast<int>(members.size());
  std::set<int> pes;
  for (int rank = 0; rank < size; ++rank) {
    const Member& member = members[rank];
    const auto first = std::ranges::find(members, member.process, &Member::process) - members.begin();
    if (first != rank) {
      throw SetupError(concat("ranks ", first, " and ", rank,
                              " are threads of one process, and NVSHMEM has one PE ",
                              "a process; give each rank a process, or use another transport"));
    }
    if ((member.pe < 0) != (members[0].pe < 0)) {
      throw SetupError(
          concat("NVSHMEM is initialised on rank ", member.pe < 0 ? 0 : rank, " and not on rank ",
                 member.pe < 0 ? rank : 0,
                 "; initialise it on all ranks of the group or on none, or use another transport"));
    }
    if (member.pe < 0) continue;
    if (member.pes != size || member.world != members[0].world || !pes.insert(member.pe).second) {
      throw SetupError(concat("NVSHMEM is already initialised on rank ", rank, ", as PE ", member.pe, " of ",
                              member.pes, ", and those PEs are not this group's ", size,
                              " ranks. It has one set of ",
                              "PEs a process; use a group of just those, or another transport"));
    }
  }
}

void check_nvshmem(int status, const char* action) {
  if (status == 0) return;
  throw Error(concat("NVSHMEM failed to ", action, " (status ", status,
                     "); NVSHMEM_DEBUG=INFO shows why, and NVSHMEM_REMOTE_TRANSPORT chooses its network"));
}

/// This uses the host library's own entry point, because `nvshmemx_init_attr` exits the process if it fails.
void start_nvshmem(const Group& group, bool bootstrapped) {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  if (!bootstrapped) {
    id = agree(group, [&] {
      if (group.rank == 0) check_nvshmem(nvshmemx_get_uniqueid(&id), "open its bootstrap socket");
      return id;
    })[0];
  }
  start_failed = true;
  agree(group, [&] {
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    if (!bootstrapped) {
      check_nvshmem(nvshmemx_set_attr_uniqueid_args(group.rank, group.size, &id, &attributes), "take its id");
    }
    check_nvshmem(nvshmemx_hostlib_init_attr(bootstrapped ? 0 : NVSHMEMX_INIT_WITH_UNIQUEID, &attributes),
                  "start");
    if (nvshmemx_init_status() == NVSHMEM_STATUS_IS_BOOTSTRAPPED) {
      throw Error("NVSHMEM started without the GPU; NVSHMEM_DEBUG=INFO shows why");
    }
    // Now this only fills the device state of this plugin's kernels.
    check_nvshmem(nvshmemx_init_attr(0, nullptr), "take the kernels");
  });
  start_failed = false;
}

NvshmemQueues create_queues([[maybe_unused]] const Group& group, [[maybe_unused]] bool allowed) {
  NvshmemQueues queues{};
#if FERRY_NVSHMEM_HAS_QUEUES
  std::ranges::fill(queues.handles, NVSHMEMX_QP_DEFAULT);
  if (!allowed) return queues;
  // Create them one at a time, because each call takes the next of the PE's NICs.
  for (int32_t& handle : queues.handles) {
    agree(group, [&] {
      nvshmemx_qp_handle_t* created = nullptr;
      check_nvshmem(nvshmemx_qp_create(1, &created), "create a queue pair");
      handle = created[0];
      std::free(created);
    });
  }
  queues.distinct = std::ranges::count(queues.handles, NVSHMEMX_QP_DEFAULT) == 0;
#endif
  return queues;
}

/// Collective. The group must be all of the PEs, in any order, and `pes` gets each rank's.
NvshmemWorld& join_world(const Group& group, const ProviderQuery& query, std::vector<int>& pes) {
  const NvshmemPreferences preferences;
  const std::vector<Member> members =
      agree(group, [&] { return describe_member(query.cuda_device, preferences); });
  check_members(members);
  const bool started = members[0].pe >= 0;
  for (int rank = 0; rank < group.size; ++rank) pes.push_back(started ? members[rank].pe : rank);
  if (the_world != nullptr) return *the_world;

  const DeviceScope scope(query.cuda_device);
  agree(group, [&] { load_gpu_transport_kernels(query.cuda_device); });
  NvshmemPreferences::Variables defaults;
  if (!started) {
    require_equal_hosts(agree(group, host_id));
    defaults = preferences.defaults(query.one_host, std::ranges::all_of(members, &Member::has_nics),
                                    query.traffic_marks);
  }
  std::string origin = started ? "started by the application" : "started by Ferry";
  for (const auto& [name, value] : defaults) origin += concat(", with ", name, '=', value);
  {
    const ScopedVariables variables(defaults);
    start_nvshmem(group, started);
  }
  NvshmemHeap heap(group, query.cuda_device);
  const NvshmemQueues queues = create_queues(group, std::ranges::all_of(members, &Member::allows_own_queues));
  the_world = new NvshmemWorld{members[0].process, query.cuda_device, origin, queues, std::move(heap)};
  return *the_world;
}

struct NvshmemVersion {
  int major = 0;
  int minor = 0;
  int patch = 0;

  static NvshmemVersion loaded() {
    NvshmemVersion version;
    nvshmemx_vendor_get_version_info(&version.major, &version.minor, &version.patch);
    return version;
  }
  std::string text() const { return concat(major, '.', minor, '.', patch); }
};

class NvshmemTransport final : public GpuTransport {
 public:
  NvshmemTransport(const Group& group, const ProviderQuery& query) : world_(join_world(group, query, pes_)) {}

  bool maps(int rank) const override { return world_.heap.maps(pes_[rank]); }

  /// A block is | the memory asked for | the signals' words | the port |.
  SymmetricHeap allocate(const Group& group, int64_t bytes, int channels) override {
    const DeviceScope scope(world_.device);
    const std::scoped_lock lock(world_.mutex);
    const int64_t words_offset = round_up(bytes, kLineBytes);
    const int64_t port_offset =
        words_offset + int64_t{sizeof(uint64_t)} * channels * Signal::kWordsPerChannel;
    const Mapping block = world_.heap.allocate(group, port_offset + int64_t{sizeof(NvshmemPort)});

    NvshmemPort port{block.get(), at_offset<uint64_t>(block.get(), words_offset), world_.queues, {}};
    std::ranges::copy(pes_, port.pes);
    agree(group, [&] {
      check(cudaMemcpyAsync(block.get() + port_offset, &port, sizeof port, cudaMemcpyDefault,
                            cudaStreamPerThread),
            "copying to the window");
      check(cudaStreamSynchronize(cudaStreamPerThread), "copying to the window");
    });

    SymmetricHeap heap{std::vector<Mapping>(group.size), block.get() + port_offset, world_.heap.fixed()};
    for (int rank = 0; rank < group.size; ++rank) {
      if (maps(rank)) {
        heap.mappings[rank] = {block, static_cast<std::byte*>(nvshmem_ptr(block.get(), pes_[rank]))};
      }
    }
    heap.mappings[group.rank] = block;
    return heap;
  }

  void launch(const Device::Launch& launch) override { launch_gpu_transport_kernel(launch); }

  std::string describe() const override {
    const bool all_mapped = std::ranges::all_of(pes_, [&](int pe) { return world_.heap.maps(pe); });
    return concat("nvshmem ", NvshmemVersion::loaded().text(), " (", all_mapped ? "peer-to-peer only, " : "",
                  world_.queues.distinct ? "a queue pair for each outbox, " : "", world_.origin, ")");
  }

 private:
  std::vector<int> pes_;  ///< Indexed by rank.
  NvshmemWorld& world_;
};

std::vector<std::shared_ptr<Provider>> nvshmem_providers(const ProviderQuery& query) {
  if (query.cuda_device < 0) throw Error(R"(nvshmem needs a GPU; use device "cuda", or another transport)");
  // This is NVSHMEM's own rule, which it would enforce by exiting.
  const NvshmemVersion built{NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                             NVSHMEM_VENDOR_PATCH_VERSION};
  const NvshmemVersion loaded = NvshmemVersion::loaded();
  if (loaded.major != built.major || loaded.minor < built.minor) {
    throw Error(concat("this process has loaded NVSHMEM ", loaded.text(), ", and the plugin was built with ",
                       built.text(), "; install that version, or build Ferry again"));
  }
  const NvshmemPreferences preferences;
  std::vector<Nic> nics = preferences.nics();
  if (nics.empty() && !query.one_host && !preferences.names_transport() && !nvshmem_has_started()) {
    throw Error(
        "NVSHMEM's default transport needs a Mellanox NIC, with an active port and a file in "
        "/dev/infiniband, and this host has none; for another network set NVSHMEM_REMOTE_TRANSPORT");
  }
  if (nics.empty()) nics.push_back({"peer-to-peer", ""});
  const auto open = [query](const Group& group) { return std::make_shared<NvshmemTransport>(group, query); };
  return {std::make_shared<GpuTransportProvider>("nvshmem", std::move(nics), open)};
}

}  // namespace
}  // namespace ferry

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::nvshmem_providers};
  return &kPlugin;
}
