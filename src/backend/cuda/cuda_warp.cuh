// The `Warp` of the CUDA backend: a hardware warp of 32 lanes. See kernels/primitives/warp.hpp.
#pragma once

#include <cstring>

#include "backend/cuda/ptx.cuh"
#include "common/tagged.hpp"
#include "kernels/primitives/link_delay.hpp"

namespace ferry {

struct CudaClock {
  static FERRY_WORK int64_t now_ns() { return ptx::now_ns(); }
  /// Leaves the SM to the other warps for at most this long.
  static FERRY_WORK void pause(int32_t ns) { __nanosleep(ns / 2); }
};

class CudaWarp : public CudaClock {
 public:
  static constexpr int kLanes = 32;
  static constexpr uint32_t kPollsPerCheck = 64;
  static constexpr uint32_t kFastPathPolls = 256;
  static constexpr uint32_t kAllLanes = ~0U;

  static FERRY_WORK int lane() { return static_cast<int>(threadIdx.x % kLanes); }
  /// Collective: the shuffle tells the compiler that all lanes agree, so it can use uniform registers.
  static FERRY_WORK int warp() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kLanes), 0); }
  FERRY_WORK int warp_in_block() const { return warp_in_block_; }
  static FERRY_WORK int warps_per_block() { return static_cast<int>(blockDim.x / kLanes); }
  static FERRY_WORK int block_index() { return static_cast<int>(blockIdx.x); }
  static FERRY_WORK int num_blocks() { return static_cast<int>(gridDim.x); }
  /// Consecutive indices are on different SMs, so that a few busy warps spread over all of them.
  FERRY_WORK int index() const { return warp_in_block_ * active_blocks_ + block_index(); }
  FERRY_WORK int num_warps() const { return warps_per_block() * active_blocks_; }
  FERRY_WORK bool use_blocks(int num_blocks) {
    active_blocks_ = num_blocks;
    return block_index() < num_blocks;
  }
  static FERRY_WORK bool sync_block(bool bit) { return __syncthreads_and(bit) != 0; }
  static FERRY_WORK std::byte* scratch() {
    extern __shared__ __align__(128) std::byte shared[];
    return shared;
  }
  static FERRY_WORK int32_t scratch_bytes() { return ptx::dynamic_shared_bytes(); }

  static FERRY_WORK void sync() { __syncwarp(); }
  static FERRY_WORK uint32_t ballot(bool bit) { return __ballot_sync(kAllLanes, bit); }
  static FERRY_WORK int32_t maximum(int32_t value) { return __reduce_max_sync(kAllLanes, value); }
  static FERRY_WORK int32_t total(int32_t value) { return __reduce_add_sync(kAllLanes, value); }
  static FERRY_WORK uint32_t match(int32_t key) { return __match_any_sync(kAllLanes, key); }

  template <class T>
  static FERRY_WORK T shuffle(T value, int from) {
    uint32_t words[sizeof(T) / 4];
    static_assert(sizeof words == sizeof(T));
    memcpy(words, &value, sizeof words);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, from);
    memcpy(&value, words, sizeof words);
    return value;
  }

  // From SM90 on, flags are relaxed and the fences stand apart, so that polling leaves the SM's L1 alone and
  // one fence serves many flags. Fences are cumulative: with the warp barrier on their inner side, they cover
  // every lane's accesses, whichever lane touches the flag. Peers may be other GPUs, hence the system scope.
  static FERRY_WORK uint64_t load_flag(const uint64_t* flag) { return ptx::load_flag(flag); }
  static FERRY_WORK int32_t load_flag(const int32_t* flag) { return ptx::load_flag(flag); }
  static FERRY_WORK CallHeader load_flag(const CallHeader* flag) { return ptx::load_atomic<true>(flag); }
  static FERRY_WORK void signal(uint64_t* flag, uint64_t value) { ptx::store_relaxed(flag, value); }
  static FERRY_WORK void acquire() {
    ptx::fence_acquire();
    sync();
  }
  static FERRY_WORK void release() {
    sync();
    const LinkTrip trip(CudaClock{});
    ptx::fence_release();
    trip.hold(CudaClock{});
  }
  // These two save a system fence, which takes 1.5 to 2.5 us on an H100. Before the first, and before
  // `arrive_after_loads`, every warp has used what it loaded, and no store can change a value that is in a
  // register. NCCL returns its buffers in the same way. And a kernel begins only when those before it have
  // performed all their accesses, also in `ptx::await_previous_kernel`.
  static FERRY_WORK void release_loads() { sync(); }
  static FERRY_WORK void release_earlier_kernels() {}

  // nvcc would move a record field by field, and each scattered access costs an SM two cycles a lane.
  template <class T>
  static FERRY_WORK T load(const T* record) {
    return ptx::load_whole(record);
  }
  template <class T>
  static FERRY_WORK void store(T* to, const T& record) {
    ptx::store_whole(to, record);
  }

  template <class T>
  static FERRY_WORK Bits<T> load_bits(const T* record) {
    return load(reinterpret_cast<const Bits<T>*>(record));
  }

  static FERRY_WORK Vector load_once(const Vector* from) {
    const uint4 vector = ptx::load_once(reinterpret_cast<const uint4*>(from));
    return {{vector.x, vector.y, vector.z, vector.w}};
  }
  static FERRY_WORK Vector load_last(const Vector* from) {
    const uint4 vector = __ldcs(reinterpret_cast<const uint4*>(from));
    return {{vector.x, vector.y, vector.z, vector.w}};
  }
  static FERRY_WORK void store_once(Vector* to, const Vector& vector) {
    ptx::store_once(reinterpret_cast<uint4*>(to),
                    {vector.words[0], vector.words[1], vector.words[2], vector.words[3]});
  }
  static FERRY_WORK void store_last(Vector* to, const Vector& vector) {
    __stcs(reinterpret_cast<uint4*>(to),
           {vector.words[0], vector.words[1], vector.words[2], vector.words[3]});
  }
  static FERRY_WORK uint32_t load_once(const uint32_t* from) { return ptx::load_once(from); }
  static FERRY_WORK void store_once(uint32_t* to, uint32_t word) { ptx::store_once(to, word); }
  static FERRY_WORK void discard_line(const void* memory) { ptx::discard_line(memory); }

  template <class T>
  static FERRY_WORK T load_atomic(const T* record) {
    return ptx::load_atomic<false>(record);
  }
  template <class T>
  static FERRY_WORK void store_atomic(T* to, const T& record) {
    ptx::store_atomic(to, record);
  }

  static FERRY_WORK int32_t add(int32_t* word, int32_t amount) { return atomicAdd(word, amount); }
  static FERRY_WORK uint64_t add(uint64_t* word, uint64_t amount) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);
  }
  static FERRY_WORK uint32_t set_bits(uint32_t* word, uint32_t bits) { return atomicOr(word, bits); }
  static FERRY_WORK uint64_t swap(uint64_t* word, uint64_t value) {
    return atomicExch(reinterpret_cast<unsigned long long*>(word), value);
  }
  static FERRY_WORK bool claim(uint64_t* word) { return ptx::exchange_acquire(word, 1) == 0; }
  static FERRY_WORK uint64_t arrive(uint64_t* counter, uint64_t amount) {
    return ptx::add_acquire_release(counter, amount);
  }

  static FERRY_WORK uint64_t arrive_after_loads(uint64_t* counter, uint64_t amount) {
    return add(counter, amount);
  }

  static FERRY_WORK void wake_peers() {}
  static FERRY_WORK void idle(uint32_t polls) {
    if (polls != 0) __nanosleep(polls < 1024 ? 64 : 1024);
  }
  static FERRY_WORK void let_next_kernel_start() { ptx::let_next_kernel_start(); }
  static FERRY_WORK void await_previous_kernel() { ptx::await_previous_kernel(); }

  static FERRY_WORK void fill(std::byte* to, uint8_t byte, int64_t bytes) {
    const int64_t head = min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % 16));
    const int64_t tail = head + (bytes - head) / 16 * 16;
    const uint32_t word = byte * 0x01010101U;
    if (lane() < head) to[lane()] = std::byte{byte};
    FERRY_ROLLED
    for (int64_t i = head + lane() * 16; i < tail; i += kLanes * 16) {
      *at_offset<uint4>(to, i) = {word, word, word, word};
    }
    if (tail + lane() < bytes) to[tail + lane()] = std::byte{byte};
  }

  static FERRY_WORK void copy(void* to, const void* from, int64_t bytes) {
    constexpr int kInFlight = 4;
    FERRY_ROLLED
    for (int64_t base = 0; base < bytes / 16; base += kInFlight * kLanes) {
      uint4 values[kInFlight];
      const int64_t first = base + lane();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool valid = first + i * kLanes < bytes / 16;
        values[i] = valid ? load(static_cast<const uint4*>(from) + first + i * kLanes) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kLanes < bytes / 16) store(static_cast<uint4*>(to) + first + i * kLanes, values[i]);
      }
    }
  }

  static FERRY_WORK void prefetch_line(const void* memory) { ptx::prefetch_line(memory); }
  static FERRY_WORK void prefetch_range(const void* memory, int32_t bytes) {
    FERRY_ROLLED
    for (int32_t at = 0; !ptx::kHasBulkCopy && at < bytes; at += 128) {
      prefetch_line(static_cast<const char*>(memory) + at);
    }
    ptx::prefetch_bulk(memory, bytes);
  }
  static FERRY_WORK void prefetch(const void* memory, int32_t bytes) {
    FERRY_ROLLED
    for (int32_t base = 0; base < bytes; base += kLanes * 128) {
      if (base + lane() * 128 < bytes)
        ptx::prefetch_line(static_cast<const char*>(memory) + base + lane() * 128);
    }
  }

 private:
  const int warp_in_block_ = warp();
  int active_blocks_ = num_blocks();
};

}  // namespace ferry
