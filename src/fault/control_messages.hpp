// What ranks tell each other over the control socket.
#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <optional>

#include "bootstrap/nodes.hpp"
#include "common/records.hpp"

namespace ferry {

/// How far a rank has come, as it answers after a failure.
struct Progress {
  uint64_t failed_epoch = 0;  ///< Of the call in which its warps learnt of the failure, if they have.
  std::array<uint64_t, kSlots> headers_sent{};  ///< Sequence numbers.
  std::array<uint64_t, kSlots> done{};          ///< Epochs.
  uint64_t regrouping = 0;                      ///< It is waiting for others to regroup.
  uint32_t paused = 0;                          ///< Its whole process has just stood still for a timeout.
  uint32_t idle = 0;                            ///< It is sure that none of its calls is running.
};

struct ControlHeader {
  enum Kind : uint32_t {
    kPing,
    // See failure_detector.hpp. The topic is the generation.
    kQuery,      ///< `number` is an abort word, and `progress` has the epoch of the call that failed.
    kReply,      ///< With `progress`. After a mismatch, `bytes` describe the call that was asked about.
    kDiagnosis,  ///< `number` is an abort word, `ranks` are at fault, and `bytes` may say why.
    // See membership.hpp. The topic of a hello is the generation.
    kJoin,    ///< `ranks` are to be excluded, and `number` is the nanoseconds for which the sender will wait.
    kRejoin,  ///< The same, from a rank that is being let back in and does not know who is excluded.
    kYield,   ///< The sender is out, and will not carry on. The topic is the serial of the hello it answers.
    kAllGather,  ///< The sender's `bytes` for all-gather `number` of the meeting that is the topic.
  };

  uint32_t kind = kPing;
  uint32_t unused = 0;
  uint64_t serial = 0;  ///< Ascends with each control message of the sender's.
  uint64_t topic = 0;
  uint64_t number = 0;
  RankSet ranks{};
  RankSet masked{};  ///< In a hello: the ranks that the sender can do without.
  Progress progress{};
};

struct ControlMessage : ControlHeader {
  std::string bytes{};
};

inline std::string encode(const ControlMessage& message) {
  const ControlHeader& head = message;
  return std::string(reinterpret_cast<const char*>(&head), sizeof head) + message.bytes;
}

/// Nothing, unless it is sound for a group of `ranks`.
inline std::optional<ControlMessage> decode(const std::string& text, int ranks) {
  ControlHeader head;
  if (text.size() < sizeof head) return std::nullopt;
  std::memcpy(&head, text.data(), sizeof head);
  if (head.kind > ControlMessage::kAllGather || ((head.ranks | head.masked) >> ranks).any())
    return std::nullopt;
  if ((head.kind == ControlMessage::kQuery || head.kind == ControlMessage::kDiagnosis) &&
      (!is_failure(head.number & 0xff) || reporter_of(head.number) >= ranks ||
       head.number >> 32 > static_cast<uint64_t>(ranks))) {
    return std::nullopt;
  }
  return ControlMessage{head, text.substr(sizeof head)};
}

/// Posts a control message to these ranks, but not to this one, and returns its serial.
using SendMessage = std::function<uint64_t(const RankSet& to, ControlMessage message)>;

}  // namespace ferry
