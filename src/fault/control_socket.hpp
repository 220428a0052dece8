// Short control messages between any two ranks, on sockets of Ferry's own. They work when the application's
// group no longer does, because a rank of it is dead. No connection stays open, and no call's data passes
// here.
#pragma once

#include <chrono>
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

  /// They run in the control socket's thread, and may `send`.
  struct Handlers {
    std::function<void()> on_tick;  ///< At least every 50 ms, and before the control messages of that moment.
    std::function<void(int sender, const std::string& message)> on_message;
    std::function<void(int rank)> on_refusal;  ///< Nobody listens there: the rank has closed or died.
  };

  /// Collective. Each rank listens at its own `address`. A control message is tried for `retry_limit`.
  ControlSocket(const Group& group, const SocketAddress& address, Clock::duration retry_limit);
  ControlSocket(const ControlSocket&) = delete;
  /// Gives the last control messages a moment to leave.
  ~ControlSocket();

  void start(Handlers handlers);
  /// In any thread, and never waits. Control messages may overtake each other.
  void send(int rank, const std::string& message);
  /// Has the thread tick now.
  void wake() const;

 private:
  /// Opens each control message. Only ranks of the group know the secret.
  struct Frame {
    std::uint64_t secret;
    std::uint32_t sender;
    std::uint32_t bytes;
  };

  /// The control messages for one rank.
  struct Outgoing {
    std::deque<std::string> messages;
    size_t written = 0;  ///< Of the first.
    Descriptor socket;
    Clock::time_point last_posted;
    Clock::time_point next_change;  ///< When to connect, or to give a connection up that makes no progress.
  };

  struct Incoming {
    Descriptor socket;
    std::string bytes;
    Clock::time_point opened;
  };

  void serve(const std::stop_token& stop);
  /// Returns the ranks that refused.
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
      closed_in_children_;  ///< Or a child would take the control messages for a dead rank.
  Descriptor wakeup_;
  Handlers handlers_;
  std::list<Incoming> incoming_;
  bool can_accept_ = true;

  std::mutex mutex_;  ///< Of `outgoing_`.
  std::map<int, Outgoing> outgoing_;
  std::jthread thread_;
};

}  // namespace ferry
