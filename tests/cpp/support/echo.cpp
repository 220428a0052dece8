// Starts the child process, and holds the two programs that it can run.
#include "support/echo.hpp"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <utility>

#include "support/providers.hpp"

namespace ferry::test {
namespace {

/// The child exits after this long, which bounds every wait for it.
constexpr unsigned kLifeSeconds = 120;

void send_text(int socket, const std::string& text) { send(socket, text.data(), text.size(), MSG_NOSIGNAL); }

std::string receive_text(int socket) {
  std::array<char, 16384> text{};
  const ssize_t bytes = recv(socket, text.data(), text.size(), 0);
  if (bytes <= 0) throw Error("the test's other process has ended");
  return {text.data(), static_cast<std::size_t>(bytes)};
}

/// The child's side of `PeerProcess::connect`.
int connect_to_parent(RailEndpoint& endpoint) {
  send_text(STDIN_FILENO, endpoint.rail->address());
  const int peer = endpoint.rail->connect(receive_text(STDIN_FILENO));
  send_text(STDIN_FILENO, "connected");
  return peer;
}

[[noreturn]] void stop_until_killed() {
  send_text(STDIN_FILENO, "stopped");
  pause();
  _exit(0);
}

}  // namespace

int count_files(const std::string& address) {
  const std::size_t start = address.find("ferry-");
  if (start == std::string::npos) return 0;
  const std::string name = address.substr(start, address.find('\0', start) - start);
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    count += entry.path().filename().string().starts_with(name) ? 1 : 0;
  }
  return count;
}

void Echo::serve(const std::string& provider) {
  alarm(kLifeSeconds);
  RailEndpoint endpoint(*provider_named(provider), kBytes);
  const int peer = connect_to_parent(endpoint);
  bool answered = false;
  eventually([&] {
    endpoint.poll();
    if (!answered && !endpoint.arrived.empty()) {
      answered = endpoint.rail->write({peer, 0, kAnswerOffset, kBytes, 0, 0});
    }
    return !endpoint.delivered.empty();
  });
  stop_until_killed();
}

void Sender::serve(const std::string& provider) {
  alarm(kLifeSeconds);
  // The parent writes to the first bytes, so the sources lie behind them.
  RailEndpoint endpoint(*provider_named(provider), (1 + kWrites) * kBytes);
  const int peer = connect_to_parent(endpoint);
  std::uint32_t sent = 0;
  const auto send_all = [&] {
    endpoint.poll();
    for (; !endpoint.arrived.empty() && sent < kWrites; ++sent) {
      const std::uint32_t tag = endpoint.arrived[0] + sent;
      const std::int64_t from = (1 + sent) * kBytes;
      std::memset(endpoint.memory(from, kBytes).data(), std::to_integer<int>(content(tag)), kBytes);
      if (!endpoint.rail->write({peer, from, tag * kBytes, kBytes, tag, sent})) break;
    }
    return endpoint.delivered.size() == kWrites;
  };
  if (!eventually(send_all, kLifeSeconds)) _exit(1);
  stop_until_killed();
}

PeerProcess::PeerProcess(const char* option, const std::string& provider) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw Error("socketpair failed");
  }
  socket_ = ends[0];
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const std::array<const char*, 4> words{"/proc/self/exe", option, provider.c_str(), nullptr};
  const int result =
      posix_spawn(&process_, words[0], &actions, nullptr, const_cast<char* const*>(words.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (result != 0) throw Error("the test cannot start a process");
  address_ = receive_text(socket_);
}

PeerProcess::~PeerProcess() {
  kill();
  close(socket_);
}

int PeerProcess::connect(RailEndpoint& endpoint) const {
  send_text(socket_, endpoint.rail->address());
  receive_text(socket_);
  return endpoint.rail->connect(address_);
}

bool PeerProcess::stopped() const {
  char first = 0;
  return recv(socket_, &first, 1, MSG_DONTWAIT | MSG_PEEK) > 0;
}

void PeerProcess::kill() {
  if (process_ == 0) return;
  ::kill(process_, SIGKILL);
  waitpid(std::exchange(process_, 0), nullptr, 0);
}

}  // namespace ferry::test
