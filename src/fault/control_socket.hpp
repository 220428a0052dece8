// An out-of-band channel for short messages between any two ranks, on Ferry's own sockets. It still works
// when a dead rank has broken the application's process group. No connection stays open, and no call's data
// passes through it.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "bootstrap/fork_guard.hpp"
#include "bootstrap/running_clock.hpp"
#include "bootstrap/socket_address.hpp"
#include "ferry/group.hpp"

namespace ferry {

class ControlSocket {
 public:
  using Clock = RunningClock;
  static constexpr std::uint32_t kMaxFrameBytes = 4 << 20;

  /// The handlers run in the control socket's thread, and may call `send`.
  struct Handlers {
    /// Runs at least every 50 ms, before any messages that have arrived are handled.
    std::function<void()> on_tick;
    std::function<void(int sender, const std::string& message)> on_message;
    /// Nothing listens at the rank's address, so it has closed or died.
    std::function<void(int rank)> on_refusal;
  };

  /// Collective. Each rank listens at its own `address`. A message is retried for up to `retry_limit`.
  ControlSocket(const Group& group, const SocketAddress& address, Clock::duration retry_limit);
  ControlSocket(const ControlSocket&) = delete;
  /// Gives the last messages a moment to leave.
  ~ControlSocket();

  void start(Handlers handlers);
  /// Any thread may call this, and it never blocks. Messages may overtake each other.
  void send(int rank, const std::string& message);
  /// Makes the thread run `on_tick` now.
  void wake() const;

 private:
  /// Precedes each message. Only the ranks of the group know the secret.
  struct Frame {
    std::uint64_t secret;
    std::uint32_t sender;
    std::uint32_t bytes;
  };

  /// The messages that are queued for one rank.
  struct Outgoing {
    std::deque<std::string> messages;
    size_t written = 0;  ///< How many bytes of the first message have been sent.
    Descriptor socket;
    Clock::time_point last_posted;
    Clock::time_point next_change;  ///< When to connect, or to drop a connection that makes no progress.
  };

  struct Incoming {
    Descriptor socket;
    std::string bytes;
    Clock::time_point opened;
  };

  void serve(const std::stop_token& stop);
  /// Returns the ranks that refused the connection.
  std::vector<int> write_messages();
  int write_messages(int rank, Outgoing& outgoing, bool may_connect);
  void accept_connections();
  /// Returns whether the connection stays open.
  bool read_messages(Incoming& incoming) const;
  void sleep();
  bool idle();

  const int rank_;
  const Clock::duration retry_limit_;
  std::uint64_t secret_ = 0;
  std::vector<SocketAddress> addresses_;
  Descriptor listener_;
  std::optional<ClosedInChildren>
      closed_in_children_;  ///< Otherwise a forked child would accept messages for a rank that has died.
  Descriptor wakeup_;
  Handlers handlers_;
  std::list<Incoming> incoming_;
  bool can_accept_ = true;

  std::mutex mutex_;  ///< Guards `outgoing_`.
  std::map<int, Outgoing> outgoing_;
  std::jthread thread_;
};

}  // namespace ferry
