// Checks that the group matches NVSHMEM's PEs, starts NVSHMEM, and creates the queue pairs.
#include "net/plugins/nvshmem/world.hpp"

#include <nvshmem_host.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <set>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/kernels.hpp"
#include "net/plugins/nvshmem/preferences.hpp"

namespace ferry {
namespace {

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

uint64_t own_process() {
  static const uint64_t kRandom = uint64_t{std::random_device()()} << 32;
  return kRandom | static_cast<uint32_t>(getpid());
}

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
  return {own_process(),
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

}  // namespace

bool nvshmem_has_started() { return nvshmemx_init_status() != NVSHMEM_STATUS_NOT_INITIALIZED; }

NvshmemWorld& NvshmemWorld::join(const Group& group, const ProviderQuery& query, std::vector<int>& pes) {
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
    defaults = preferences.defaults(query.one_host, std::ranges::all_of(members, &Member::has_nics));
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

}  // namespace ferry
