// Named wrappers for the PTX that the kernels use. This file holds all that differs between architectures,
// and all inline assembly but the conversions in sums.cuh.
#pragma once

#include <cstring>

#include "common/formats.hpp"

namespace ferry::ptx {

/// Whether the code being compiled has the bulk copy engine (TMA). Without it, the functions that
/// drive it are empty and are never called.
#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBulkCopy = true;
#define FERRY_BULK_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kHasBulkCopy = false;
#define FERRY_BULK_ASM(...)
#endif

/// One-sided fences came with SM90, where an acquire only drops the SM's L1 lines. Before it a fence also
/// waits for all stores, so there each load of a flag acquires instead.
#if __CUDA_ARCH__ >= 900
#define FERRY_FLAG_ORDER "relaxed"
FERRY_WORK void fence_acquire() { asm volatile("fence.acquire.sys;" ::: "memory"); }
FERRY_WORK void fence_release() { asm volatile("fence.release.sys;" ::: "memory"); }
#else
#define FERRY_FLAG_ORDER "acquire"
FERRY_WORK void fence_acquire() {}
FERRY_WORK void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
#endif

FERRY_WORK uint64_t load_flag(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld." FERRY_FLAG_ORDER ".sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

FERRY_WORK int32_t load_flag(const int32_t* address) {
  int32_t value;
  asm volatile("ld." FERRY_FLAG_ORDER ".sys.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

/// 16 bytes as one atomic access, which PTX has from SM70 on.
template <bool kFlag, class T>
FERRY_WORK T load_atomic(const T* address) {
  static_assert(sizeof(T) == 16 && alignof(T) == 16);
  uint64_t words[2];
#define FERRY_LOAD_128(order)                                                                           \
  asm volatile("{ .reg .b128 both; ld." order ".sys.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }" \
               : "=l"(words[0]), "=l"(words[1])                                                         \
               : "l"(address)                                                                           \
               : "memory")
  if constexpr (kFlag) {
    FERRY_LOAD_128(FERRY_FLAG_ORDER);
  } else {
    FERRY_LOAD_128("relaxed");
  }
#undef FERRY_LOAD_128
  T record;
  memcpy(&record, words, sizeof record);
  return record;
}

template <class T>
FERRY_WORK void store_atomic(T* address, const T& record) {
  static_assert(sizeof(T) == 16 && alignof(T) == 16);
  uint64_t words[2];
  memcpy(words, &record, sizeof record);
  asm volatile(
      "{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.sys.global.b128 [%0], both; }" ::"l"(address),
      "l"(words[0]), "l"(words[1])
      : "memory");
}

/// Programmatic dependent launch, from SM90 on. A kernel that is launched so may start before the one before
/// it has ended, and must call the first function before it touches memory. The second lets the next kernel
/// start.
FERRY_WORK void await_previous_kernel() { FERRY_BULK_ASM("griddepcontrol.wait;" ::: "memory"); }
FERRY_WORK void let_next_kernel_start() { FERRY_BULK_ASM("griddepcontrol.launch_dependents;"); }

FERRY_WORK void store_relaxed(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// Loads a struct of 8 or 16 bytes in one access.
template <class T>
FERRY_WORK T load_whole(const T* address) {
  static_assert(sizeof(T) == alignof(T) && (sizeof(T) == 8 || sizeof(T) == 16));
  uint64_t words[2];
  if constexpr (sizeof(T) == 8) {
    asm volatile("ld.global.u64 %0, [%1];" : "=l"(words[0]) : "l"(address) : "memory");
  } else {
    asm volatile("ld.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words[0]), "=l"(words[1])
                 : "l"(address)
                 : "memory");
  }
  T record;
  memcpy(&record, words, sizeof record);
  return record;
}

template <class T>
FERRY_WORK void store_whole(T* address, const T& record) {
  static_assert(sizeof(T) == alignof(T) && (sizeof(T) == 8 || sizeof(T) == 16));
  uint64_t words[2];
  memcpy(words, &record, sizeof record);
  if constexpr (sizeof(T) == 8) {
    asm volatile("st.global.u64 [%0], %1;" ::"l"(address), "l"(words[0]) : "memory");
  } else {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(words[0]), "l"(words[1]) : "memory");
  }
}

/// These two bypass L1. They are for rows, which no SM reads twice.
template <class Unit>
FERRY_WORK Unit load_once(const Unit* address) {
  return __ldcg(address);
}
template <class Unit>
FERRY_WORK void store_once(Unit* address, Unit value) {
  __stcg(address, value);
}

/// A streaming store. Under a branch, nvcc would compute each address of a series anew.
FERRY_WORK void store_last_if(bool present, void* address, uint4 value) {
  asm volatile(
      "{ .reg .pred present; setp.ne.u32 present, %5, 0; "
      "@present st.global.cs.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(uint32_t{present})
      : "memory");
}

/// Lanes that name the same line each cost a request.
FERRY_WORK void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Both arguments are multiples of 16.
FERRY_WORK void prefetch_bulk([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
  FERRY_BULK_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

FERRY_WORK float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// In each half of two words of 16-bit floats, the greater magnitude or NaN, with any sign.
template <Type kType>
FERRY_WORK uint32_t larger_halves(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  uint32_t result;
  if constexpr (kType == Type::kBFloat16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
#else
  return __vmaxu2(a & 0x7fff7fffU, b & 0x7fff7fffU);
#endif
}

/// Converts two finite values to two bytes of E4M3. The instruction came with SM89.
FERRY_WORK uint32_t e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return E4M3::encode(low) | E4M3::encode(high) << 8;
#endif
}

/// The reverse, for two bytes that are not NaN.
FERRY_WORK void e4m3_values(uint16_t pair, float& low, float& high) {
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both; "
      "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(low), "=f"(high)
      : "h"(pair));
#else
  low = E4M3::decode_signed(pair & 0xff);
  high = E4M3::decode_signed(pair >> 8);
#endif
}

/// `e4m3_pair`, twice.
FERRY_WORK uint32_t e4m3_word(float4 values) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %2};"
      : "=r"(word)
      : "h"(static_cast<uint16_t>(e4m3_pair(values.x, values.y))),
        "h"(static_cast<uint16_t>(e4m3_pair(values.z, values.w))));
  return word;
}

/// The reverse. Collective: a tensor core multiplies the FP16 values by the identity matrix, which widens
/// four of them exactly in one instruction. Zeros may lose their sign, and a NaN may spread to the other
/// lanes of its aligned group of four.
FERRY_WORK float4 e4m3_word_values(uint32_t word) {
  float4 values;
#if __CUDA_ARCH__ >= 890
  // A lane holds two adjacent rows in one column of the 8 by 8 matrix.
  constexpr uint32_t kOne = 0x3c00;
  const uint32_t column = threadIdx.x % 32 / 4;
  const uint32_t identity = column / 2 == threadIdx.x % 4 ? kOne << column % 2 * 16 : 0;
  asm volatile(
      "{ .reg .b16 low, high; .reg .b32 first, second; mov.b32 {low, high}, %4; "
      "cvt.rn.f16x2.e4m3x2 first, low; cvt.rn.f16x2.e4m3x2 second, high; "
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {first, second}, {%5}, "
      "{%6, %6, %6, %6}; }"
      : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
      : "r"(word), "r"(identity), "f"(0.0F));
#else
  e4m3_values(static_cast<uint16_t>(word), values.x, values.y);
  e4m3_values(static_cast<uint16_t>(word >> 16), values.z, values.w);
#endif
  return values;
}

FERRY_WORK uint64_t add_acquire_release(uint64_t* address, uint64_t amount) {
  uint64_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(address), "l"(amount)
               : "memory");
  return before;
}

FERRY_WORK uint64_t exchange_acquire(uint64_t* address, uint64_t value) {
  uint64_t before;
  asm volatile("atom.acquire.gpu.global.exch.b64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(address), "l"(value)
               : "memory");
  return before;
}

FERRY_WORK int64_t now_ns() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// Bulk copies reach memory through the async proxy, which ordinary fences do not order. These two
/// order it against ordinary accesses, in both directions.
FERRY_WORK void fence_bulk_global() { FERRY_BULK_ASM("fence.proxy.async.global;" ::: "memory"); }
FERRY_WORK void fence_bulk_shared() { FERRY_BULK_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

/// How eagerly L2 gives up a line.
enum class Keep { kBriefly, kNormally };

FERRY_WORK uint64_t cache_policy(Keep keep) {
  uint64_t policy;
  if (keep == Keep::kBriefly) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

FERRY_WORK uint4 load_with(const uint4* address, uint64_t policy) {
  uint4 value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address), "l"(policy)
               : "memory");
  return value;
}

FERRY_WORK void store_with(uint4* address, uint4 value, uint64_t policy) {
  asm volatile("st.global.cg.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy)
               : "memory");
}

/// True in one lane of the warp, always the same.
FERRY_WORK bool elect() {
  uint32_t elected = 0;
  FERRY_BULK_ASM("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

/// Drops a 128-byte line from L2 without writing it back. It counts as a write of unknown bytes.
FERRY_WORK void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

FERRY_WORK int32_t dynamic_shared_bytes() {
  int32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

FERRY_WORK uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

FERRY_WORK uint4 load_shared(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

FERRY_WORK uint2 load_shared_pair(uint32_t address) {
  uint2 value;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "r"(address) : "memory");
  return value;
}

FERRY_WORK uint32_t load_shared_word(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

/// Asynchronous copies by a single lane, 16 bytes each, in groups that complete in order. They bypass L1.
///
/// `to` must not be the sum of a register and a uniform value: with a cache hint, ptxas 13.0 encodes that
/// as an illegal instruction.
template <Keep kKeep = Keep::kBriefly>
FERRY_WORK void async_load(uint32_t to, const void* from) {
  if constexpr (kKeep == Keep::kNormally) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "l"(cache_policy(kKeep))
                 : "memory");
  }
}
/// Unless `present`, these two read nothing, and the second writes zeros.
FERRY_WORK void async_load_if(bool present, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred present; setp.ne.u32 present, %3, 0; "
      "@present cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2; }" ::"r"(to),
      "l"(from), "l"(cache_policy(Keep::kBriefly)), "r"(uint32_t{present})
      : "memory");
}
FERRY_WORK void async_load_or_zero(bool present, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %3, 0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %2; }" ::"r"(to),
      "l"(from), "l"(cache_policy(Keep::kBriefly)), "r"(uint32_t{present})
      : "memory");
}
FERRY_WORK void async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
FERRY_WORK void async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// An mbarrier whose phase ends once one thread has said how many bytes to expect, and they have arrived.
FERRY_WORK void barrier_init([[maybe_unused]] uint32_t barrier) {
  FERRY_BULK_ASM("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
  fence_bulk_shared();
}

FERRY_WORK void barrier_expect([[maybe_unused]] uint32_t barrier, [[maybe_unused]] uint32_t bytes) {
  FERRY_BULK_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/// Needs no deadline: it waits for loads from mapped memory, never for a peer's code.
FERRY_WORK void barrier_wait([[maybe_unused]] uint32_t barrier, [[maybe_unused]] uint32_t parity) {
  FERRY_BULK_ASM(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; "
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

FERRY_WORK void bulk_load([[maybe_unused]] uint32_t to, [[maybe_unused]] const void* from,
                          [[maybe_unused]] uint32_t bytes, [[maybe_unused]] uint32_t barrier,
                          [[maybe_unused]] uint64_t policy) {
  FERRY_BULK_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

FERRY_WORK void bulk_store([[maybe_unused]] void* to, [[maybe_unused]] uint32_t from,
                           [[maybe_unused]] uint32_t bytes, [[maybe_unused]] uint64_t policy) {
  FERRY_BULK_ASM("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
                 "r"(from), "r"(bytes), "l"(policy)
                 : "memory");
}

FERRY_WORK void bulk_commit() { FERRY_BULK_ASM("cp.async.bulk.commit_group;" ::: "memory"); }
/// Waits until this thread's bulk stores have read their shared memory.
FERRY_WORK void bulk_wait_read() { FERRY_BULK_ASM("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
/// Waits until this thread's bulk stores are complete.
FERRY_WORK void bulk_wait_written() { FERRY_BULK_ASM("cp.async.bulk.wait_group 0;" ::: "memory"); }

#undef FERRY_BULK_ASM
#undef FERRY_FLAG_ORDER

}  // namespace ferry::ptx
