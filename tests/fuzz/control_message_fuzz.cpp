// The letters that ranks send each other over the switchboard.
#include "fault/control_messages.hpp"
#include "input.hpp"

namespace ferry::fuzz {

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Input input(data, size);
  const int ranks = 1 + input.take<std::uint16_t>() % kMaxRanks;
  const auto choice = input.take<std::uint8_t>();
  std::string text(input.rest());
  if (choice < 128) {
    Letter sound;
    sound.kind = choice % (Letter::kStep + 1);
    sound.number = make_alarm(make_notice(Failure::kSilent, ranks - 1), 0);
    sound.ranks.set(ranks - 1);
    sound.bytes = "a record";
    text = encode(sound);
    require(decode(text, ranks).has_value(), "a sound letter is taken");
    for (const Patch& patch : input.take_all<Patch>()) patch.apply(std::as_writable_bytes(std::span(text)));
  }

  const std::optional<Letter> letter = decode(text, ranks);
  if (!letter) return 0;
  require(encode(*letter) == text, "nothing is lost");
  require(letter->kind <= Letter::kStep, "its kind is known");
  for (const int rank : ranks_in(letter->ranks)) require(rank < ranks, "its ranks are of the group");
  if (letter->kind == Letter::kAsk || letter->kind == Letter::kVerdict) {
    const int accused = accused_in(letter->number);
    require(reporter_of(letter->number) < ranks && accused >= -1 && accused < ranks,
            "its alarm names ranks of the group");
  }
  return 0;
}

}  // namespace ferry::fuzz
