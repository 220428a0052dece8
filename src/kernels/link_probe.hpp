// Times what one block pays to reach some memory, usually a peer's. Every loop has a fixed length, and no
// step waits for another rank.
#pragma once

#include "common/link_probe_call.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

template <class Warp>
class LinkProbe {
  using Call = LinkProbeCall;

 public:
  FERRY_WORK LinkProbe(Warp& warp, const Call& call) : warp_(warp), call_(call) {}

  FERRY_WORK void run() {
    if (!warp_.use_blocks(1)) return;
    LinkProbeResult result;
    warp_.sync_block(true);
    const int64_t start = warp_.now_ns();
    for_each_in_block(warp_, Call::kVectors, [&](int32_t index) { write(index); });
    // The writes count as done when they have arrived. The barrier then shows them to the block's other
    // warps.
    warp_.release();
    warp_.sync_block(true);
    const int64_t written = warp_.now_ns();
    const bool all_read = warp_.sync_block(read_all());
    result.read_ns = warp_.now_ns() - written;
    result.write_ns = written - start;
    if (warp_.warp_in_block() != 0) return;

    const int64_t first_load = warp_.now_ns();
    // The ballot needs the last load's result, and so keeps the clock from being read before it.
    result.verified = warp_.ballot(follow_chain() != end_of_chain()) == 0 && all_read;
    result.loads_ns = warp_.now_ns() - first_load;
    static_assert(Call::kFences * Call::kVectorsPerFence <= Call::kVectors);
    FERRY_ROLLED
    for (int32_t row = 0; row < Call::kFences; ++row) {
      result.idle_fences_ns += time_fence();
      for_each(warp_, Call::kVectorsPerFence, [&](int32_t i) { write(row * Call::kVectorsPerFence + i); });
      result.fences_ns += time_fence();
    }
    if (warp_.lane() == 0) *call_.result = result;
  }

 private:
  static constexpr int kLoadsInFlight = 8;
  /// Odd, so that the chain visits no vector twice, and long enough to leave a page of 4 KiB.
  static constexpr uint32_t kChainStride = 4099;

  static FERRY_WORK uint32_t after(uint32_t index) { return (index + kChainStride) % Call::kVectors; }
  static FERRY_WORK uint32_t end_of_chain() { return Call::kLoads * kChainStride % Call::kVectors; }

  FERRY_WORK Vector contents_of(int32_t index) const {
    const auto word = static_cast<uint32_t>(index);
    return {{after(word), call_.serial, word, ~word}};
  }

  FERRY_WORK void write(int32_t index) { warp_.store_once(call_.memory + index, contents_of(index)); }

  /// Returns whether this lane's share is right.
  FERRY_WORK bool read_all() {
    const int32_t lanes = warp_.warps_per_block() * Warp::kLanes;
    uint32_t differences = 0;
    FERRY_ROLLED
    for (int32_t first = warp_.warp_in_block() * Warp::kLanes + warp_.lane(); first < Call::kVectors;
         first += kLoadsInFlight * lanes) {
      Vector loaded[kLoadsInFlight];
      FERRY_UNROLL_ALL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = warp_.load_once(call_.memory + (first + i * lanes) % Call::kVectors);
      }
      FERRY_UNROLL_ALL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const Vector expected = contents_of((first + i * lanes) % Call::kVectors);
        FERRY_UNROLL_ALL
        for (int word = 0; word < 4; ++word) differences |= loaded[i].words[word] ^ expected.words[word];
      }
    }
    return differences == 0;
  }

  /// Each load's address is the last one's result. Wrong contents cannot lead out of the memory.
  FERRY_WORK uint32_t follow_chain() {
    uint32_t index = 0;
    FERRY_ROLLED
    for (int32_t load = 0; load < Call::kLoads; ++load) {
      index = static_cast<uint32_t>(warp_.load_flag(reinterpret_cast<const int32_t*>(call_.memory + index))) %
              Call::kVectors;
    }
    return index;
  }

  /// A GPU's clock may tick only once a microsecond, which a sum of many averages out.
  FERRY_WORK int64_t time_fence() {
    const int64_t before = warp_.now_ns();
    warp_.release();
    return warp_.now_ns() - before;
  }

  Warp& warp_;
  const Call& call_;
};

}  // namespace ferry
