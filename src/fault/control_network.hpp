// Carries control messages between the processes that now hold the ranks. It keeps the `Directory`, lets in
// a new process that has a ticket, and keeps out one that has been replaced.
//
// A process always listens on its own host. It opens a TCP port only once it has a peer on another host, or
// has made a ticket, whose holder may be anywhere.
//
// The class is not thread-safe. `FaultManager` calls it under a lock.
#pragma once

#include "fault/control_messages.hpp"
#include "fault/control_socket.hpp"
#include "fault/ticket.hpp"

namespace ferry {

class ControlNetwork {
 public:
  /// These run within the calls below.
  struct Hooks {
    /// Whether a new process may take this rank's place now.
    std::function<bool(int rank)> may_replace;
    std::function<void(int rank)> on_new_process;
    /// The rank may have missed earlier messages, because one of the two did not know the other.
    std::function<void(int rank)> on_contact;
    /// The place is empty, its process has closed or died, or a firewall pretends so.
    std::function<void(int rank)> on_refusal;
    /// It is certain that no process runs in the place. This may come without a refusal, on a peer's word.
    std::function<void(int rank)> on_ended;
    /// Another process has taken this one's place.
    std::function<void()> on_replaced;
  };

  ControlNetwork(int rank, int ranks, const Settings& settings, RunningClock::duration retry_limit,
                 Hooks hooks);

  /// That of FERRY_CONTROL_INTERFACE, if it is set. Throws if the interface has none.
  std::optional<SocketAddress> named_address() const;
  /// Collective over the first ranks. `interface` is the IP interface that the transport uses, if any.
  void open(const Group& group, bool one_host, const std::string& interface);
  /// For a new process, in place of `open`. It uses the ticket up.
  void redeem(const Ticket& ticket, const std::function<void()>& on_wait);
  /// After either of those. The handlers pass their arguments on to the three methods below.
  void start(ControlSocket::Handlers handlers) { socket_.start(secret_, std::move(handlers)); }

  /// Returns the message, unless it is malformed, from the wrong process, or only about the directory.
  std::optional<ControlMessage> receive(const std::string& text);
  std::string answer(const std::string& request);
  void note_refusal(int rank, const SocketAddress& address, bool has_ended);

  /// Returns the message's serial number. One that has a number already keeps it.
  uint64_t send(const RankSet& to, ControlMessage message);
  void wake() const { socket_.wake(); }
  /// Call this one without the lock.
  void flush() { socket_.flush(); }
  bool has_tried_lifelines() { return socket_.has_tried_lifelines(); }
  /// The entries of these ranks, for `ControlMessage::bytes`.
  std::string entries_of(const RankSet& ranks) const;

  /// Fills in the token and the inviter. An earlier ticket of this rank's for the place becomes void.
  void sign(Ticket& ticket);
  /// The places for which this rank has a ticket out.
  RankSet invited() const;
  void void_tickets(const RankSet& ranks);

 private:
  ControlEndpoint& own() { return directory_[rank_]; }
  /// Opens the TCP port, on the interface of the settings, or else at `address`.
  void listen_at(const SocketAddress& address);
  /// Takes the entry if it is newer than the directory's, and may be taken.
  void learn(const ControlEndpoint& entry);
  void listen_for(const ControlEndpoint& peer);
  void watch(const ControlEndpoint& peer);
  void introduce(const ControlEndpoint& to, const RankSet& ranks);
  void send_to(const ControlEndpoint& to, const std::string& text);

  const int rank_;
  const int ranks_;
  const Settings& settings_;
  const Hooks hooks_;
  uint64_t secret_ = 0;
  uint64_t serial_ = 0;
  Directory directory_;
  std::map<int, std::array<uint64_t, 2>> tokens_;  ///< By place.
  ControlSocket socket_;                           ///< It comes last, because its thread uses the rest.
};

}  // namespace ferry
