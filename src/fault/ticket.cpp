#include "fault/ticket.hpp"

#include <charconv>

#include "common/serialize.hpp"
#include "common/text.hpp"
#include "common/wire_version.hpp"

namespace ferry {
namespace {

/// A ticket is "ferry-VERSION-DIGITS". That much must stay in all versions, so that each can name another.
constexpr std::string_view kTicketPrefix = "ferry-";

/// FNV-1a. It finds a ticket that was cut or changed on its way. The token is what keeps others out.
std::string ticket_checksum(std::string_view bytes) {
  uint32_t hash = 2166136261;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 16777619;
  return serialize(hash);
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) text += {kDigits[static_cast<uint8_t>(byte) >> 4], kDigits[byte & 15]};
  return text;
}

/// Returns no bytes if the text is malformed.
std::string from_hex(std::string_view text) {
  std::string bytes;
  for (; text.size() >= 2; text.remove_prefix(2)) {
    uint8_t byte = 0;
    if (std::from_chars(text.data(), text.data() + 2, byte, 16).ptr != text.data() + 2) return "";
    bytes += static_cast<char>(byte);
  }
  return text.empty() ? bytes : "";
}

bool well_formed(const Ticket& ticket) {
  const Config& config = ticket.invitation.config;
  const int ranks = config.max_ranks;
  const int rank = ticket.invitation.rank;
  return ranks <= kMaxRanks && rank >= 0 && rank < ranks && ticket.inviter.valid_for(ranks) &&
         ticket.inviter.rank != rank && ticket.layout.valid_for(ranks) &&
         (config.device == "cpu" || config.device == "cuda");
}

}  // namespace

std::string Ticket::encode() const {
  const std::string bytes = serialize(*this);
  return concat(kTicketPrefix, kWireVersion, '-', to_hex(ticket_checksum(bytes) + bytes));
}

Ticket Ticket::decode(std::string_view text) {
  constexpr const char* kRemedy = "; pass the whole string that invite returned";
  const std::vector<std::string_view> parts = split(text, '-');
  const std::optional<int> version = parts.size() == 3 ? parse_integer(parts[1]) : std::nullopt;
  if (!trim(text).starts_with(kTicketPrefix) || !version) reject("ticket is not one of Ferry's", kRemedy);
  if (*version != kWireVersion) {
    reject("ticket is from a Ferry with wire version ", *version, ", and this one has ", kWireVersion,
           "; run the same version of Ferry in the new process as in the group");
  }
  const std::string bytes = from_hex(parts[2]);
  const std::string_view body = std::string_view(bytes).substr(std::min(bytes.size(), sizeof(uint32_t)));
  std::optional<Ticket> ticket;
  if (bytes.starts_with(ticket_checksum(body))) ticket = deserialize<Ticket>(body);
  if (!ticket || !well_formed(*ticket)) reject("ticket is damaged or cut short", kRemedy);
  return *std::move(ticket);
}

std::optional<TicketRequest> TicketRequest::decode(std::string_view bytes, int ranks) {
  const std::optional<TicketRequest> request = deserialize<TicketRequest>(bytes);
  return request && request->endpoint.valid_for(ranks) ? request : std::nullopt;
}

std::optional<TicketReply> TicketReply::decode(std::string_view bytes, int ranks) {
  std::optional<TicketReply> reply = deserialize<TicketReply>(bytes);
  if (!reply || reply->directory.empty()) return reply;
  if (std::ssize(reply->directory) != ranks) return std::nullopt;
  for (int rank = 0; rank < ranks; ++rank) {
    const ControlEndpoint& entry = reply->directory[rank];
    if (!entry.valid_for(ranks) || entry.rank != rank) return std::nullopt;
  }
  return reply;
}

}  // namespace ferry
