// The control socket's thread. It connects to a rank only while it has messages for it, and never blocks on
// one.
#include "fault/control_socket.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

#include "bootstrap/agree.hpp"

namespace ferry {
namespace {

/// The limit in each direction, so that a large group stays within ulimit -n.
constexpr size_t kMaxConnections = 256;
/// A connection that makes no progress for this long is closed, to make room for another rank's.
constexpr std::chrono::seconds kMaxStuck{2};
constexpr std::chrono::milliseconds kReconnectDelay{20};

Descriptor stream_socket(const SocketAddress& address) {
  return Descriptor(socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

}  // namespace

ControlSocket::ControlSocket(const Group& group, const SocketAddress& address, Clock::duration retry_limit)
    : rank_(group.rank), retry_limit_(retry_limit) {
  struct Listener {
    SocketAddress address;
    std::uint64_t secret;
  };
  const std::vector<Listener> listeners = agree(group, [&] {
    Listener listener{address, random_word()};
    listener_ = stream_socket(address);
    wakeup_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!listener_ || !wakeup_ || bind(listener_.get(), address.get(), address.length) != 0 ||
        listen(listener_.get(), SOMAXCONN) != 0 ||
        getsockname(listener_.get(), listener.address.get(), &listener.address.length) != 0) {
      throw_system_error("opening the control socket", "raise ulimit -n, or set FERRY_CONTROL_INTERFACE");
    }
    closed_in_children_.emplace(listener_);
    return listener;
  });
  secret_ = listeners[0].secret;
  for (const Listener& listener : listeners) {
    if (!listener.address.is_like(address)) {
      throw SetupError(
          concat("rank ", addresses_.size(),
                 " sent a malformed control address; run the same version of Ferry on all ranks"));
    }
    addresses_.push_back(listener.address);
  }
}

ControlSocket::~ControlSocket() {
  thread_.request_stop();
  wake();
}

void ControlSocket::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

void ControlSocket::send(int rank, const std::string& message) {
  const Frame frame{secret_, static_cast<std::uint32_t>(rank_), static_cast<std::uint32_t>(message.size())};
  const std::scoped_lock lock(mutex_);
  Outgoing& outgoing = outgoing_[rank];
  outgoing.messages.push_back(std::string(reinterpret_cast<const char*>(&frame), sizeof frame) + message);
  outgoing.last_posted = Clock::now();
  wake();
}

void ControlSocket::wake() const { eventfd_write(wakeup_.get(), 1); }

bool ControlSocket::idle() {
  const std::scoped_lock lock(mutex_);
  return outgoing_.empty();
}

void ControlSocket::serve(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "ferry-control");
  // Block all signals here, so that Ctrl-C reaches the thread that waits in a call.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  while (!stop.stop_requested()) {
    handlers_.on_tick();
    accept_connections();
    incoming_.remove_if([&](Incoming& incoming) { return !read_messages(incoming); });
    for (const int rank : write_messages()) handlers_.on_refusal(rank);
    sleep();
  }
  incoming_.clear();
  can_accept_ = false;
  const Clock::time_point end = Clock::now() + std::chrono::milliseconds(100);
  for (write_messages(); !idle() && Clock::now() < end; write_messages()) sleep();
}

void ControlSocket::sleep() {
  std::vector<pollfd> watched{{wakeup_.get(), POLLIN, 0}, {can_accept_ ? listener_.get() : -1, POLLIN, 0}};
  for (const Incoming& incoming : incoming_) watched.push_back({incoming.socket.get(), POLLIN, 0});
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [rank, outgoing] : outgoing_) {
      if (outgoing.socket) watched.push_back({outgoing.socket.get(), POLLOUT, 0});
    }
  }
  poll(watched.data(), watched.size(), idle() ? 50 : kReconnectDelay.count());
  eventfd_t wakeups = 0;
  eventfd_read(wakeup_.get(), &wakeups);
}

void ControlSocket::accept_connections() {
  for (can_accept_ = false; incoming_.size() < kMaxConnections;) {
    Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      can_accept_ = errno == EAGAIN;
      return;
    }
    incoming_.push_back({std::move(socket), {}, Clock::now()});
  }
}

bool ControlSocket::read_messages(Incoming& incoming) const {
  std::array<char, 16384> chunk;
  const ssize_t count = recv(incoming.socket.get(), chunk.data(), chunk.size(), 0);
  if (count < 0) return errno == EAGAIN && Clock::now() - incoming.opened < 5 * kMaxStuck;
  std::string& bytes = incoming.bytes.append(chunk.data(), count);
  while (bytes.size() >= sizeof(Frame)) {
    Frame frame{};
    std::memcpy(&frame, bytes.data(), sizeof frame);
    if (frame.secret != secret_ || frame.sender >= addresses_.size() || frame.bytes > kMaxFrameBytes) {
      return false;
    }
    if (bytes.size() < sizeof frame + frame.bytes) break;
    handlers_.on_message(static_cast<int>(frame.sender), bytes.substr(sizeof frame, frame.bytes));
    bytes.erase(0, sizeof frame + frame.bytes);
    incoming.opened = Clock::now();
  }
  return count > 0;
}

std::vector<int> ControlSocket::write_messages() {
  const std::scoped_lock lock(mutex_);
  size_t connections =
      std::ranges::count_if(outgoing_, [](const auto& entry) { return bool(entry.second.socket); });
  std::vector<int> refused;
  for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
    auto& [rank, outgoing] = *entry;
    connections -= outgoing.socket ? 1 : 0;
    const int error = write_messages(rank, outgoing, connections < kMaxConnections);
    if (error == ECONNREFUSED) refused.push_back(rank);
    if (error == ECONNREFUSED || outgoing.messages.empty() ||
        Clock::now() - outgoing.last_posted > retry_limit_) {
      entry = outgoing_.erase(entry);
      continue;
    }
    if (error != 0) {
      outgoing.socket = {};
      outgoing.written = 0;
      outgoing.next_change = Clock::now() + (error == ETIMEDOUT ? kMaxStuck : kReconnectDelay);
    }
    connections += outgoing.socket ? 1 : 0;
    ++entry;
  }
  return refused;
}

/// Returns the error that ends the connection, or 0.
int ControlSocket::write_messages(int rank, Outgoing& outgoing, bool may_connect) {
  if (!outgoing.socket) {
    if (!may_connect || Clock::now() < outgoing.next_change) return 0;
    const SocketAddress& address = addresses_[rank];
    outgoing.socket = stream_socket(address);
    outgoing.next_change = Clock::now() + kMaxStuck;
    if (connect(outgoing.socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS) {
      return errno;
    }
  }
  while (!outgoing.messages.empty()) {
    const std::string& message = outgoing.messages.front();
    const ssize_t count = ::send(outgoing.socket.get(), message.data() + outgoing.written,
                                 message.size() - outgoing.written, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) return errno;
    if (count < 0) return Clock::now() < outgoing.next_change ? 0 : ETIMEDOUT;
    outgoing.next_change = Clock::now() + kMaxStuck;
    outgoing.written += count;
    if (outgoing.written < message.size()) continue;
    outgoing.messages.pop_front();
    outgoing.written = 0;
  }
  return 0;
}

}  // namespace ferry
