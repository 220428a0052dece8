// A dispatch, a combine and a repeated dispatch, with every option that changes the records sent over the
// network.
#pragma once

#include "ferry/exchange.hpp"
#include "input.hpp"

namespace ferry::fuzz {

struct RoundTrip {
  static constexpr std::size_t kBytes = sizeof(std::uint32_t);

  explicit RoundTrip(Input& input);

  Config config() const;
  /// All its memory is from the heap and of the exact size, for AddressSanitizer to guard.
  void run(Exchange& exchange, int rank) const;

  int ranks;
  int ranks_per_node;
  int tokens;
  Layout layout;
  Summation summation;
  bool map;
  bool sized;         ///< With a capacity, which makes a small batch a low-latency call.
  bool small_window;  ///< A batch takes several rounds and messages.
  bool quantized;
  bool rank_partials;
  bool scalars;
  bool sources;
  bool probes;  ///< Set-up finds the nodes as GPUs do.
};

}  // namespace ferry::fuzz
