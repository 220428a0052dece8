#include "net/plugins/nixl/rail.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <optional>
#include <thread>
#include <utility>

#include "common/text.hpp"
#include "net/plugins/nixl/address.hpp"

namespace ferry::nixl {
namespace {

constexpr int kMaxInFlight = 1024;
/// Asking for a request's status costs a round of progress, and a back end with a full queue may block.
constexpr std::size_t kMaxPostedToOne = 16;
/// Writes up to this size, such as credits, overtake the writes that are waiting.
constexpr std::int64_t kSmallWriteBytes = 4096;
/// Notifications are not ordered, so an acknowledgement may arrive after its sender's close notification.
constexpr std::chrono::milliseconds kLateAckWait{20};
/// How long to keep polling after the close notification, so that it leaves and the writes that cross it
/// arrive.
constexpr std::chrono::microseconds kCloseWait{10'000};

/// One of NIXL's notifications holds one or more of these.
struct Notification {
  enum Kind : std::uint32_t { kWrite, kPlainWrite, kAck, kClose };

  Kind kind;
  std::uint32_t tag = 0;
  std::uint64_t serial = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

std::string_view as_text(std::span<const Notification> notifications) {
  return {reinterpret_cast<const char*>(notifications.data()), notifications.size_bytes()};
}

struct Posted {
  RawRequest* request;
  std::uint64_t serial;
  std::int64_t bytes;
};

struct Remote {
  std::string name;
  Range region;
  std::deque<Write> waiting{};
  std::vector<Posted> posted{};                      ///< The writes that NIXL has not finished.
  std::map<std::uint64_t, std::uint32_t> unacked{};  ///< The cookies of the unacknowledged writes, by serial.
  std::vector<Notification> acks{};                  ///< The acknowledgements that are still to be sent.
  bool heard = false;
  std::optional<std::chrono::steady_clock::time_point> gone_since{};
  const char* why_gone = "";
};

class NixlRail final : public Rail {
 public:
  NixlRail(const BackendOptions& options, const Region& region, OnArrival on_arrival)
      : options_(options),
        region_{reinterpret_cast<std::uintptr_t>(region.base), region.bytes, region.cuda_device},
        on_arrival_(std::move(on_arrival)) {
    agent_.start(options.backend, options.params, options.variables);
    agent_.register_region(region_);
    address_ = encode({options.backend, region_, agent_.metadata()});
  }

  /// The close notification saves the peers from writing to a closed connection, which NIXL reports loudly or
  /// never.
  ~NixlRail() override {
    receive();
    const auto listens = [](const Remote& peer) { return peer.heard && !peer.gone_since; };
    for (const Remote& peer : peers_) {
      if (listens(peer)) agent_.notify(peer.name, as_text({{Notification{Notification::kClose}}}));
    }
    const auto end = std::chrono::steady_clock::now() + kCloseWait;
    while (std::ranges::any_of(peers_, listens) && std::chrono::steady_clock::now() < end) {
      std::this_thread::sleep_for(kCloseWait / 20);
      receive();
    }
    for (const Remote& peer : peers_) {
      for (const Posted& write : peer.posted) abandon(write.request);
    }
  }

  std::string address() const override { return address_; }
  std::int64_t max_write_bytes() const override { return std::int64_t{1} << 30; }
  int max_in_flight() const override { return kMaxInFlight; }
  std::string last_failure() const override { return last_failure_; }
  void use_plain_writes() override { plain_ = true; }

  int connect(const std::string& text) override {
    if (const auto known = by_address_.find(text); known != by_address_.end()) return known->second;
    const Address address = decode(text, options_.backend);
    const int number = static_cast<int>(peers_.size());
    peers_.push_back({agent_.load_peer(address.metadata), address.region});
    return by_address_[text] = by_name_[peers_.back().name] = number;
  }

  bool write(const Write& write) override {
    if (in_flight_ >= kMaxInFlight) return false;
    ++in_flight_;
    if (write.peer < 0 || std::cmp_greater_equal(write.peer, peers_.size())) {
      fail(write.peer, write.cookie, "it is not connected");
      return true;
    }
    Remote& peer = peers_[write.peer];
    if (write.bytes > max_write_bytes() || !region_.holds(write.from, write.bytes) ||
        !peer.region.holds(write.to, write.bytes)) {
      fail(write.peer, write.cookie,
           concat(write.bytes, " bytes from offset ", write.from, " to ", write.to, " are out of bounds"));
      return true;
    }
    if (!options_.nonblocking) receive();  // An unread close notification would make this write block.
    if (write.bytes <= kSmallWriteBytes && has_room(peer, write)) {
      post(peer, write);
    } else {
      peer.waiting.push_back(write);
      post_waiting(peer);
    }
    return true;
  }

  std::size_t poll(std::span<Event> events) override {
    receive();
    for (Remote& peer : peers_) {
      if (!peer.acks.empty() && !peer.gone_since && !agent_.notify(peer.name, as_text(peer.acks))) {
        mark_gone(peer, "NIXL cannot notify it");
      }
      peer.acks.clear();
      std::erase_if(peer.posted,
                    [&](const Posted& write) { return finish(peer, write, agent_.status(write.request)); });
      post_waiting(peer);
      if (peer.gone_since) fail_outstanding(peer);
    }
    const std::size_t count = std::min(events.size(), events_.size());
    for (Event& event : events.first(count)) {
      event = events_.front();
      events_.pop_front();
      if (event.kind != Event::Kind::kArrived) --in_flight_;
    }
    return count;
  }

 private:
  bool has_room(const Remote& peer, const Write& write) const {
    if (peer.gone_since || peer.posted.size() >= kMaxPostedToOne) return false;
    if (plain_ || write.bytes <= kSmallWriteBytes) return true;
    std::int64_t bytes = 0;
    for (const Posted& posted : peer.posted) bytes += posted.bytes;
    return bytes < options_.window_bytes;
  }

  void post_waiting(Remote& peer) {
    for (; !peer.waiting.empty() && has_room(peer, peer.waiting.front()); peer.waiting.pop_front()) {
      post(peer, peer.waiting.front());
    }
  }

  void post(Remote& peer, const Write& write) {
    const Notification notification{plain_ ? Notification::kPlainWrite : Notification::kWrite, write.tag,
                                    ++serial_, write.to, write.bytes};
    peer.unacked[notification.serial] = write.cookie;
    RawRequest* request =
        agent_.prepare(region_.part(write.from, write.bytes), peer.name,
                       peer.region.part(write.to, write.bytes), as_text({&notification, 1}));
    if (request == nullptr) return mark_gone(peer, "NIXL refused it, and has printed why");
    const Posted posted{request, notification.serial, write.bytes};
    if (!finish(peer, posted, agent_.post(request))) peer.posted.push_back(posted);
  }

  /// Returns whether NIXL has finished with the write.
  bool finish(Remote& peer, const Posted& write, Status status) {
    if (status == kInProgress) return false;
    if (status == kDone) {
      agent_.release(write.request);
      if (plain_) deliver(peer, write.serial);
    } else {
      abandon(write.request);
      mark_gone(peer, "NIXL has lost the connection");
    }
    return true;
  }

  /// LIBFABRIC would free a request that its completions still point to, so it is left to leak.
  void abandon(RawRequest* request) {
    if (options_.nonblocking) agent_.release(request);
  }

  void receive() {
    const bool clean = agent_.receive([&](const char* name, std::string_view text) {
      const auto known = by_name_.find(name);
      if (known == by_name_.end()) return;
      for (Notification notification{}; text.size() >= sizeof notification;
           text.remove_prefix(sizeof notification)) {
        std::memcpy(&notification, text.data(), sizeof notification);
        take(peers_[known->second], notification);
      }
    });
    // The other peers are not affected.
    if (!clean) last_failure_ = "NIXL reported an error on a connection, and has printed it";
  }

  void take(Remote& peer, const Notification& notification) {
    peer.heard = true;
    if (notification.kind == Notification::kAck) return deliver(peer, notification.serial);
    if (notification.kind == Notification::kClose) return mark_gone(peer, "it has closed");
    if (notification.kind > Notification::kPlainWrite ||
        !region_.holds(notification.offset, notification.bytes)) {
      return mark_gone(peer, "it sent a malformed notification");
    }
    if (on_arrival_) on_arrival_(notification.offset, notification.bytes);
    events_.push_back({Event::Kind::kArrived, notification.tag});
    if (notification.kind == Notification::kWrite) {
      peer.acks.push_back({Notification::kAck, 0, notification.serial});
    }
  }

  void deliver(Remote& peer, std::uint64_t serial) {
    if (const auto write = peer.unacked.extract(serial)) {
      events_.push_back({Event::Kind::kDelivered, write.mapped()});
    }
  }

  static void mark_gone(Remote& peer, const char* why) {
    if (peer.gone_since) return;
    peer.gone_since = std::chrono::steady_clock::now();
    peer.why_gone = why;
  }

  void fail_outstanding(Remote& peer) {
    const auto number = static_cast<int>(&peer - peers_.data());
    for (; !peer.waiting.empty(); peer.waiting.pop_front()) {
      fail(number, peer.waiting.front().cookie, peer.why_gone);
    }
    if (peer.unacked.empty() || std::chrono::steady_clock::now() - *peer.gone_since < kLateAckWait) {
      return;
    }
    for (const auto& [serial, cookie] : peer.unacked) fail(number, cookie, peer.why_gone);
    peer.unacked.clear();
  }

  void fail(int peer, std::uint32_t cookie, const std::string& cause) {
    last_failure_ = concat("a write to the rail's peer ", peer, " failed: ", cause);
    events_.push_back({Event::Kind::kFailed, cookie});
  }

  const BackendOptions options_;
  const Range region_;
  const OnArrival on_arrival_;
  Agent agent_;
  std::string address_;
  std::vector<Remote> peers_;
  std::map<std::string, int> by_address_;
  std::map<std::string, int, std::less<>> by_name_;
  std::deque<Event> events_;
  std::uint64_t serial_ = 0;
  int in_flight_ = 0;
  bool plain_ = false;
  std::string last_failure_;
};

}  // namespace

std::unique_ptr<Rail> open_rail(const BackendOptions& options, const Region& region, OnArrival on_arrival) {
  return std::make_unique<NixlRail>(options, region, std::move(on_arrival));
}

}  // namespace ferry::nixl
