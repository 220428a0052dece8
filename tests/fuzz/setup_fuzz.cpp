// Damages what the group's all_gather returns to the constructor, and makes calls if set-up still passes.
#include <atomic>

#include "cluster.hpp"

namespace ferry::fuzz {
namespace {

struct [[gnu::packed]] Fault {
  enum What : std::uint8_t { kResize, kCopy, kDrop, kKinds = 16 };
  static constexpr int kMaxRounds = 32;

  std::uint8_t round;
  std::uint8_t ends;
  std::uint8_t what;  ///< Any other kind patches the record.
  Patch patch;

  /// Half of the faults are seen by all ranks, and the others by one.
  bool applies_to(int rank, int now, int ranks) const {
    return round % kMaxRounds == now && (ends < 128 || ends / ranks % ranks == rank);
  }

  void apply(std::vector<std::string>& all) const {
    if (all.empty()) return;
    std::string& record = all[ends % all.size()];
    switch (what % kKinds) {
      case kResize:
        record.resize(patch.offset % (2 * record.size() + 2), static_cast<char>(patch.value));
        break;
      case kCopy: record = all[patch.offset % all.size()]; break;
      case kDrop: return all.pop_back();
      default:
        // Skip the byte that says that the step passed, so that the fields are aligned.
        if (!record.empty()) patch.apply(std::as_writable_bytes(std::span(record).subspan(1)));
    }
    // A network namespace does not confine a socket's address that has become a path.
    std::ranges::replace(record, '/', '.');
  }
};

int run_with(const RoundTrip& trip, const std::vector<Fault>& faults) {
  if (faults.empty()) return run_cluster(trip, {});
  std::atomic<bool> damaged = false;
  return run_cluster(trip, {.to_set_up = [&](int rank, int round, std::vector<std::string>& all) {
                       // After damage, set-up may take further rounds to try other transports.
                       require(damaged || round < Fault::kMaxRounds, "faults reach every round of set-up");
                       for (const Fault& fault : faults) {
                         if (!fault.applies_to(rank, round, trip.ranks)) continue;
                         damaged = true;
                         fault.apply(all);
                       }
                     }});
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  require_isolation();
  Input none(nullptr, 0);
  require(run_with(RoundTrip(none), {{0, 0, Fault::kDrop, {}}}) > 0, "faults reach the ranks");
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
  require(run_with(trip, faults) == 0 || !faults.empty(), "an undamaged set-up passes");
  return 0;
}

}  // namespace ferry::fuzz
