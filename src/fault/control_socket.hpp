// An out-of-band channel for short messages between any two ranks, on Ferry's own sockets. It still works
// when a dead rank has broken the application's process group. Only the `Lifelines` stay open, and no
// call's data passes through it.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "bootstrap/fork_guard.hpp"
#include "bootstrap/running_clock.hpp"
#include "bootstrap/socket_address.hpp"
#include "fault/lifelines.hpp"

namespace ferry {

class ControlSocket {
 public:
  using Clock = RunningClock;
  static constexpr std::uint32_t kMaxFrameBytes = 4 << 20;

  /// The handlers run in the control socket's thread, and may call `send`.
  struct Handlers {
    /// Runs at least every 50 ms, before any messages that have arrived are handled.
    std::function<void()> on_tick;
    std::function<void(const std::string& message)> on_message;
    /// Answers `ask`, which any process can call.
    std::function<std::string(const std::string& request)> on_request;
    /// A connection to this address of the rank was refused. `has_ended` says that this is known to be
    /// because the process has closed or died, and not the work of a firewall.
    std::function<void(int rank, const SocketAddress& address, bool has_ended)> on_refusal;
  };

  struct Answer {
    int error = 0;  ///< As in `errno`.
    std::string bytes{};
  };

  /// A message is retried for up to `retry_limit`.
  explicit ControlSocket(Clock::duration retry_limit) : retry_limit_(retry_limit) {}
  ControlSocket(const ControlSocket&) = delete;
  /// Gives the last messages a moment to leave.
  ~ControlSocket();

  /// For a process that lacks the secret: sends a short request, and waits for the answer.
  static Answer ask(const SocketAddress& address, const std::string& request, double timeout_seconds,
                    const std::function<void()>& on_wait);

  /// Listens at one more address, and returns it with its port. After the first, any thread may call this.
  SocketAddress listen(const SocketAddress& address);
  void start(std::uint64_t secret, Handlers handlers);
  /// Any thread may call this, and it never blocks. Messages may overtake each other.
  void send(int rank, const SocketAddress& address, const std::string& message);
  /// Waits until all messages have left, for up to a second. No handler may be held up meanwhile.
  void flush();
  /// Makes the thread run `on_tick` now.
  void wake() const;

  /// Keeps a lifeline to the rank's present process, if that is on another host. Any thread may call these.
  void watch(int rank, const std::optional<SocketAddress>& address);
  /// See `Lifelines::all_tried`.
  bool has_tried_lifelines();

 private:
  /// Precedes each message. Only the ranks of the group know the secret.
  struct Frame {
    enum Kind : std::uint32_t {
      kMessage,
      kRequest,   ///< For `ask` and its answer, which have no secret.
      kLifeline,  ///< The header of one, after which the connection carries nothing.
    };

    std::uint64_t secret;
    std::uint32_t kind;
    std::uint32_t bytes;

    static std::string around(const std::string& message, std::uint64_t secret, Kind kind);
  };

  struct Listener {
    explicit Listener(Descriptor opened) : socket(std::move(opened)) {}

    Descriptor socket;
    /// Otherwise a forked child would accept messages for a rank that has died.
    ClosedInChildren closed_in_children{socket};
  };

  /// The messages that are queued for one process.
  struct Outgoing {
    int rank = 0;
    SocketAddress address;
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
    std::string answer{};  ///< What is left to send of one. The connection ends with it.
  };

  void serve(const std::stop_token& stop);
  /// Returns those whose connection was refused.
  std::vector<Outgoing> write_messages();
  static int write_messages(Outgoing& outgoing, bool may_connect);
  bool has_ended(const Outgoing& refused);
  void serve_lifelines();
  void accept_connections();
  /// These two return whether the connection stays among the incoming ones.
  bool read_messages(Incoming& incoming);
  static bool write_answer(Incoming& incoming);
  void sleep(bool is_serving);
  bool idle();

  const Clock::duration retry_limit_;
  std::uint64_t secret_ = 0;
  Descriptor wakeup_;
  Handlers handlers_;
  std::list<Incoming> incoming_;
  bool can_accept_ = true;

  std::mutex mutex_;  ///< Guards the next three.
  std::list<Listener> listeners_;
  std::map<std::string, Outgoing> outgoing_;  ///< By address.
  Lifelines lifelines_;
  std::jthread thread_;
};

}  // namespace ferry
