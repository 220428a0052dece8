// Which queue pairs NVSHMEM waits for when Ferry asks it to. The functions that choose them are the installed
// NVSHMEM's own (see nvshmem.cmake), and this file gives them a table of queue pairs that record each wait.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>

#include "net/plugins/nvshmem/port.hpp"

namespace {

constexpr int kPes = 4;
constexpr int kOwnPe = 1;
constexpr int kDefaultRows = 2;
constexpr int kRows = kDefaultRows + ferry::Signal::kQueues;

struct QueuePair {};
/// A row has a queue pair to each PE. The default rows come first, and each that is created follows. Its
/// handle is the index of its first entry, so a put with that handle goes to the entry `handle + pe`.
std::array<QueuePair, std::size_t{kRows} * kPes> queue_pairs;
std::set<std::ptrdiff_t> awaited;  ///< Indices into `queue_pairs`.

// What NVSHMEM's functions refer to, for one thread and one NIC.
struct DeviceState {
  int npes = kPes;
  int mype = kOwnPe;
  int num_devices_initialized = 1;
  int num_default_rc_per_pe = kDefaultRows;
  int num_rc_per_pe = kRows;
  int num_shared_dcis = 0;
  int num_exclusive_dcis = 0;
  struct {
    QueuePair* rcs = queue_pairs.data();
    QueuePair* qps = queue_pairs.data();
    QueuePair* dcis = nullptr;
  } globalmem;
} nvshmemi_device_state_d;

using nvshmemx_qp_handle_t = int;
using threadgroup_t = int;
using doca_gpu_dev_verbs_nic_handler = int;
using nvshmemi_ibgda_device_state_t = DeviceState;
using nvshmemi_gpunetio_device_state_t = DeviceState;
using nvshmemi_ibgda_device_qp_t = QueuePair;
using nvshmemi_gpunetio_device_qp_t = QueuePair;
using std::min;

template <threadgroup_t>
int nvshmemi_thread_id_in_threadgroup() {
  return 0;
}
template <threadgroup_t>
int nvshmemi_threadgroup_size() {
  return 1;
}
DeviceState* ibgda_get_state() { return &nvshmemi_device_state_d; }
void ibgda_quiet_with_cst(QueuePair* pair, bool /*consistent*/) { awaited.insert(pair - queue_pairs.data()); }
[[maybe_unused]] DeviceState* gdaki_get_state() { return ibgda_get_state(); }
template <doca_gpu_dev_verbs_nic_handler = 0>
void gdaki_quiet_with_cst(QueuePair* pair, bool consistent) {
  ibgda_quiet_with_cst(pair, consistent);
}

/// The function of the transport under test.
void (*transport_quiet)(bool, int, nvshmemx_qp_handle_t*, int) = nullptr;

/// NVSHMEM hands these arguments to its transport unchanged.
void nvshmemx_qp_quiet(int pe, nvshmemx_qp_handle_t* handles, int count) {
  transport_quiet(true, pe, handles, count);
}

}  // namespace

#define __device__  // NOLINT(bugprone-reserved-identifier): CUDA's keyword.
#define NVSHMEMI_DEVICE_ALWAYS_INLINE
#define NVSHMEMI_MIN std::min
#define CONSTANT_ADDRESS_SPACE
#define IBGDA_MAX_THREADS_PER_QUIET 32
#define GDAKI_MAX_THREADS_PER_QUIET 32
#include <nvshmem_quiet_functions.hpp>

#include "net/plugins/nvshmem/quiet.hpp"

namespace ferry::test {
namespace {

/// For each peer, each outbox to start at, and each number of messages.
void expect_waits_for_just_the_messages_queue_pairs() {
  NvshmemPort port{nullptr, nullptr, {{}, true}, {kOwnPe, 3, 0, 2}};
  for (int queue = 0; queue < Signal::kQueues; ++queue) {
    port.queues.handles[queue] = (kDefaultRows + queue) * kPes;
  }

  for (int rank = 1; rank < kPes; ++rank) {
    for (uint64_t first = 0; first <= kInboxes; ++first) {
      std::set<std::ptrdiff_t> used;
      for (uint64_t end = first; end <= first + kOutboxes; ++end) {
        awaited.clear();
        quiet_outboxes(port, {rank, 0, first, end, first + kOutboxes});
        ASSERT_EQ(awaited, used) << "for the messages from " << first << " up to " << end << " to rank "
                                 << rank;
        used.insert(port.queues.handles[end % kOutboxes] + port.pes[rank]);
      }
    }
  }
}

TEST(NvshmemQuiet, WaitsForTheMessagesQueuePairsOnIbgda) {
  transport_quiet = nvshmemi_ibgda_qp_quiet<0>;
  expect_waits_for_just_the_messages_queue_pairs();
}

#ifdef FERRY_GDAKI_QUIET
TEST(NvshmemQuiet, WaitsForTheMessagesQueuePairsOnGpunetio) {
  transport_quiet = FERRY_GDAKI_QUIET;
  expect_waits_for_just_the_messages_queue_pairs();
}
#endif

}  // namespace
}  // namespace ferry::test
