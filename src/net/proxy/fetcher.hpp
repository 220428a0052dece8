// The proxy's part in going on without a silent relay: see kernels/internode/fetching.hpp.
//
// It has a path to every rank of the other nodes, on the first rail. For this rank's warps it asks senders
// for pieces of their packets, and tells them how far the warps have unpacked, in place of the relay's
// credits. For other ranks it sends pieces from the kept outboxes, whatever this rank's warps are doing.
#pragma once

#include <functional>
#include <span>

#include "net/proxy/channel.hpp"

namespace ferry {

class Fetcher {
 public:
  /// `peers` is `Links::by_rank`. Queues a handshake with each.
  Fetcher(int rank, const Nodes& nodes, const std::vector<int>& peers, NetBufferLayout layout);

  /// A rank with which a write has not yet gone each way, or -1.
  int unconnected() const;
  bool any_silent() const { return silent_.any(); }
  bool is_silent(int rank) const { return silent_[rank]; }
  bool has_writes() const { return !queue_.empty(); }

  /// Closes the channels to these ranks, or all if this rank is among them. Returns false if none is new.
  bool note_silent(const RankSet& silent, std::span<Channel> channels);
  void ask(int rank, uint32_t packet, uint32_t piece);
  /// Answers requests, releases what all have unpacked, and passes on that this rank has `unpacked` that
  /// epoch.
  void serve(std::span<Channel> channels, uint64_t unpacked);
  /// Offers each queued write to `post`, which returns whether it took it. Returns whether any was taken.
  bool post_writes(const std::function<bool(const Write&)>& post);
  /// Calls `visit(rank, pieces)` for each rank from which a piece has arrived since the last call.
  void take_arrivals(const std::function<void(int, uint64_t)>& visit);

  /// Returns false if the tag cannot come from a peer that follows the protocol.
  bool on_arrival(Tag tag);
  /// A write that failed is not repeated, so a wait for it ends as for a silent rank.
  void on_completion(Tag cookie, bool delivered);

 private:
  struct Remote {
    int peer = -1;     ///< As the rail numbers it.
    int relay = -1;    ///< Its relay on this node.
    int channel = -1;  ///< To this rank's relay on its node.
    int handshakes_left = 0;
    uint64_t pieces_asked = 0;
    uint64_t pieces_arrived = 0;
    uint64_t told = 0;  ///< The last epoch of which it was told that this rank has unpacked it.
    bool telling = false;
    std::optional<Tag> request;   ///< That it has made, until it is answered.
    std::optional<Tag> unpacked;  ///< The furthest that it has said.
  };

  void queue(int rank, Tag tag, int64_t from, int64_t to, int64_t bytes);
  void queue_signal(int rank, uint32_t high, uint32_t low);
  void answer(int rank, const Channel& channel);
  bool is_needed(int channel, const Channel::Kept& kept) const;

  const int rank_;
  const NetBufferLayout layout_;
  std::vector<Remote> remotes_;  ///< Indexed by rank.
  std::vector<std::vector<int>>
      readers_;  ///< For the channel to each relay: the ranks of its node, unless silent.
  RankSet silent_;
  std::vector<Write> queue_;  ///< The `who` of each cookie is the receiver.
  std::vector<int> arrivals_;
};

}  // namespace ferry
