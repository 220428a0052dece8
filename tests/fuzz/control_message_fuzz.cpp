// The control messages that ranks send each other over the control socket.
#include "fault/control_messages.hpp"
#include "input.hpp"

namespace ferry::fuzz {

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Input input(data, size);
  const int ranks = 1 + input.take<std::uint16_t>() % kMaxRanks;
  const auto topk_entry = input.take<std::uint8_t>();
  std::string text(input.rest());
  if (topk_entry < 128) {
    ControlMessage ok;
    ok.kind = topk_entry % (ControlMessage::kStep + 1);
    ok.number = make_abort_word(make_error_word(Failure::kTimeout, ranks - 1), 0);
    ok.ranks.set(ranks - 1);
    ok.bytes = "a record";
    text = encode(ok);
    require(decode(text, ranks).has_value(), "a sound letter is taken");
    for (const Patch& patch : input.take_all<Patch>()) patch.apply(std::as_writable_bytes(std::span(text)));
  }

  const std::optional<ControlMessage> control_message = decode(text, ranks);
  if (!control_message) return 0;
  require(encode(*control_message) == text, "nothing is lost");
  require(control_message->kind <= ControlMessage::kStep, "its kind is known");
  for (const int rank : ranks_in(control_message->ranks)) require(rank < ranks, "its ranks are of the group");
  if (control_message->kind == ControlMessage::kAsk || control_message->kind == ControlMessage::kDiagnosis) {
    const int suspects = suspect_in(control_message->number);
    require(reporter_of(control_message->number) < ranks && suspects >= -1 && suspects < ranks,
            "its alarm names ranks of the group");
  }
  return 0;
}

}  // namespace ferry::fuzz
