// CPU affinity, which keeps a proxy thread near its NICs.
#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "bootstrap/topology.hpp"

namespace ferry {

// One `cpu_set_t` holds 1024 CPUs, and a kernel with more refuses it. Linux supports up to 8192.
inline constexpr int kMaxCpus = 8192;
using CpuMask = std::array<cpu_set_t, kMaxCpus / CPU_SETSIZE>;

/// The CPUs that the calling thread may use, in ascending order. The list is empty if the kernel does not
/// say.
inline std::vector<int> allowed_cpus() {
  CpuMask mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return {};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

/// Returns the CPUs of `allowed` that are near any of these NICs, or all of `allowed` if none is.
inline std::vector<int> proxy_cpus(const Topology& topology,
                                   const std::vector<std::string>& nic_pci_addresses,
                                   const std::vector<int>& allowed) {
  std::set<int> near;
  for (const std::string& nic : nic_pci_addresses) {
    for (const int cpu : topology.cpus_near(nic)) near.insert(cpu);
  }
  std::vector<int> cpus;
  std::ranges::copy_if(allowed, std::back_inserter(cpus), [&](int cpu) { return near.contains(cpu); });
  return cpus.empty() ? allowed : cpus;
}

/// Pins only the calling thread to `cpus`. Returns false if the kernel refuses, which costs nothing but
/// speed.
inline bool pin_this_thread(const std::vector<int>& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) {
    if (cpu >= 0 && cpu < kMaxCpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  }
  return sched_setaffinity(0, sizeof mask, mask.data()) == 0;
}

}  // namespace ferry
