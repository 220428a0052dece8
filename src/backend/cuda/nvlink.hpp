// Finds out at set-up how a GPU reaches its peers. It asks NVML, which unlike CUDA also knows the GPUs that
// CUDA_VISIBLE_DEVICES hides from this process, and how many of a GPU's links are in use.
#pragma once

#include <array>
#include <iomanip>
#include <optional>
#include <vector>

#include "bootstrap/dynamic_library.hpp"

namespace ferry {

using Uuid = std::array<unsigned char, 16>;

/// The functions return 0 for success.
struct Nvml {
  using Gpu = void*;

  /// Empty where the driver's library is missing, as in a container without its `utility` capability.
  static std::optional<Nvml> load() {
    void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (library == nullptr) return {};
    const auto find = [&](const char* name) { return find_symbol(library, name, "NVML"); };
    int (*const start)() = find("nvmlInit_v2");
    if (start() != 0) return {};
    return Nvml{find("nvmlDeviceGetHandleByUUID"), find("nvmlDeviceGetNvLinkState"),
                find("nvmlDeviceGetP2PStatus")};
  }

  int (*gpu_named)(const char* name, Gpu* gpu);
  int (*link_state)(Gpu gpu, unsigned link, int* active);
  int (*peer_status)(Gpu gpu, Gpu peer, int capability, int* status);
};

inline std::string nvml_name_of(const Uuid& uuid) {
  std::string name = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) name += '-';
    name += concat(std::hex, std::setfill('0'), std::setw(2), int{uuid[i]});
  }
  return name;
}

/// Returns how many NVLinks join the GPU to all its `peers`, which is 0 if any is across PCIe. It is empty if
/// NVML does not know the GPU. A peer that it does not know is on another host or in another container, and
/// is taken to be on the GPU's NVLinks if it has any.
inline std::optional<int> count_nvlinks(const Nvml& nvml, const Uuid& own, const std::vector<Uuid>& peers) {
  constexpr int kNvlinkCapability = 2;
  constexpr unsigned kMaxLinks = 64;
  Nvml::Gpu gpu = nullptr;
  if (nvml.gpu_named(nvml_name_of(own).c_str(), &gpu) != 0) return {};
  for (const Uuid& uuid : peers) {
    Nvml::Gpu peer = nullptr;
    int status = 0;
    if (nvml.gpu_named(nvml_name_of(uuid).c_str(), &peer) == 0 &&
        nvml.peer_status(gpu, peer, kNvlinkCapability, &status) == 0 && status != 0) {
      return 0;
    }
  }
  int links = 0;
  for (unsigned link = 0; link < kMaxLinks; ++link) {
    int active = 0;
    if (nvml.link_state(gpu, link, &active) == 0 && active == 1) ++links;
  }
  return links;
}

}  // namespace ferry
