// Runs CPU ranks as threads in several nodes, with hooks that can change all that passes between them.
#pragma once

#include "loop_network.hpp"
#include "round_trip.hpp"

namespace ferry::fuzz {

struct Damage {
  /// Gets what the `round`th all_gather of set-up is about to return to `rank`.
  std::function<void(int rank, int round, std::vector<std::string>& all)> to_set_up{};
  LoopNetwork::Tamper to_writes{};
};

/// Sets up an exchange and runs the round trip. Returns how many ranks got an `Error`. Any other exception
/// aborts.
int run_cluster(const RoundTrip& trip, const Damage& damage);

/// The body of `LLVMFuzzerCustomMutator`. Half of the time it appends a random record of `record_bytes`,
/// because libFuzzer alone would spend its few runs on the round trip's options.
std::size_t mutate(std::span<std::uint8_t> room, std::size_t size, std::size_t record_bytes, unsigned seed);

/// Aborts unless this process is alone with loopback, because a damaged address can name any host.
void require_isolation();

}  // namespace ferry::fuzz
