#include "net/proxy/channel.hpp"

#include <algorithm>

#include "bootstrap/nic_choice.hpp"

namespace ferry {
namespace {

/// A NIC reaches its rate with writes of this size, so smaller parts would only add completions.
constexpr int64_t kMinPartBytes = 256 << 10;

}  // namespace

Channel::Channel(int index, Link link, NetBufferLayout layout)
    : index_(index),
      link_(std::move(link)),
      layout_(layout),
      next_path_(index),
      handshakes_left_(2 * link_.paths.size()) {
  for (const Path& path : link_.paths) queue_.push_back(signal(path, {Tag::kHandshake}));
}

Channel::Queued Channel::signal(const Path& path, Tag tag) const {
  Tag cookie = tag;
  cookie.who = index_;
  if (tag.kind != Tag::kErrorWord) tag.who = link_.channel_there;
  return {path.rail,
          {path.peer, 0, NetBufferLayout::kSignalBytes, NetBufferLayout::kSignalBytes, tag.word(),
           cookie.word()}};
}

void Channel::put(int64_t bytes, std::optional<uint32_t> packet) {
  if (packet) kept_.push_back({put_, *packet, bytes});
  outboxes_[put_++ % kOutboxes].bytes = bytes;
  if (!closed_) start_messages();
}

void Channel::close(bool has_readers) {
  closed_ = true;
  has_readers_ = has_readers;
  queue_.clear();
}

uint64_t Channel::released() const {
  if (!has_readers_) return ProxyFifo::kClosed;
  const uint64_t sent = closed_ ? put_ : delivered_;
  return kept_.empty() ? sent : std::min(sent, kept_.front().message + kKeptOutboxes - kOutboxes);
}

/// Queues the writes of each message that has a free inbox at the peer. A large message is striped over the
/// paths, and small ones take the paths in turn.
void Channel::start_messages() {
  for (; started_ < std::min(put_, credited_ + kInboxes); ++started_) {
    Outbox& outbox = outboxes_[started_ % kOutboxes];
    const int64_t min_part_bytes = std::min(kMinPartBytes, layout_.message_bytes / 4);
    const int64_t parts = std::clamp<int64_t>(outbox.bytes / min_part_bytes, 1, std::ssize(link_.paths));
    const auto edge = [&](int64_t part) {
      return part == parts ? outbox.bytes : outbox.bytes * part / parts / 128 * 128;
    };
    outbox.parts_left = static_cast<uint32_t>(parts);
    const Tag tag{Tag::kPart, 0, Tag::wrap(started_), outbox.parts_left};
    for (int64_t part = 0; part < parts; ++part) {
      Write& write = queue_.emplace_back(signal(link_.paths[next_path_++ % link_.paths.size()], tag)).write;
      write.from = layout_.outbox(static_cast<int32_t>(index_), started_) + edge(part);
      write.to = layout_.inbox(link_.channel_there, started_) + edge(part);
      write.bytes = edge(part + 1) - edge(part);
    }
  }
}

void Channel::free_inbox() {
  ++freed_;
  send_credit();
}

/// Only one credit is in flight at a time. Each carries the running total, so it covers all earlier ones.
void Channel::send_credit(bool again) {
  if (closed_ || credit_in_flight_ || (freed_sent_ == freed_ && !again)) return;
  credit_in_flight_ = true;
  freed_sent_ = freed_;
  queue_.push_front(
      signal(link_.paths[next_path_ % link_.paths.size()], {Tag::kCredit, 0, Tag::wrap(freed_)}));
}

void Channel::on_lost_credit() {
  credit_in_flight_ = false;
  if (++credits_lost_ <= 3) send_credit(true);
}

void Channel::notify(Tag error_word) {
  if (!closed_) queue_.push_front(signal(link_.paths[0], error_word));
}

bool Channel::on_arrival(Tag tag) {
  if (closed_) return true;
  if (tag.kind == Tag::kPart) return on_part(tag);
  if (tag.kind == Tag::kCredit) return on_credit(tag);
  if (handshakes_left_ == 0) return false;
  --handshakes_left_;
  return true;
}

bool Channel::on_part(Tag tag) {
  const int ahead = tag.ahead_of(arrived_);
  if (ahead < 0 || arrived_ + ahead >= freed_sent_ + kInboxes || tag.low < 1 || tag.low > kMaxRails) {
    return false;
  }
  Inbox& inbox = inboxes_[(arrived_ + ahead) % kInboxes];
  if (inbox.parts == 0) inbox.parts = tag.low;
  if (inbox.parts != tag.low || ++inbox.parts_seen > inbox.parts) return false;
  for (Inbox* next = &inboxes_[arrived_ % kInboxes]; next->parts != 0 && next->parts_seen == next->parts;
       next = &inboxes_[++arrived_ % kInboxes]) {
    *next = {};
  }
  return true;
}

bool Channel::on_credit(Tag tag) {
  const int ahead = tag.ahead_of(credited_);
  if (ahead <= 0) return true;
  if (credited_ + ahead > started_) return false;
  credited_ += ahead;
  while (!kept_.empty() && kept_.front().message < credited_) kept_.pop_front();
  // A credit proves delivery. This matters because the peer may exit before its NIC has acknowledged a
  // message.
  delivered_ = std::max(delivered_, credited_);
  count_delivered();
  start_messages();
  return true;
}

void Channel::on_delivery(Tag cookie) {
  if (closed_) return;
  if (cookie.kind == Tag::kHandshake && handshakes_left_ > 0) --handshakes_left_;
  if (cookie.kind == Tag::kCredit) {
    credit_in_flight_ = false;
    credits_lost_ = 0;
    send_credit();
  }
  if (const int ahead = cookie.ahead_of(delivered_); cookie.kind == Tag::kPart && ahead >= 0) {
    --outboxes_[(delivered_ + ahead) % kOutboxes].parts_left;
  }
  count_delivered();
}

void Channel::count_delivered() {
  while (delivered_ < started_ && outboxes_[delivered_ % kOutboxes].parts_left == 0) ++delivered_;
}

}  // namespace ferry
