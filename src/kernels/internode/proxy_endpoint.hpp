// The one seam between the protocol and whatever posts the writes, and its side for a proxy. An `End` has
//
//   put(peer, bytes), credit(peer)    for one lane, after a release: the channel's next message, or credit
//   send()                            collective, after the puts
//   fetch(news, count, goal_of)       collective: updates the channels' `arrived` or `delivered`
//   lock(news)                        the word that a worker must have claimed to fetch
//   head_in(peer, message)            of a message that has arrived
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

enum class News { kArrivals, kDeliveries };

/// The count of news that a worker awaits on one channel.
struct Goal {
  int32_t channel;
  uint64_t count;
};

template <class Team>
class ProxyEnd {
 public:
  FERRY_WORK explicit ProxyEnd(Worker<Team>& worker) : team_(worker.team), net_(worker.node.net) {}

  FERRY_WORK void put(Peer peer, int32_t bytes) { post(Command::kPut, peer, bytes); }
  FERRY_WORK void credit(Peer peer) { post(Command::kCredit, peer, 0); }
  FERRY_WORK void send() { team_.wake_peers(); }

  template <class GoalOf>
  FERRY_WORK void fetch(News /*news*/, int32_t /*count*/, GoalOf /*goal_of*/) {
    copy_board();
  }
  FERRY_WORK uint64_t* lock(News /*news*/) const { return &net_.harbour->watched; }

  FERRY_WORK const Head& head_in(Peer peer, uint64_t message) const {
    return net_.states[peer.channel].incoming[message % kInboxes];
  }

 private:
  /// Fences are cumulative, so a worker that acquires the copy sees what the proxy released.
  FERRY_WORK void copy_board() {
    for (int32_t base = 0; base < net_.channels; base += Team::kLanes) {
      const int32_t channel = lesser(base + team_.lane(), net_.channels - 1);
      ChannelState& copy = net_.states[channel];
      const uint64_t arrived = team_.observe(net_.board->arrived + channel);
      const uint64_t delivered = team_.observe(net_.board->delivered + channel);
      const bool news = channel == base + team_.lane() && (arrived != team_.observe(&copy.arrived) ||
                                                           delivered != team_.observe(&copy.delivered));
      if (team_.ballot(news) == 0) continue;
      team_.acquire();
      for (uint32_t lanes = team_.ballot(news); lanes != 0; lanes &= lanes - 1) {
        fetch_heads(base + lowest_bit(lanes), team_.shuffle(arrived, lowest_bit(lanes)));
      }
      team_.release();
      if (news) {
        team_.signal(&copy.arrived, arrived);
        team_.signal(&copy.delivered, delivered);
      }
    }
    team_.sync();
  }

  FERRY_WORK void fetch_heads(int32_t channel, uint64_t arrived) {
    // One access brings the head of a chunk of long rows, and no message's buffer is shorter.
    constexpr int32_t kFirstBytes = 512;
    ChannelState& seen = net_.states[channel];
    for (uint64_t message = team_.observe(&seen.arrived); message < arrived; ++message) {
      Head& head = seen.incoming[message % kInboxes];
      const std::byte* from = net_.wire + net_.layout.inbox(channel, message);
      team_.copy(&head, from, kFirstBytes);
      team_.sync();
      const int64_t most = lesser<int64_t>(sizeof(Head), net_.layout.message_bytes);
      const int64_t rest = (lesser<int64_t>(head.envelope.head_bytes, most) - kFirstBytes) & -16;
      if (rest > 0) team_.copy(reinterpret_cast<std::byte*>(&head) + kFirstBytes, from + kFirstBytes, rest);
    }
  }

  FERRY_WORK void post(Command::Kind kind, Peer peer, int64_t bytes) {
    const uint64_t index = team_.add(&net_.harbour->commands, uint64_t{1});
    const Command command{static_cast<uint32_t>(bytes), static_cast<uint16_t>(peer.channel), kind,
                          Board::lap_of(index)};
    team_.signal(net_.board->commands + index % Board::kCommands, command.word());
  }

  Team& team_;
  const Network& net_;
};

/// A team that posts its own writes specialises this.
template <class Team>
struct EndOf {
  using Type = ProxyEnd<Team>;
};

}  // namespace ferry
