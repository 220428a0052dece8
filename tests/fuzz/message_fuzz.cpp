// Feeds damaged message headers, lists, packets, rows and tags to the proxy and the protocol of real ranks.
#include "cluster.hpp"
#include "common/wire.hpp"
#include "net/proxy/tag.hpp"

namespace ferry::fuzz {
namespace {

struct [[gnu::packed]] Fault {
  enum What : std::uint8_t { kNewTag, kExtraTag, kHeader, kKinds = 8 };

  std::uint8_t ends;
  std::uint8_t message;
  std::uint8_t what;  ///< Any other kind goes anywhere in the message.
  Patch patch;

  bool applies_to(const Arrival& arrival, Tag tag, int ranks) const {
    const int sender = ends % ranks;
    const int receiver = (sender + 1 + ends / ranks % (ranks - 1)) % ranks;
    // The first messages are the most varied.
    const unsigned number = message < 224 ? message % (message < 128 ? 3 : 8) : message % 32;
    return arrival.sender == sender && arrival.receiver == receiver && tag.kind == Tag::kPart &&
           tag.high == number;
  }

  void apply(Arrival& arrival) const {
    switch (what % kKinds) {
      case kNewTag: arrival.tags[0] ^= 1U << patch.offset % 32; break;
      case kExtraTag: arrival.tags.push_back(patch.value); break;
      case kHeader:
        patch.apply(arrival.bytes.first(std::min(arrival.bytes.size(), sizeof(MessageHeader))));
        break;
      default: patch.apply(arrival.bytes);
    }
  }
};

int run_with(const RoundTrip& trip, const std::vector<Fault>& faults) {
  if (faults.empty()) return run_cluster(trip, {});
  return run_cluster(trip, {.to_writes = [&](Arrival& arrival) {
                       const Tag tag = Tag::from(arrival.tags[0]);
                       for (const Fault& fault : faults) {
                         if (fault.applies_to(arrival, tag, trip.ranks)) fault.apply(arrival);
                       }
                     }});
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  require_isolation();
  Input none(nullptr, 0);
  const Fault length{0, 0, Fault::kHeader, {Patch::kSetWord, offsetof(MessageHeader, bytes) / 4, 1 << 30}};
  require(run_with(RoundTrip(none), {length}) > 0, "faults reach the ranks");
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t limit,
                                               unsigned seed) {
  return mutate({data, limit}, size, sizeof(Fault), seed);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Input input(data, size);
  const RoundTrip trip(input);
  const std::vector<Fault> faults = input.take_all<Fault>();
  require(run_with(trip, faults) == 0 || !faults.empty(), "an undamaged round trip passes");
  return 0;
}

}  // namespace ferry::fuzz
