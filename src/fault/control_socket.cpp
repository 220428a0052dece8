// The control socket's thread. It connects to a rank only while it has messages for it, and never blocks on
// one.
#include "fault/control_socket.hpp"

#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

namespace ferry {
namespace {

/// The limit in each direction, so that a large group stays within ulimit -n.
constexpr size_t kMaxConnections = 256;
/// A connection that makes no progress for this long is closed, to make room for another rank's.
constexpr std::chrono::seconds kMaxStuck{2};
constexpr std::chrono::milliseconds kReconnectDelay{20};
/// Any process can send a request, so it gets little room.
constexpr std::uint32_t kMaxRequestBytes = 1024;

Descriptor stream_socket(const SocketAddress& address) {
  return Descriptor(socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

/// A firewall's ICMP error gives ECONNREFUSED like a TCP reset, but from Linux 5.8 on also leaves an entry in
/// the error queue. It says nothing about the process, so the message is tried again.
bool was_rejected_by_icmp(const Descriptor& socket, const SocketAddress& address) {
  return socket && address.storage.ss_family != AF_UNIX && recv(socket.get(), nullptr, 0, MSG_ERRQUEUE) == 0;
}

/// IPv4 queues those errors unasked.
void queue_icmp_errors(const Descriptor& socket, const SocketAddress& address) {
  const int on = 1;
  if (address.storage.ss_family == AF_INET6) setsockopt(socket.get(), SOL_IPV6, IPV6_RECVERR, &on, sizeof on);
}

}  // namespace

std::string ControlSocket::Frame::around(const std::string& message, std::uint64_t secret, Kind kind) {
  const Frame frame{secret, kind, static_cast<std::uint32_t>(message.size())};
  return std::string(reinterpret_cast<const char*>(&frame), sizeof frame) + message;
}

ControlSocket::Answer ControlSocket::ask(const SocketAddress& address, const std::string& request,
                                         double timeout_seconds, const std::function<void()>& on_wait) {
  const Descriptor socket = stream_socket(address);
  if (connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS) return {errno};
  std::string unsent = Frame::around(request, 0, Frame::kRequest);
  std::string received;
  const Clock::time_point start = Clock::now();
  while (Clock::now() - start < std::chrono::duration<double>(timeout_seconds)) {
    pollfd watched{socket.get(), static_cast<short>(unsent.empty() ? POLLIN : POLLOUT), 0};
    if (poll(&watched, 1, 50) <= 0) {
      on_wait();
      continue;
    }
    std::array<char, 16384> chunk;
    const ssize_t count = unsent.empty() ? recv(socket.get(), chunk.data(), chunk.size(), 0)
                                         : ::send(socket.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN) continue;
    if (count <= 0) return {count < 0 ? errno : ECONNRESET};
    if (!unsent.empty()) {
      unsent.erase(0, count);
      continue;
    }
    if (received.append(chunk.data(), count).size() < sizeof(Frame)) continue;
    Frame frame{};
    std::memcpy(&frame, received.data(), sizeof frame);
    if (frame.bytes > kMaxFrameBytes) return {EPROTO};
    if (received.size() >= sizeof frame + frame.bytes) return {0, received.substr(sizeof frame, frame.bytes)};
  }
  return {ETIMEDOUT};
}

SocketAddress ControlSocket::listen(const SocketAddress& address) {
  const std::scoped_lock lock(mutex_);
  if (!wakeup_) wakeup_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  Descriptor socket = stream_socket(address);
  SocketAddress bound = address;
  if (!socket || !wakeup_ || bind(socket.get(), address.get(), address.length) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 || getsockname(socket.get(), bound.get(), &bound.length) != 0) {
    throw_system_error("opening the control socket", "raise ulimit -n, or set FERRY_CONTROL_INTERFACE");
  }
  listeners_.emplace_back(std::move(socket));
  wake();
  return bound;
}

ControlSocket::~ControlSocket() {
  thread_.request_stop();
  wake();
}

void ControlSocket::start(std::uint64_t secret, Handlers handlers) {
  secret_ = secret;
  handlers_ = std::move(handlers);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

void ControlSocket::send(int rank, const SocketAddress& address, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  Outgoing& outgoing = outgoing_[std::string(address.bytes())];
  outgoing.rank = rank;
  outgoing.address = address;
  outgoing.messages.push_back(Frame::around(message, secret_, Frame::kMessage));
  outgoing.last_posted = Clock::now();
  wake();
}

void ControlSocket::flush() {
  const Clock::time_point end = Clock::now() + std::chrono::seconds(1);
  while (!idle() && Clock::now() < end) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void ControlSocket::wake() const { eventfd_write(wakeup_.get(), 1); }

void ControlSocket::watch(int rank, const std::optional<SocketAddress>& address) {
  const std::scoped_lock lock(mutex_);
  if (address && address->storage.ss_family != AF_UNIX) {
    lifelines_.watch(rank, *address);
  } else {
    lifelines_.forget(rank);
  }
  wake();
}

bool ControlSocket::has_tried_lifelines() {
  const std::scoped_lock lock(mutex_);
  return lifelines_.all_tried();
}

void ControlSocket::serve_lifelines() {
  const std::scoped_lock lock(mutex_);
  lifelines_.serve(Frame::around("", secret_, Frame::kLifeline));
}

/// Within a host, nothing comes between the two sockets. Across hosts it takes the refusal and the end of the
/// lifeline together, since a proxy on the way could close that alone.
bool ControlSocket::has_ended(const Outgoing& refused) {
  const std::scoped_lock lock(mutex_);
  return refused.address.storage.ss_family == AF_UNIX || lifelines_.hung_up(refused.rank, refused.address);
}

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
    serve_lifelines();
    handlers_.on_tick();
    accept_connections();
    incoming_.remove_if([&](Incoming& incoming) { return !read_messages(incoming); });
    for (const Outgoing& refused : write_messages()) {
      handlers_.on_refusal(refused.rank, refused.address, has_ended(refused));
    }
    sleep(true);
  }
  incoming_.clear();
  can_accept_ = false;
  const Clock::time_point end = Clock::now() + std::chrono::milliseconds(100);
  for (write_messages(); !idle() && Clock::now() < end; write_messages()) sleep(false);
}

void ControlSocket::sleep(bool is_serving) {
  std::vector<pollfd> watched{{wakeup_.get(), POLLIN, 0}};
  for (const Incoming& incoming : incoming_) {
    watched.push_back(
        {incoming.socket.get(), static_cast<short>(incoming.answer.empty() ? POLLIN : POLLOUT), 0});
  }
  {
    const std::scoped_lock lock(mutex_);
    for (const Listener& listener : listeners_) {
      if (can_accept_) watched.push_back({listener.socket.get(), POLLIN, 0});
    }
    for (const auto& [address, outgoing] : outgoing_) {
      if (outgoing.socket) watched.push_back({outgoing.socket.get(), POLLOUT, 0});
    }
    if (is_serving) lifelines_.add_awaited(watched);
  }
  poll(watched.data(), watched.size(), idle() ? 50 : kReconnectDelay.count());
  eventfd_t wakeups = 0;
  eventfd_read(wakeup_.get(), &wakeups);
}

void ControlSocket::accept_connections() {
  const std::scoped_lock lock(mutex_);
  can_accept_ = true;
  for (const Listener& listener : listeners_) {
    while (incoming_.size() < kMaxConnections) {
      Descriptor socket(accept4(listener.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!socket) {
        can_accept_ = can_accept_ && errno == EAGAIN;
        break;
      }
      incoming_.push_back({std::move(socket), {}, Clock::now()});
    }
  }
  can_accept_ = can_accept_ && incoming_.size() < kMaxConnections;
}

bool ControlSocket::read_messages(Incoming& incoming) {
  if (!incoming.answer.empty()) return write_answer(incoming);
  std::array<char, 16384> chunk;
  const ssize_t count = recv(incoming.socket.get(), chunk.data(), chunk.size(), 0);
  if (count < 0) return errno == EAGAIN && Clock::now() - incoming.opened < 5 * kMaxStuck;
  std::string& bytes = incoming.bytes.append(chunk.data(), count);
  while (bytes.size() >= sizeof(Frame)) {
    Frame frame{};
    std::memcpy(&frame, bytes.data(), sizeof frame);
    if (frame.kind == Frame::kRequest ? frame.bytes > kMaxRequestBytes
                                      : frame.secret != secret_ || frame.bytes > kMaxFrameBytes) {
      return false;
    }
    if (frame.kind == Frame::kLifeline) {
      const std::scoped_lock lock(mutex_);
      lifelines_.hold(std::move(incoming.socket));
      return false;
    }
    if (bytes.size() < sizeof frame + frame.bytes) break;
    const std::string message = bytes.substr(sizeof frame, frame.bytes);
    if (frame.kind == Frame::kRequest) {
      incoming.answer = Frame::around(handlers_.on_request(message), 0, Frame::kRequest);
      return write_answer(incoming);
    }
    handlers_.on_message(message);
    bytes.erase(0, sizeof frame + frame.bytes);
    incoming.opened = Clock::now();
  }
  return count > 0;
}

bool ControlSocket::write_answer(Incoming& incoming) {
  std::string& answer = incoming.answer;
  const ssize_t count = ::send(incoming.socket.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
  if (count < 0) return errno == EAGAIN && Clock::now() - incoming.opened < 5 * kMaxStuck;
  return !answer.erase(0, count).empty();
}

std::vector<ControlSocket::Outgoing> ControlSocket::write_messages() {
  const std::scoped_lock lock(mutex_);
  size_t connections =
      std::ranges::count_if(outgoing_, [](const auto& entry) { return bool(entry.second.socket); });
  std::vector<Outgoing> refused;
  for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
    Outgoing& outgoing = entry->second;
    connections -= outgoing.socket ? 1 : 0;
    int error = write_messages(outgoing, connections < kMaxConnections);
    if (was_rejected_by_icmp(outgoing.socket, outgoing.address)) error = EHOSTUNREACH;
    if (error == ECONNREFUSED || outgoing.messages.empty() ||
        Clock::now() - outgoing.last_posted > retry_limit_) {
      if (error == ECONNREFUSED) refused.push_back(std::move(outgoing));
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
int ControlSocket::write_messages(Outgoing& outgoing, bool may_connect) {
  if (!outgoing.socket) {
    if (!may_connect || Clock::now() < outgoing.next_change) return 0;
    const SocketAddress& address = outgoing.address;
    outgoing.socket = stream_socket(address);
    queue_icmp_errors(outgoing.socket, address);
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
