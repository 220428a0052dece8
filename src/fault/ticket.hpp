// The ticket that lets a new process join, and the two messages with which it is redeemed.
//
// A ticket has all that the process needs to prepare alone, but not the group's key. It shows the ticket to
// the member that made it, which forgets it and answers with the key. So a used ticket opens nothing.
#pragma once

#include "bootstrap/group_layout.hpp"
#include "fault/directory.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

struct Ticket {
  static constexpr size_t kMaxNoteBytes = 4096;

  std::uint64_t token[2] = {};  ///< Random.
  Invitation invitation;
  ControlEndpoint inviter;
  GroupLayout layout;

  static void fields(auto& self, auto& visit) {
    auto& config = self.invitation.config;
    visit(self.token[0], self.token[1], self.invitation.rank, self.invitation.note, self.inviter,
          self.layout);
    visit(config.device, config.window_bytes, config.direct_bytes, config.num_sms, config.timeout_seconds,
          config.transport, config.ranks_per_node, config.message_bytes, config.auto_exclude,
          config.low_latency, config.low_latency_round_once, config.max_ranks);
  }

  /// Letters, digits and hyphens, so that it passes through a shell or an environment variable.
  std::string encode() const;
  /// Throws `std::invalid_argument`, which shows nothing of the text.
  static Ticket decode(std::string_view text);
};

/// From the new process to its inviter.
struct TicketRequest {
  std::uint64_t token[2] = {};
  ControlEndpoint endpoint;

  static void fields(auto& self, auto& visit) { visit(self.token[0], self.token[1], self.endpoint); }
  static std::optional<TicketRequest> decode(std::string_view bytes, int ranks);
};

/// The inviter's answer. It has no entries if the ticket is refused.
struct TicketReply {
  std::uint64_t secret = 0;
  Directory directory;

  static void fields(auto& self, auto& visit) { visit(self.secret, self.directory); }
  static std::optional<TicketReply> decode(std::string_view bytes, int ranks);
};

}  // namespace ferry
