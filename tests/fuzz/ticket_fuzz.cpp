// Fuzzes the decoders of a ticket, and of the request and the reply with which it is redeemed. It opens no
// socket.
#include "common/serialize.hpp"
#include "endpoints.hpp"
#include "fault/ticket.hpp"

namespace ferry::fuzz {
namespace {

Ticket valid_ticket(int ranks) {
  Ticket ticket;
  ticket.invitation = {
      ranks - 1, {.device = "cpu", .low_latency = Sizing{ranks}, .max_ranks = ranks}, "a note"};
  ticket.layout.set_nodes(Nodes({std::vector<int>(ranks), ""}, 3));
  ticket.layout.pushes.resize(ticket.layout.nodes().count());
  return ticket;
}

std::string patched(std::string bytes, Input& input) {
  for (const Patch& patch : input.take_all<Patch>()) patch.apply(std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void check_ticket(const std::string& text) {
  Ticket ticket;
  try {
    ticket = Ticket::decode(text);
  } catch (const std::invalid_argument& error) {
    constexpr size_t kTelling = 16;
    const std::string message = error.what();
    const size_t digits = text.rfind('-') + 1;
    require(!text.starts_with("ferry-") || text.size() < digits + kTelling ||
                text.find_first_not_of("0123456789abcdef", digits) < digits + kTelling ||
                message.find(text.substr(digits, kTelling)) == std::string::npos,
            "the error shows nothing of the ticket");
    return;
  }
  const int ranks = ticket.invitation.config.max_ranks;
  require(ranks <= kMaxRanks && ticket.invitation.rank >= 0 && ticket.invitation.rank < ranks,
          "its place is in the group");
  require_usable(ticket.inviter, ranks);
  const Nodes nodes = ticket.layout.nodes();
  require(nodes.ranks() == ranks && nodes.largest() <= kMaxNodeRanks, "its nodes hold the group");
  require(std::ssize(ticket.layout.pushes) == nodes.count(), "each node has its setting");
  require(serialize(Ticket::decode(ticket.encode())) == serialize(ticket), "nothing is lost");
}

void check_request(const std::string& bytes, int ranks) {
  const std::optional<TicketRequest> request = TicketRequest::decode(bytes, ranks);
  if (!request) return;
  require_usable(request->endpoint, ranks);
  require(serialize(*request) == bytes, "nothing is lost");
}

void check_reply(const std::string& bytes, int ranks) {
  const std::optional<TicketReply> reply = TicketReply::decode(bytes, ranks);
  if (!reply || reply->directory.empty()) return;
  require(std::ssize(reply->directory) == ranks, "the directory has all ranks");
  for (int rank = 0; rank < ranks; ++rank) {
    require_usable(reply->directory[rank], ranks);
    require(reply->directory[rank].rank == rank, "the directory is in order");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Input input(data, size);
  const int ranks = 2 + input.take<std::uint8_t>() % 8;
  const Ticket valid = valid_ticket(ranks);
  switch (input.take<std::uint8_t>() % 5) {
    case 0:
      require(Ticket::decode(valid.encode()).invitation.note == "a note", "a valid ticket is accepted");
      check_ticket(patched(valid.encode(), input));
      break;
    case 1:
      // This damage comes before the checksum, so it reaches the checks behind that.
      if (const auto ticket = deserialize<Ticket>(patched(serialize(valid), input))) {
        check_ticket(ticket->encode());
      }
      break;
    case 2: check_request(patched(serialize(TicketRequest{}), input), ranks); break;
    case 3: {
      TicketReply reply{1, Directory(ranks)};
      for (int rank = 0; rank < ranks; ++rank) reply.directory[rank].rank = rank;
      require(TicketReply::decode(serialize(reply), ranks).has_value(), "a valid reply is accepted");
      check_reply(patched(serialize(reply), input), ranks);
      break;
    }
    default:
      const std::string bytes(input.rest());
      check_ticket(bytes);
      check_request(bytes, ranks);
      check_reply(bytes, ranks);
  }
  return 0;
}

}  // namespace ferry::fuzz
