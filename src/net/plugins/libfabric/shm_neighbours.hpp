// What makes the shm provider survive its peers. Left alone it has four faults:
// - It uses the mapping of a peer in the same process as its own, and crashes once that peer has closed.
// - In libfabric 2.6 it forgets where that mapping is, and crashes when the peer writes back.
// - Before libfabric 1.19 it guards each endpoint with a spin lock, so a peer that is killed, stopped or
//   only descheduled while it holds one blocks the others.
// - Only its signal handlers, which Ferry removes, delete its file when the process is ended.
//
// Two remain. The target reads a write's bytes when it polls, even if the writer has closed since. And in
// libfabric 1, writes complete in order, so one that a peer never takes holds back the events of all later
// ones.
#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "net/plugins/libfabric/address.hpp"

namespace ferry::libfabric {

/// A lock in shared memory that is only ever tried. Whoever works on an endpoint's queues holds its gate
/// first, and so finds the provider's own lock free.
struct Gate {
  std::atomic_flag held;
  std::atomic_flag closed;  ///< Its rail will never poll again.
};

class GateTurn {
 public:
  /// A null gate is always open.
  explicit GateTurn(Gate* gate)
      : entered_(gate == nullptr || !gate->held.test_and_set(std::memory_order_acquire)), gate_(gate) {}
  GateTurn(const GateTurn&) = delete;
  ~GateTurn() {
    if (entered_ && gate_ != nullptr) gate_->held.clear(std::memory_order_release);
  }

  explicit operator bool() const { return entered_; }

 private:
  bool entered_;
  Gate* gate_;
};

/// One shm rail's files, and its hold on its peers.
class ShmNeighbours {
 public:
  ShmNeighbours();
  ShmNeighbours(const ShmNeighbours&) = delete;
  ~ShmNeighbours();

  std::string endpoint_name() const;
  /// From now on, peers in this process keep the endpoint open for as long as they are.
  void publish(const std::shared_ptr<void>& endpoint);
  Gate* gate() const { return gate_.get(); }

  /// Returns the peer's gate. Throws an `Error` if the peer is not on this host. It may change the
  /// peer's name to the one that the provider must be given.
  Gate* add(Address& peer);
  /// Call it once for each peer, when a write to it is delivered: that peer has then mapped this rail.
  /// After the last, the files are deleted, so that no way of ending the process can leave them behind.
  /// The files of a process that is killed earlier go when the next one opens its first rail.
  void note_mapped(const Gate* peer);

 private:
  void delete_files();

  std::string file_;
  std::shared_ptr<Gate> gate_;
  std::vector<std::shared_ptr<void>> held_;
  std::set<const Gate*> aliased_;  ///< They open the file at their own first write, which may come any time.
  int places_ = 0;
  int unmapped_ = 0;
  bool deleted_ = false;
};

}  // namespace ferry::libfabric
