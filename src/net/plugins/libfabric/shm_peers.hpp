// Workarounds that let libfabric's shm provider survive the loss of a peer. Without them it has four bugs:
// - It uses the mapping of a peer in the same process as its own, and crashes once that peer has closed.
// - In libfabric 2.6 it forgets where that mapping is, and crashes when the peer writes back.
// - Before libfabric 1.19 it guards each endpoint with a spin lock, so a peer that is killed, stopped or only
//   descheduled while it holds one blocks the others.
// - Only its signal handlers, which Ferry removes, delete its file when the process is ended.
//
// Two problems remain. The target reads a write's bytes when it polls, even if the writer has closed since.
// And in libfabric 1, writes complete in order, so one that a peer never takes holds back the events of all
// later ones. A rail therefore takes all writes as it closes, but one that is killed cannot.
#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "net/plugins/libfabric/address.hpp"

namespace ferry::libfabric {

/// A lock in shared memory that nobody ever waits for. Whoever works on an endpoint's queues takes this lock
/// first, and so finds the provider's own spin lock free.
struct ShmLock {
  std::atomic_flag held;
  std::atomic_flag closed;  ///< Its rail will never poll again.
};

class TryLock {
 public:
  /// A null lock is always free.
  explicit TryLock(ShmLock* shm_lock)
      : locked_(shm_lock == nullptr || !shm_lock->held.test_and_set(std::memory_order_acquire)),
        shm_lock_(shm_lock) {}
  TryLock(const TryLock&) = delete;
  ~TryLock() {
    if (locked_ && shm_lock_ != nullptr) shm_lock_->held.clear(std::memory_order_release);
  }

  explicit operator bool() const { return locked_; }

 private:
  bool locked_;
  ShmLock* shm_lock_;
};

/// One shm rail's files, and the references that keep its peers' memory mapped.
class ShmPeers {
 public:
  ShmPeers();
  ShmPeers(const ShmPeers&) = delete;
  ~ShmPeers();

  std::string endpoint_name() const;
  /// From now on, peers in this process keep the endpoint open for as long as they are open.
  void publish(const std::shared_ptr<void>& endpoint);
  ShmLock* shm_lock() const { return shm_lock_.get(); }

  /// Returns the peer's lock. Throws an `Error` if the peer is not on this host. It may change the peer's
  /// name to the one that the provider must be given.
  ShmLock* add(Address& peer);
  /// Call it once for each peer, when a write to it is delivered: that peer has then mapped this rail.
  /// After the last, the files are deleted, so that no way of ending the process can leave them behind.
  /// The files of a process that is killed earlier go when the next one opens its first rail.
  void note_mapped(const ShmLock* peer);

 private:
  void delete_files();

  std::string file_;
  std::shared_ptr<ShmLock> shm_lock_;
  std::vector<std::shared_ptr<void>> held_;
  std::set<const ShmLock*>
      aliased_;  ///< These peers open the file at their own first write, which may come at any time.
  int slots_ = 0;
  int unmapped_ = 0;
  bool deleted_ = false;
};

}  // namespace ferry::libfabric
