// How a warp goes through one tile of tokens while planning.
#pragma once

#include "common/records.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

/// Goes through the first `count_of(token)` entries of each of a tile's `tokens`, in order, with an entry in
/// each lane. Tokens count from the start of the tile. All lanes call `visit(valid, token, index, loaded)`,
/// where `loaded` is from a call of `load(token, index)` that was made one step earlier, to hide its latency.
///
/// If no token has more entries than there are lanes, those of a token are in adjacent lanes of one step.
/// `kAlike` promises that, and that all tokens have the same count.
template <bool kAlike = false, class Warp, class CountOf, class Load, class Visit>
FERRY_WORK void for_each_entry(Warp& warp, int32_t tokens, CountOf count_of, Load load, Visit visit) {
  if constexpr (Warp::kLanes == 1) {
    for (int32_t token = 0; token < tokens; ++token) {
      const int32_t count = count_of(token);
      for (int32_t index = 0; index < count; ++index) visit(true, token, index, load(token, index));
    }
  } else {
    static_assert(Warp::kLanes == kTileTokens);
    const int32_t count = warp.lane() < tokens ? count_of(warp.lane()) : 0;
    const int32_t most = kAlike ? count_of(0) : maximum(warp, count);
    if (most == 0) return;
    const int32_t width = min(most, int32_t{Warp::kLanes});
    const int32_t step_tokens = small_quotient(Warp::kLanes, width);
    const int32_t own_token = small_quotient(warp.lane(), width);
    const int32_t own_index = warp.lane() - own_token * width;

    using Loaded = decltype(load(0, 0));
    struct Step {
      bool valid;
      int32_t token;
      int32_t index;
      Loaded loaded;
    };
    int32_t first_token = 0;
    int32_t first_index = 0;
    const auto fetch = [&] {
      const int32_t token = first_token + own_token;
      const int32_t index = first_index + own_index;
      const bool valid = (kAlike || index < warp.shuffle(count, token & (kTileTokens - 1))) &&
                         own_token < step_tokens && token < tokens;
      return Step{valid, token, index, valid ? load(token, index) : Loaded{}};
    };
    FERRY_ROLLED
    for (Step next = fetch(); first_token < tokens;) {
      const Step step = next;
      first_index += width;
      if (kAlike || first_index >= most) {
        first_index = 0;
        first_token += step_tokens;
      }
      next = fetch();
      visit(step.valid, step.token, step.index, step.loaded);
    }
  }
}

/// A value for each token of a tile, spread over the lanes.
template <class Warp, class T>
class TokenValues {
 public:
  /// Collective. Replaces each value by `change(token, value)`, in the order of the tokens.
  template <class Change>
  FERRY_WORK void update(Warp& warp, Change change) {
    for (int32_t i = 0; i < kPerLane; ++i) values_[i] = change(i * Warp::kLanes + warp.lane(), values_[i]);
  }

  /// Collective.
  FERRY_WORK T at(Warp& warp, int32_t token) const {
    return warp.shuffle(values_[kPerLane == 1 ? 0 : token], token % Warp::kLanes);
  }

 private:
  static constexpr int32_t kPerLane = kTileTokens / Warp::kLanes;

  T values_[kPerLane] = {};
};

/// Collective, for 32 lanes. Their words are the rows of a square of bits, and each lane gets a column.
template <class Warp>
FERRY_WORK uint32_t transpose_bits(Warp& warp, uint32_t word) {
  // Each step swaps the upper right and the lower left quarter of every square of twice its size.
  uint32_t lower = 0xffff;
  FERRY_UNROLL_ALL
  for (int step = 16; step > 0; step /= 2, lower ^= lower << step) {
    const uint32_t other = warp.shuffle(word, warp.lane() ^ step);
    word = (warp.lane() & step) == 0 ? (word & lower) | (other & lower) << step
                                     : (word & ~lower) | (other & ~lower) >> step;
  }
  return word;
}

/// The position of the set bit that has `n` others below it.
FERRY_SHARED int32_t nth_bit(uint32_t bits, int32_t n) {
  int32_t bit = 0;
  for (int32_t step = 16; step > 0; step /= 2) {
    bit += count_bits(bits & bits_below(bit + step)) <= n ? step : 0;
  }
  return bit;
}

}  // namespace ferry
