// Selects, from all the entries that libfabric lists, one way to use each NIC. Nothing here calls libfabric
// or reads the system, and no choice depends on what a NIC is called.
#pragma once

#include <rdma/fabric.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bootstrap/nic.hpp"
#include "net/plugins/sysfs/nics.hpp"

namespace ferry::libfabric {

enum class Medium { kRdma, kSockets, kSharedMemory };

struct FabricNic {
  Nic nic;
  const fi_info* host = nullptr;    ///< The entry for a region in host memory.
  const fi_info* device = nullptr;  ///< The entry for GPU memory, or null without `nic.device_memory`.
};

struct HostInfo {
  Medium medium = Medium::kSockets;
  bool one_host = false;
  std::function<InterfaceFacts(const std::string& nic)> facts;
};

/// The result points into `lists`, each of which is the head of a list, or null. Among equals the earlier
/// entry wins. Only entries with `FI_HMEM` serve GPU memory, and only those without it serve host memory.
std::vector<FabricNic> select_nics(std::span<const fi_info* const> lists, const HostInfo& host_info);

}  // namespace ferry::libfabric
