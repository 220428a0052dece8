// Idle TCP connections to ranks on other hosts, which tell a process that has ended from one that is cut off.
//
// A host refuses connections to a process that has ended, but a firewall can forge that reset. What a
// firewall does not send is the orderly end of an open connection (a FIN), with which the kernel closes the
// sockets of any process, even one that was killed. It sends a reset instead if the socket has unread data,
// so a lifeline carries nothing after its header and the answer to that.
//
// The class is not thread-safe. `ControlSocket` calls it under a lock.
#pragma once

#include <poll.h>

#include <list>
#include <map>
#include <optional>

#include "bootstrap/fork_guard.hpp"
#include "bootstrap/running_clock.hpp"
#include "bootstrap/socket_address.hpp"

namespace ferry {

class Lifelines {
 public:
  /// Whether a rank keeps a lifeline to another. In a large group that is every nth, to stay within
  /// ulimit -n. Any n consecutive ranks then watch the whole group between them.
  static bool watches(int rank, int other, int ranks) {
    constexpr int kMaxWatched = 64;
    return (rank - other) % ((ranks + kMaxWatched - 1) / kMaxWatched) == 0;
  }

  /// Keeps a lifeline to the rank at this address, in place of any to the rank's earlier process.
  void watch(int rank, const SocketAddress& address);
  void forget(int rank) { lines_.erase(rank); }
  /// Whether the process at this address has closed its end in good order, and none has answered since.
  bool hung_up(int rank, const SocketAddress& address);
  /// Whether each lifeline has been made, or has failed once.
  bool all_tried() const;

  /// Takes the other end of a peer's lifeline, whose header has been read, and answers that.
  void hold(Descriptor socket);

  /// Never blocks. It makes the lifelines that are missing, each of which begins with `header`.
  void serve(const std::string& header);
  /// Adds the sockets for which `serve` waits.
  void add_awaited(std::vector<pollfd>& awaited) const;

 private:
  using Clock = RunningClock;

  struct Connection {
    explicit Connection(Descriptor opened);

    Descriptor socket;
    /// Otherwise a forked child would keep it open for a rank that has died.
    ClosedInChildren closed_in_children{socket};
  };

  struct Line {
    enum class State { kUnconnected, kConnecting, kHeaderSent, kOpen, kEnded };

    SocketAddress address;
    State state = State::kUnconnected;
    std::optional<Connection> connection;
    Clock::time_point next_change;  ///< When to connect, or to give up on the answer.
    bool tried = false;
    bool hung_up = false;
  };

  /// Returns the error that ends the attempt, or 0.
  static int advance(Line& line, const std::string& header);
  static void check_open_line(Line& line);
  static void disconnect(Line& line);

  std::map<int, Line> lines_;  ///< By rank.
  std::list<Connection> held_;
  Clock::time_point next_check_;
};

}  // namespace ferry
