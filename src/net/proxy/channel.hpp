// The proxy's end of the channel to one peer. It splits outgoing messages into writes, and counts incoming
// tags until a message is whole. Writes may complete and arrive in any order.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "net/proxy/links.hpp"
#include "net/proxy/tag.hpp"

namespace ferry {

class Channel {
 public:
  struct Queued {
    int rail;
    Write write;  ///< Its cookie is its tag, with the channel as this end numbers it.
  };

  /// A message that stays in its outbox until its credit comes, or until it is released.
  struct Kept {
    uint64_t message;
    uint32_t packet;  ///< See `packet_id`.
    int64_t bytes;
  };

  /// Queues a handshake on each path.
  Channel(int index, Link link, NetBufferLayout layout);

  const Link& link() const { return link_; }
  std::deque<Queued>& queue() { return queue_; }
  bool connected() const { return handshakes_left_ == 0; }
  uint64_t arrived() const { return arrived_; }
  uint64_t delivered() const { return delivered_; }
  bool closed() const { return closed_; }
  const std::deque<Kept>& kept() const { return kept_; }
  /// See `ProxyFifo::released`.
  uint64_t released() const;

  /// With a `packet`, it keeps the message.
  void put(int64_t bytes, std::optional<uint32_t> packet = std::nullopt);
  void free_inbox();
  /// Queues a failure notification ahead of all other writes.
  void notify(Tag error_word);
  /// The peer is silent. Nothing more is sent, and nothing that comes counts, so only `release_oldest` ends
  /// the keeping of a message. `has_readers` says whether any rank of the peer's node is left to fetch one.
  void close(bool has_readers);
  void release_oldest() { kept_.pop_front(); }

  /// Returns false if the tag cannot come from a peer that follows the protocol.
  bool on_arrival(Tag tag);
  void on_delivery(Tag cookie);
  /// Sends the credit again, a few times. Losing it is not a failure, because a peer that has left needs no
  /// credit.
  void on_lost_credit();

 private:
  struct Outbox {
    int64_t bytes = 0;
    uint32_t parts_left = 0;
  };
  struct Inbox {
    uint32_t parts = 0;  ///< It is 0 until the first part arrives.
    uint32_t parts_seen = 0;
  };

  void start_messages();
  void send_credit(bool again = false);
  void count_delivered();
  Queued signal(const Path& path, Tag tag) const;
  bool on_part(Tag tag);
  bool on_credit(Tag tag);

  uint32_t index_;
  Link link_;
  NetBufferLayout layout_;
  std::deque<Queued> queue_;
  size_t next_path_;
  size_t handshakes_left_;  ///< Counts both those still to be delivered and those still to arrive.
  bool closed_ = false;
  bool has_readers_ = true;

  // Counts of outgoing messages. Each is at most the one before.
  uint64_t put_ = 0;
  uint64_t started_ = 0;
  uint64_t delivered_ = 0;
  uint64_t credited_ = 0;
  std::array<Outbox, kOutboxes> outboxes_{};
  std::deque<Kept> kept_;

  // Counts of incoming messages. Each is at most the one before.
  uint64_t arrived_ = 0;
  uint64_t freed_ = 0;
  uint64_t freed_sent_ = 0;
  bool credit_in_flight_ = false;
  int credits_lost_ = 0;  ///< Counts only consecutive losses.
  std::array<Inbox, kInboxes> inboxes_{};
};

}  // namespace ferry
