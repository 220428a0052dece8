#include "fault/control_network.hpp"

#include <cerrno>
#include <system_error>

#include "bootstrap/agree.hpp"
#include "bootstrap/host_id.hpp"
#include "common/log.hpp"

namespace ferry {

ControlNetwork::ControlNetwork(int rank, int ranks, const Settings& settings,
                               RunningClock::duration retry_limit, Hooks hooks)
    : rank_(rank),
      ranks_(ranks),
      settings_(settings),
      hooks_(std::move(hooks)),
      directory_(ranks),
      socket_(retry_limit) {
  for (int each = 0; each < ranks; ++each) directory_[each].rank = each;
  own().host = host_id();
  own().local_name = random_word();
}

std::optional<SocketAddress> ControlNetwork::named_address() const {
  const std::string& named = settings_.control_interface;
  if (named.empty()) return std::nullopt;
  const SocketAddress address = SocketAddress::on_interface(named);
  if (address.length != 0) return address;
  throw Error(concat("FERRY_CONTROL_INTERFACE is \"", named,
                     "\", which is not up with an address; name an interface that reaches the other hosts"));
}

void ControlNetwork::listen_at(const SocketAddress& address) {
  const SocketAddress chosen = named_address().value_or(address);
  if (chosen.length != 0) own().set_ip(socket_.listen(chosen));
}

void ControlNetwork::open(const Group& group, bool one_host, const std::string& interface) {
  struct Listener {
    ControlEndpoint endpoint;
    uint64_t secret;
  };
  const std::vector<Listener> listeners = agree(group, [&] {
    socket_.listen(SocketAddress::on_host(own().local_name));
    if (!one_host) {
      const SocketAddress address = SocketAddress::on_interface(interface);
      listen_at(address.length != 0
                    ? address
                    : SocketAddress::on_interface(outward_interface(settings_.interface_list)));
      if (!own().has_ip()) throw Error("no interface has an address; name one in FERRY_CONTROL_INTERFACE");
    }
    own().incarnation = ControlEndpoint::incarnation_after(0, 0);
    return Listener{own(), random_word()};
  });
  secret_ = listeners[0].secret;
  for (int rank = 0; rank < group.size; ++rank) {
    const ControlEndpoint& entry = listeners[rank].endpoint;
    if (!entry.valid_for(ranks_) || entry.rank != rank) {
      throw SetupError(concat(
          "rank ", rank, " sent a malformed control address; run the same version of Ferry on all ranks"));
    }
    if (rank == rank_) continue;
    directory_[rank] = entry;
    watch(entry);
  }
}

void ControlNetwork::redeem(const Ticket& ticket, const std::function<void()>& on_wait) {
  const std::string inviter = concat("rank ", ticket.inviter.rank, ", which made the ticket, ");
  const std::optional<SocketAddress> address = ticket.inviter.address_from(own().host);
  if (!address) {
    throw Error(inviter + "is on another host, and has no network interface; join on its host");
  }
  socket_.listen(SocketAddress::on_host(own().local_name));
  if (ticket.inviter.host != own().host) listen_at(SocketAddress::source_for(*address));

  const std::string request = serialize(TicketRequest{{ticket.token[0], ticket.token[1]}, own()});
  const auto [error, bytes] =
      ControlSocket::ask(*address, request, ticket.invitation.config.timeout_seconds, on_wait);
  if (error == ECONNREFUSED) throw Error(inviter + "has closed or died; ask another member for a ticket");
  const std::optional<TicketReply> reply = TicketReply::decode(bytes, ranks_);
  if (error != 0 || !reply) {
    throw Error(concat(inviter, "did not answer",
                       error != 0 ? concat(" (", std::generic_category().message(error), ")") : "",
                       "; check that it runs, and that its FERRY_CONTROL_INTERFACE reaches this host"));
  }
  if (reply->directory.empty()) {
    throw Error(inviter +
                "refuses it: it was used already, a later one has replaced it, the place is taken, " +
                "or that rank is excluded. Ask a member for a new ticket");
  }
  secret_ = reply->secret;
  directory_ = reply->directory;
  // No message of this process can then be taken for one of the place's earlier processes.
  serial_ = own().incarnation;
  for (const ControlEndpoint& peer : reply->directory) {
    listen_for(peer);
    watch(peer);
  }
}

void ControlNetwork::sign(Ticket& ticket) {
  if (!own().has_ip()) listen_at(SocketAddress::on_interface(outward_interface(settings_.interface_list)));
  ticket.inviter = own();
  tokens_[ticket.invitation.rank] = {random_word(), random_word()};
  std::ranges::copy(tokens_[ticket.invitation.rank], ticket.token);
}

RankSet ControlNetwork::invited() const {
  RankSet ranks;
  for (const auto& [rank, token] : tokens_) ranks.set(rank);
  return ranks;
}

void ControlNetwork::void_tickets(const RankSet& ranks) {
  std::erase_if(tokens_, [&](const auto& entry) { return ranks[entry.first]; });
}

std::string ControlNetwork::answer(const std::string& request) {
  const std::optional<TicketRequest> asked = TicketRequest::decode(request, ranks_);
  const auto found = asked ? tokens_.find(asked->endpoint.rank) : tokens_.end();
  // The comparison takes the same time for any token.
  if (!asked || found == tokens_.end() ||
      ((found->second[0] ^ asked->token[0]) | (found->second[1] ^ asked->token[1])) != 0 ||
      !hooks_.may_replace(found->first)) {
    return serialize(TicketReply{});
  }
  tokens_.erase(found);
  ControlEndpoint entry = asked->endpoint;
  entry.incarnation = ControlEndpoint::incarnation_after(directory_[entry.rank].incarnation, random_word());
  learn(entry);
  for (const ControlEndpoint& peer : directory_) {
    if (peer.rank != rank_ && peer.rank != entry.rank) introduce(peer, RankSet().set(entry.rank));
  }
  return serialize(TicketReply{secret_, directory_});
}

void ControlNetwork::learn(const ControlEndpoint& entry) {
  const ControlEndpoint known = directory_[entry.rank];
  const bool is_new = entry.incarnation > known.incarnation;
  if (entry.rank == rank_) {
    if (is_new) hooks_.on_replaced();
    return;
  }
  const bool now_listens = entry.incarnation == known.incarnation && entry.has_ip() && !known.has_ip();
  if (is_new ? !hooks_.may_replace(entry.rank) : !now_listens) return;
  directory_[entry.rank] = entry;
  listen_for(entry);
  watch(entry);
  if (is_new) {
    introduce(known, RankSet().set(entry.rank));
    hooks_.on_new_process(entry.rank);
  }
  introduce(entry, {});
  hooks_.on_contact(entry.rank);
}

void ControlNetwork::listen_for(const ControlEndpoint& peer) {
  if (own().has_ip() || peer.host == own().host || !peer.has_ip()) return;
  try {
    listen_at(SocketAddress::source_for(peer.ip_address()));
  } catch (const Error& error) {
    // The peer then misses this rank at the rendezvous, and its error names it.
    log(settings_, LogLevel::kWarn, rank_, "rank ", peer.rank, " cannot reach this rank: ", error.what());
  }
}

void ControlNetwork::watch(const ControlEndpoint& peer) {
  if (Lifelines::watches(rank_, peer.rank, ranks_)) socket_.watch(peer.rank, peer.address_from(own().host));
}

std::optional<ControlMessage> ControlNetwork::receive(const std::string& text) {
  std::optional<ControlMessage> message = decode(text, ranks_);
  if (!message) return std::nullopt;
  const ControlEndpoint& from = message->from;
  const bool introduces = message->kind == ControlMessage::kIntroduce;
  learn(from);
  const uint64_t current = directory_[from.rank].incarnation;
  if (from.incarnation < current && !introduces) introduce(from, RankSet().set(from.rank));
  if (from.incarnation != current || from.rank == rank_) return std::nullopt;
  const Directory entries = entries_in(*message, ranks_).value_or(Directory());
  if (message->kind == ControlMessage::kEnded) {
    for (const ControlEndpoint& entry : entries) {
      if (entry.incarnation == directory_[entry.rank].incarnation) hooks_.on_ended(entry.rank);
    }
    return std::nullopt;
  }
  for (const ControlEndpoint& entry : entries) learn(entry);
  if (!introduces) return message;
  hooks_.on_contact(from.rank);
  return std::nullopt;
}

void ControlNetwork::note_refusal(int rank, const SocketAddress& address, bool has_ended) {
  if (directory_[rank].address_from(own().host) != address) return;
  hooks_.on_refusal(rank);
  if (has_ended) hooks_.on_ended(rank);
}

std::string ControlNetwork::entries_of(const RankSet& ranks) const {
  Directory entries;
  for (const int rank : ranks_in(ranks)) entries.push_back(directory_[rank]);
  return serialize(entries);
}

void ControlNetwork::introduce(const ControlEndpoint& to, const RankSet& ranks) {
  send_to(to, encode({{.kind = ControlMessage::kIntroduce, .from = own()}, entries_of(ranks)}));
}

void ControlNetwork::send_to(const ControlEndpoint& to, const std::string& text) {
  const std::optional<SocketAddress> address = to.address_from(own().host);
  if (to.incarnation != 0 && address) socket_.send(to.rank, *address, text);
}

uint64_t ControlNetwork::send(const RankSet& to, ControlMessage message) {
  if (message.serial == 0) message.serial = ++serial_;
  message.from = own();
  const std::string text = encode(message);
  for (const int rank : ranks_in(RankSet(to).reset(rank_))) {
    if (directory_[rank].incarnation == 0) {
      hooks_.on_refusal(rank);
      hooks_.on_ended(rank);
    }
    send_to(directory_[rank], text);
  }
  return message.serial;
}

}  // namespace ferry
