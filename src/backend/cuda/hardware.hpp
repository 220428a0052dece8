// Finds out what a rank's GPU is, and what links it to those of its node.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "backend/cuda/bandwidth_model.hpp"
#include "backend/cuda/nvlink.hpp"
#include "backend/cuda/runtime.hpp"

namespace ferry {

inline cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  return properties;
}

inline Uuid uuid_of(int device) { return std::bit_cast<Uuid>(properties_of(device).uuid); }

/// Returns how many NVLinks join the GPU to all its `peers`, or 0.
inline int nvlinks_between(int device, int generation, const std::vector<Uuid>& peers) {
  const int usual = generation < 9 ? 12 : 18;
  if (peers.empty()) return usual;
  static const std::optional<Nvml> kNvml = Nvml::load();
  if (const std::optional<int> links = kNvml ? count_nvlinks(*kNvml, uuid_of(device), peers) : std::nullopt) {
    return *links;
  }
  // Without NVML: peer atomics come with NVLink and not with PCIe. A peer that this process cannot see is
  // taken to be on NVLink, where a wrong guess costs SMs and not speed.
  int devices = 0;
  check(cudaGetDeviceCount(&devices), "counting the GPUs");
  for (int peer = 0; peer < devices; ++peer) {
    if (std::ranges::find(peers, uuid_of(peer)) == peers.end()) continue;
    int atomics = 0;
    check(cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, device, peer),
          "probing a link");
    if (atomics == 0) return 0;
  }
  return usual;
}

/// `gpus` are those of all ranks.
inline Hardware describe_hardware(int device, const std::vector<Uuid>& gpus, const Nodes& nodes, int rank) {
  Hardware hardware;
  hardware.sms = attribute_of(device, cudaDevAttrMultiProcessorCount);
  hardware.generation = attribute_of(device, cudaDevAttrComputeCapabilityMajor);
  // Two transfers a clock; kHz and bits to GB/s.
  hardware.memory_rate = 2e-6 / 8 * attribute_of(device, cudaDevAttrMemoryClockRate) *
                         attribute_of(device, cudaDevAttrGlobalMemoryBusWidth);
  for (const int other : nodes.present()) {
    ++hardware.ranks;
    hardware.ranks_on_gpu += gpus[other] == gpus[rank] ? 1 : 0;
  }
  std::vector<Uuid> peers;
  for (const int member : nodes.present(nodes.node_of(rank))) {
    if (gpus[member] != gpus[rank]) peers.push_back(gpus[member]);
  }
  hardware.nvlinks = nvlinks_between(device, hardware.generation, peers);
  return hardware;
}

}  // namespace ferry
