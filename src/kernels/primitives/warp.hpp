// The warp abstraction. The kernels are written once, for warps whose lanes run in step: 32 lanes on a GPU,
// and a thread with one lane on a CPU. Each backend supplies a `Warp` type with these members:
//
//   kLanes, lane(), index(), num_warps()                    the lane in its warp, and the warp in its rank
//   warp_in_block(), warps_per_block()                      the warp in its block
//   block_index(), num_blocks()                             the block in its rank
//   use_blocks(n)                                           counts only the first n blocks' warps from now
//                                                           on, and returns true in those
//   sync_block(bit), scratch()                              the block's barrier, which returns whether all
//                                                           bits are set, and its shared memory
//   scratch_bytes()                                         the size of that, for warps of 32 lanes
//   sync(), ballot(bit), shuffle(value, lane), match(key)   collective, as in a CUDA warp
//   release(), then signal(flag, value)                     release() is collective, at system scope
//   release_loads()                                         like release(), but only for loads, and for
//                                                           discards that came before an arrive()
//   release_earlier_kernels()                               like release(), but only for what they wrote
//   load_flag(flag), then acquire()                         acquire() is collective, at system scope
//   load(record), store(to, record)                         8 or 16 aligned bytes at once
//   load_bits(record)                                       the same load, as plain `Bits`
//   load_once(unit), store_once(to, unit)                   a vector or a word of a row, past L1
//   load_last(unit), store_last(to, unit)                   a vector that is also the first to leave L2
//   load_atomic(record), store_atomic(to, record)           16 bytes as one access at system scope, with no
//                                                           ordering. The last 8 say whether the rest is
//                                                           valid
//   add(word, n), set_bits(word, bits)                      atomic within the rank; return the old word
//   arrive(counter, n)                                      add(counter, n), acquiring and releasing
//   arrive_after_loads(counter, n)                          the same, but it orders only loads
//   let_next_kernel_start()                                 a hint that this block will wait for nothing more
//   await_previous_kernel()                                 for a kernel that the host let start early
//   swap(word, value)                                       an atomic exchange, with no ordering
//   claim(word)                                             sets it to 1, acquiring; true if it was 0
//   wake_peers()                                            wakes ranks that sleep on the signals so far
//   now_ns(), idle(polls), kPollsPerCheck, kFastPathPolls   for waiting
//   fill(to, byte, bytes), copy(to, from, bytes)            collective; a copy is aligned to 16 bytes
//   prefetch(memory, bytes), prefetch_line(memory)          hints; the first is collective
//   prefetch_range(memory, bytes)                           a hint by one lane, in units of 16 bytes
//   discard_line(memory)                                    a hint that the line's contents may be lost
//
// Rows are copied and summed by two more types of the backend, a `Scatter` and a `Reducer`: see
// high_throughput/dispatch.hpp and combine.hpp. This file builds loops and scans from the members above.
#pragma once

#include "common/portable.hpp"

namespace ferry {

/// Calls `visit(i)` for each `i < count`, in lane `i % kLanes`. All lanes make the same number of iterations.
/// After a loop that touches a flag and that lanes leave at different times, nvcc stops assuming that the
/// warp runs in step, and the inner loops that copy and sum rows grow by half.
template <class Warp, class Visit>
FERRY_WORK void for_each(Warp& warp, int32_t count, Visit visit) {
  FERRY_ROLLED
  for (int32_t base = 0; base < count; base += Warp::kLanes) {
    if (base + warp.lane() < count) visit(base + warp.lane());
  }
}

/// Likewise, over all lanes of a block.
template <class Warp, class Visit>
FERRY_WORK void for_each_in_block(Warp& warp, int32_t count, Visit visit) {
  FERRY_ROLLED
  for (int32_t base = warp.warp_in_block() * Warp::kLanes; base < count;
       base += warp.warps_per_block() * Warp::kLanes) {
    if (base + warp.lane() < count) visit(base + warp.lane());
  }
}

template <class T>
struct Scanned {
  T before;  ///< The sum over the lower lanes.
  T total;
};

template <class Warp, class T>
FERRY_WORK Scanned<T> scan(Warp& warp, T value) {
  T sum = value;
  for (int step = 1; step < Warp::kLanes; step *= 2) {
    const T lower = warp.shuffle(sum, max(warp.lane() - step, 0));
    if (warp.lane() >= step) sum += lower;
  }
  return {sum - value, warp.shuffle(sum, Warp::kLanes - 1)};
}

template <class Warp, class T>
FERRY_WORK T total(Warp& warp, T value) {
  if constexpr (sizeof(T) == 4 && requires { warp.total(value); }) {
    return warp.total(value);
  } else {
    for (int step = 1; step < Warp::kLanes; step *= 2) value += warp.shuffle(value, warp.lane() ^ step);
    return value;
  }
}

template <class Warp, class T>
FERRY_WORK T maximum(Warp& warp, T value) {
  if constexpr (requires { warp.maximum(value); }) {
    return warp.maximum(value);
  } else {
    for (int step = 1; step < Warp::kLanes; step *= 2) {
      value = max(value, warp.shuffle(value, warp.lane() ^ step));
    }
    return value;
  }
}

/// Calls `visit(i, before)` for each `i < count`, where `before` sums `value_of` over the lower `i`.
/// Returns the sum of all.
template <class Warp, class ValueOf, class Visit>
FERRY_WORK auto scan_range(Warp& warp, int32_t count, ValueOf value_of, Visit visit) {
  decltype(value_of(0)) carry = 0;
  FERRY_ROLLED
  for (int32_t base = 0; base < count; base += Warp::kLanes) {
    const int32_t i = base + warp.lane();
    const auto sums = scan(warp, i < count ? value_of(i) : 0);
    if (i < count) visit(i, carry + sums.before);
    carry += sums.total;
  }
  return carry;
}

/// Calls `visit(offset, bytes)` for this warp's share of an array that all warps go through together.
template <class Warp, class Visit>
FERRY_WORK void for_share(Warp& warp, int64_t bytes, Visit visit) {
  const int64_t share = round_up(ceil_div<int64_t>(bytes, warp.num_warps()), 512);
  const int64_t begin = warp.index() * share;
  if (begin < bytes) visit(begin, min(share, bytes - begin));
}

template <class Warp>
FERRY_WORK void fill_share(Warp& warp, void* array, uint8_t byte, int64_t bytes) {
  for_share(warp, bytes, [&](int64_t offset, int64_t share) {
    warp.fill(static_cast<std::byte*>(array) + offset, byte, share);
  });
}

/// Counts `expected` arrivals. True for the last, which sees what all others did, and resets the counter.
template <class Warp>
FERRY_WORK bool arrives_last(Warp& warp, uint64_t* counter, int32_t expected) {
  warp.sync();
  const uint64_t before = warp.lane() == 0 ? warp.arrive(counter, 1) : 0;
  warp.sync();
  if (warp.shuffle(before, 0) + 1 != static_cast<uint64_t>(expected)) return false;
  if (warp.lane() == 0) *counter = 0;
  return true;
}

}  // namespace ferry
