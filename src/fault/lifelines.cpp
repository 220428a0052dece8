#include "fault/lifelines.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>

namespace ferry {
namespace {

constexpr std::chrono::seconds kLifelineRetryDelay{1};
constexpr std::chrono::seconds kLifelineAnswerLimit{3};
/// Firewalls forget a connection that is quiet for a few minutes, and would then not let its end through.
constexpr int kKeepAliveSeconds = 30;

enum class Input { kNothing, kByte, kHangUp, kError };

/// After `kError`, `errno` has the cause.
Input read_byte(const Descriptor& socket) {
  char byte = 0;
  const ssize_t count = recv(socket.get(), &byte, 1, 0);
  if (count < 0) return errno == EAGAIN ? Input::kNothing : Input::kError;
  return count == 0 ? Input::kHangUp : Input::kByte;
}

}  // namespace

Lifelines::Connection::Connection(Descriptor opened) : socket(std::move(opened)) {
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, &kKeepAliveSeconds, sizeof kKeepAliveSeconds);
  setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPINTVL, &kKeepAliveSeconds, sizeof kKeepAliveSeconds);
}

void Lifelines::watch(int rank, const SocketAddress& address) {
  forget(rank);
  lines_[rank].address = address;
}

bool Lifelines::hung_up(int rank, const SocketAddress& address) {
  const auto found = lines_.find(rank);
  if (found == lines_.end() || found->second.address != address) return false;
  check_open_line(found->second);
  return found->second.hung_up;
}

bool Lifelines::all_tried() const {
  return std::ranges::all_of(lines_, [](const auto& entry) { return entry.second.tried; });
}

void Lifelines::hold(Descriptor socket) {
  // From the answer on, only the end of this exchange or of the connection may close it.
  const char answer = 1;
  if (send(socket.get(), &answer, 1, MSG_NOSIGNAL) == 1) held_.emplace_back(std::move(socket));
}

void Lifelines::serve(const std::string& header) {
  for (auto& [rank, line] : lines_) {
    const int error = advance(line, header);
    if (error == 0) continue;
    disconnect(line);
    if (line.hung_up && error == ECONNREFUSED) line.state = Line::State::kEnded;
  }
  if (Clock::now() < next_check_) return;
  next_check_ = Clock::now() + kLifelineRetryDelay;
  for (auto& [rank, line] : lines_) check_open_line(line);
  held_.remove_if([](const Connection& held) { return read_byte(held.socket) >= Input::kHangUp; });
}

void Lifelines::add_awaited(std::vector<pollfd>& awaited) const {
  for (const auto& [rank, line] : lines_) {
    if (!line.connection || line.state == Line::State::kOpen) continue;
    const auto events = static_cast<short>(line.state == Line::State::kConnecting ? POLLOUT : POLLIN);
    awaited.push_back({line.connection->socket.get(), events, 0});
  }
}

int Lifelines::advance(Line& line, const std::string& header) {
  using State = Line::State;
  if (line.state == State::kUnconnected && Clock::now() >= line.next_change) {
    Descriptor opened(socket(line.address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!opened) return errno;
    const int number = line.connection.emplace(std::move(opened)).socket.get();
    if (connect(number, line.address.get(), line.address.length) != 0 && errno != EINPROGRESS) return errno;
    line.state = State::kConnecting;
    line.next_change = Clock::now() + kLifelineAnswerLimit;
  }
  if (!line.connection || line.state == State::kOpen) return 0;

  const Descriptor& connected = line.connection->socket;
  if (line.state == State::kConnecting) {
    // A new connection has room for all of it.
    const ssize_t count = send(connected.get(), header.data(), header.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) return errno;
    if (count >= 0) line.state = State::kHeaderSent;
  } else if (const Input input = read_byte(connected); input == Input::kByte) {
    line.state = State::kOpen;
    line.tried = true;
    line.hung_up = false;
    return 0;
  } else if (input != Input::kNothing) {
    // Until it has answered, a healthy process may hang up too, as when the header came late.
    return ECONNRESET;
  }
  return Clock::now() < line.next_change ? 0 : ETIMEDOUT;
}

void Lifelines::check_open_line(Line& line) {
  if (!line.connection || line.state != Line::State::kOpen) return;
  const Input input = read_byte(line.connection->socket);
  if (input < Input::kHangUp) return;
  line.hung_up = input == Input::kHangUp;
  disconnect(line);
}

void Lifelines::disconnect(Line& line) {
  line.connection.reset();
  line.state = Line::State::kUnconnected;
  line.next_change = Clock::now() + kLifelineRetryDelay;
  line.tried = true;
}

}  // namespace ferry
