// The messages that ranks send each other over the control socket, and their encoding. The failure detector
// and the membership protocol both use them. A dispatch or combine does only if it needs larger windows.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <optional>

#include "bootstrap/nodes.hpp"
#include "common/records.hpp"
#include "common/serialize.hpp"
#include "fault/directory.hpp"

namespace ferry {

/// With `Config::grow` an exchange may have several sets of windows, and each counts its calls for itself.
/// The top bits of an epoch hold the index of its windows, so an epoch names one call of the exchange.
inline constexpr int kWindowShift = 52;

/// How far a rank has come in its calls. It reports this after a failure.
struct Progress {
  /// There is an entry for each slot of each set of windows. Growth is rare. If there are more sets than
  /// this, a later one takes the entries of an earlier one, whose calls then count as finished.
  static constexpr uint64_t kWindows = 8;
  static constexpr size_t entry_of(uint64_t epoch) {
    return (epoch >> kWindowShift) % kWindows * kSlots + epoch % kSlots;
  }

  uint64_t failed_epoch =
      0;  ///< The epoch of the call in which its warps learnt of the failure, or wait. Or 0.
  std::array<uint64_t, kWindows * kSlots> headers_sent{};  ///< The sequence number of the last call header.
  std::array<uint64_t, kWindows * kSlots> done{};          ///< The epoch of the last finished call.
  uint64_t regrouping = 0;  ///< Set if it is waiting for the other ranks to regroup.
  uint64_t awaited = 0;     ///< One more than a rank for which it waits over the network, or 0.
  uint32_t paused = 0;      ///< Set if its whole process has just been stopped for a timeout.
  uint32_t idle = 0;        ///< Set if it is sure that none of its calls is running.

  /// The epoch of the first call that this rank has begun and `other` has not, or 0.
  uint64_t first_call_beyond(const Progress& other) const {
    uint64_t first = 0;
    for (size_t i = 0; i < headers_sent.size(); ++i) {
      if (headers_sent[i] == 0 || !is_of_later_call(headers_sent[i], other.headers_sent[i])) continue;
      const uint64_t epoch = (i / kSlots) << kWindowShift | headers_sent[i] >> 25;
      if (first == 0 || epoch < first) first = epoch;
    }
    return first;
  }

  /// Whether this rank has begun a call that `other` has not finished.
  bool has_call_unfinished_by(const Progress& other) const {
    for (size_t i = 0; i < headers_sent.size(); ++i) {
      if (headers_sent[i] != 0 && is_of_later_call(headers_sent[i], sequence(other.done[i]))) return true;
    }
    return false;
  }
};

struct ControlHeader {
  enum Kind : uint32_t {
    kPing,
    kIntroduce,  ///< `bytes` are entries of the sender's directory. It also asks for the latest join message.
    kEnded,      ///< The processes of `ranks` are known to have ended. `bytes` are their entries.
    kGrow,       ///< The sender waits `number` nanoseconds to open larger windows for the call in `bytes`.
    kGrowQuery,  ///< From a rank that waits so, with its `progress`. The topic is the serial of its `kGrow`.
    kGrowReply,  ///< The sender has made the next call without growing, and `bytes` describe that call.
    // The failure detector's messages. Their topic is the generation.
    kQuery,  ///< `number` is an abort word, and `progress` has the epoch of the call that failed.
    kReply,  ///< Carries `progress`. After a mismatch, `bytes` describe the call in question.
    // Three of them end no call, and serve those that may skip ranks. `ranks` are known to be silent.
    kWaitQuery,
    kWaitReply,  ///< Carries `progress` and `masked`.
    kSilent,
    kStopped,    ///< Carries `progress`. `number` and `bytes` are the reason and the error of a `Stop`.
    kDiagnosis,  ///< `number` is an abort word, `ranks` are at fault, and `bytes` may say why.
    // The membership protocol's messages. The topic of a join message is the generation.
    /// `ranks` are to be excluded, and `number` is the nanoseconds for which the sender will wait. `bytes`
    /// are the directory's entries for the ranks that it expects back.
    kJoin,
    kRejoin,  ///< Like `kJoin`, from a returning rank, which does not know who is excluded.
    kYield,   ///< The sender will not carry on. The topic is the serial of the join message that it answers.
    kDrop,  ///< The sender has given up on the one rank in `ranks`. The topic is the serial of its `kRejoin`.
    kAllGather,  ///< Carries the sender's `bytes` for all-gather `number`. The topic is the rendezvous's id.
  };

  uint32_t kind = kPing;
  uint32_t is_for_stop = 0;  ///< See `FailureDetector::Diagnosis`.
  uint64_t serial = 0;       ///< Grows with each message of the sender.
  uint64_t topic = 0;
  uint64_t number = 0;
  RankSet ranks{};
  RankSet masked{};   ///< The ranks that the sender can do without.
  RankSet invited{};  ///< The places for which the sender has a ticket out.
  Progress progress{};
  ControlEndpoint from{};
};

struct ControlMessage : ControlHeader {
  std::string bytes{};
};

inline std::string encode(const ControlMessage& message) {
  const ControlHeader& head = message;
  return std::string(reinterpret_cast<const char*>(&head), sizeof head) + message.bytes;
}

/// The directory's entries that a message carries, or nothing if they are malformed.
inline std::optional<Directory> entries_in(const ControlMessage& message, int ranks) {
  const bool has_entries = message.kind == ControlMessage::kIntroduce ||
                           message.kind == ControlMessage::kEnded || message.kind == ControlMessage::kJoin;
  if (!has_entries || message.bytes.empty()) return Directory();
  std::optional<Directory> entries = deserialize<Directory>(message.bytes);
  const auto valid = [&](const ControlEndpoint& entry) { return entry.valid_for(ranks); };
  if (!entries || !std::ranges::all_of(*entries, valid)) return std::nullopt;
  return entries;
}

/// Returns nothing unless the message is valid for a group of `ranks`.
inline std::optional<ControlMessage> decode(const std::string& text, int ranks) {
  ControlHeader head;
  if (text.size() < sizeof head) return std::nullopt;
  std::memcpy(&head, text.data(), sizeof head);
  if (head.kind > ControlMessage::kAllGather || ((head.ranks | head.masked | head.invited) >> ranks).any() ||
      !head.from.valid_for(ranks)) {
    return std::nullopt;
  }
  if ((head.kind == ControlMessage::kQuery || head.kind == ControlMessage::kDiagnosis) &&
      (!is_failure(head.number & 0xff) || reporter_of(head.number) >= ranks ||
       head.number >> 32 > static_cast<uint64_t>(ranks))) {
    return std::nullopt;
  }
  ControlMessage message{head, text.substr(sizeof head)};
  if (!entries_in(message, ranks)) return std::nullopt;
  return message;
}

/// Sends a message to the given ranks, except this one, and returns its serial number. A message that has
/// a number already keeps it.
using SendMessage = std::function<uint64_t(const RankSet& to, ControlMessage message)>;

}  // namespace ferry
