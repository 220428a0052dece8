// Reads and sets a thread's CPU mask.
#include "bootstrap/affinity.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <set>

namespace ferry {
namespace {

// One `cpu_set_t` holds 1024 CPUs, and a kernel with more refuses it. Linux supports up to 8192.
constexpr int kMaxCpus = 8192;
using CpuMask = std::array<cpu_set_t, kMaxCpus / CPU_SETSIZE>;

}  // namespace

std::vector<int> allowed_cpus() {
  CpuMask mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return {};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<int> proxy_cpus(const Topology& topology, const std::vector<std::string>& nic_pci_addresses,
                            const std::vector<int>& allowed) {
  std::set<int> near;
  for (const std::string& nic : nic_pci_addresses) {
    for (const int cpu : topology.cpus_near(nic)) near.insert(cpu);
  }
  std::vector<int> cpus;
  std::ranges::copy_if(allowed, std::back_inserter(cpus), [&](int cpu) { return near.contains(cpu); });
  return cpus.empty() ? allowed : cpus;
}

bool pin_this_thread(const std::vector<int>& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) {
    if (cpu >= 0 && cpu < kMaxCpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  }
  return sched_setaffinity(0, sizeof mask, mask.data()) == 0;
}

}  // namespace ferry
