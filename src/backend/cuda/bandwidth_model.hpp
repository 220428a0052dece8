// Chooses at set-up how many SMs a call takes: as many as fill the link. Rates are in GB/s, one way.
#pragma once

#include <algorithm>
#include <cmath>

#include "backend/device.hpp"

namespace ferry {

struct Hardware {
  int sms = 0;
  int generation = 0;  ///< The major compute capability.
  double memory_rate = 0;
  int ranks = 0;
  int ranks_on_gpu = 0;
  int nvlinks = 0;  ///< Those that are in use, or 0 if some peer is across PCIe.
};

/// What one SM moves over the link in the slowest calls, measured on an H100 with 4 SMs a rank: a combine
/// through the rings, or a quantised one after a local pass. Other calls after a pass reach 33 to 58.
inline constexpr double kSmLinkRate = 19;
/// The share of a link's rate that is left for rows: about 350 of an H100's 450.
inline constexpr double kUsableShare = 0.78;

inline double link_rate(const Hardware& hardware) {
  // With all ranks on one GPU the link is its memory, which reads and writes each row.
  if (hardware.ranks_on_gpu == hardware.ranks) return hardware.memory_rate / 2 / hardware.ranks;
  if (hardware.nvlinks == 0) return hardware.generation < 9 ? 32 : 64;
  return hardware.nvlinks * (hardware.generation < 10 ? 25 : 50);
}

/// For a group of one node. A local pass fills its GPU's memory bandwidth, so by default only ranks that have
/// a GPU each take it.
inline bool takes_local_pass(const Hardware& hardware, const Settings& settings, const Config& config) {
  if (settings.push == Toggle::kOn || (settings.push == Toggle::kAuto && hardware.nvlinks == 0)) return false;
  if (settings.local_pass != Toggle::kAuto) return settings.local_pass == Toggle::kOn;
  return hardware.ranks_on_gpu == 1 && is_for_large_batches(config);
}

/// Overlapping a combine's passes with its rounds doubles their number. That gains nothing if the rounds are
/// short, or if the link is itself the GPU's memory.
inline bool overlaps_passes(const Hardware& hardware, const Settings& settings, int64_t buffer_bytes) {
  if (settings.overlap_passes != Toggle::kAuto) return settings.overlap_passes == Toggle::kOn;
  return hardware.ranks_on_gpu == 1 && buffer_bytes >= 64'000'000;
}

/// The SMs of a local pass that does not quantise. One moves about 100 GB/s of the memory's traffic, and
/// twice those that would just fill it are the fastest on an H100. More only lengthen its queues.
inline int sms_that_fill_memory(const Hardware& hardware) {
  return std::clamp(static_cast<int>(hardware.memory_rate / 50), hardware.sms / 2, hardware.sms);
}

/// All ranks' kernels wait for each other, so they must fit on their GPU together.
inline int max_sms(const Hardware& hardware) { return hardware.sms / hardware.ranks_on_gpu; }

/// The most SMs that a call takes by default. A kernel that waits for a peer holds its SMs, and that peer may
/// be waiting for another kernel of this rank, such as NCCL's or a second exchange's. A third of the GPU
/// leaves room for two of those. Ranks that share a GPU leave half of it free: a GEMM that needs a cluster of
/// neighbouring SMs could otherwise not start while the others wait for its rank.
inline int max_default_sms(const Hardware& hardware) {
  const int limit = max_sms(hardware);
  return std::max(limit / (hardware.ranks_on_gpu == 1 ? 3 : 2), std::min(limit, 2));
}

inline int sms_that_fill_link(const Hardware& hardware) {
  return static_cast<int>(std::ceil(link_rate(hardware) * kUsableShare / kSmLinkRate));
}

inline int default_sms(const Hardware& hardware) {
  return std::min(std::max(sms_that_fill_link(hardware), 4), max_default_sms(hardware));
}

/// See `Device::Connection::link_bound`.
inline bool link_bound(const Hardware& hardware, int sms) {
  return hardware.ranks_on_gpu < hardware.ranks && sms >= sms_that_fill_link(hardware);
}

}  // namespace ferry
