// Fuzzes the decoder of the messages that ranks send over the control socket.
#include "endpoints.hpp"
#include "fault/control_messages.hpp"
#include "input.hpp"

namespace ferry::fuzz {

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Input input(data, size);
  const int ranks = 1 + input.take<std::uint16_t>() % kMaxRanks;
  const auto choice = input.take<std::uint8_t>();
  std::string text(input.rest());
  if (choice < 128) {
    ControlMessage valid;
    valid.kind = choice % (ControlMessage::kAllGather + 1);
    valid.number = make_abort_word(make_error_word(Failure::kTimeout, ranks - 1), 0);
    valid.ranks.set(ranks - 1);
    valid.from.rank = ranks - 1;
    valid.bytes = serialize(Directory{valid.from, {}});
    text = encode(valid);
    require(decode(text, ranks).has_value(), "a valid message is accepted");
    for (const Patch& patch : input.take_all<Patch>()) patch.apply(std::as_writable_bytes(std::span(text)));
  }

  const std::optional<ControlMessage> message = decode(text, ranks);
  if (!message) return 0;
  require(encode(*message) == text, "nothing is lost");
  require(message->kind <= ControlMessage::kAllGather, "its kind is known");
  for (const int rank : ranks_in(message->ranks)) require(rank < ranks, "its ranks are of the group");
  require((message->invited >> ranks).none(), "its tickets are for ranks of the group");
  const std::optional<Directory> entries = entries_in(*message, ranks);
  require(entries.has_value(), "its entries can be read");
  for (const ControlEndpoint& entry : entries.value_or(Directory())) require_usable(entry, ranks);
  require_usable(message->from, ranks);
  if (message->kind == ControlMessage::kQuery || message->kind == ControlMessage::kDiagnosis) {
    const int suspect = suspect_in(message->number);
    require(reporter_of(message->number) < ranks && suspect >= -1 && suspect < ranks,
            "its abort word names ranks of the group");
  }
  return 0;
}

}  // namespace ferry::fuzz
