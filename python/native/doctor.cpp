// The bindings behind `ferry doctor`, which list a host's settings, GPUs, transports and topology. The
// results are plain dicts, because they travel between ranks and end up as JSON.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "bootstrap/nic_choice.hpp"
#include "bootstrap/windows.hpp"
#include "common/text.hpp"
#include "net/transport_selection.hpp"

#ifdef FERRY_WITH_CUDA
#include "backend/cuda/nic_access.hpp"
#include "backend/cuda/runtime.hpp"
#endif

namespace ferry {
namespace {

/// Builds a dict from pairs such as `"name"_a = value`.
template <class... Fields>
nb::object dict_of(Fields&&... fields) {
  return nb::module_::import_("builtins").attr("dict")(std::forward<Fields>(fields)...);
}

nb::list list_settings() {
  nb::list all;
  for (const SettingState& state : setting_states()) {
    all.append(dict_of("name"_a = state.name, "value"_a = state.value, "is_set"_a = state.is_set,
                       "problem"_a = state.problem));
  }
  return all;
}

nb::list list_transports(bool one_host, int cuda_device) {
  nb::list all;
  for (const TransportState& state : transport_states({"", one_host, cuda_device})) {
    nb::list nics;
    for (const Nic& nic : state.nics) {
      nics.append(dict_of("name"_a = nic.name, "pci"_a = nic.pci, "gigabits"_a = nic.gigabits,
                          "rdma"_a = nic.rdma, "device_memory"_a = nic.device_memory,
                          "by_default"_a = nic.by_default));
    }
    all.append(dict_of("name"_a = state.name, "usable"_a = state.usable, "reason"_a = state.reason,
                       "nics"_a = nics));
  }
  return all;
}

/// Returns the names of the NICs that the host's rank `own` would send through, under the settings in force.
std::vector<std::string> rails_of_rank(const std::vector<std::string>& gpus, int own,
                                       const nb::list& described) {
  std::vector<Nic> nics;
  for (const nb::handle nic : described) {
    nics.push_back({nb::cast<std::string>(nic["name"]), nb::cast<std::string>(nic["pci"]),
                    nb::cast<double>(nic["gigabits"]), nb::cast<bool>(nic["rdma"]),
                    nb::cast<bool>(nic["device_memory"]), nb::cast<bool>(nic["by_default"])});
  }
  const Topology& topology = Topology::of_this_machine();
  const Settings settings = valid_settings();
  const HostRanks host{gpus, own};
  std::vector<std::string> names;
  for (const Nic& rail :
       choose_rails(topology, host, allowed_nics(nics, settings, host.position(topology)), settings)) {
    names.push_back(rail.name);
  }
  return names;
}

#ifdef FERRY_WITH_CUDA
const char* link_between(int device, int peer) {
  if (device == peer) return "self";
  int access = 0;
  check(cudaDeviceCanAccessPeer(&access, device, peer), "probing a link");
  if (access == 0) return "none";
  // Peer atomics come with NVLink and not with PCIe.
  int atomics = 0;
  check(cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, device, peer),
        "probing a link");
  return atomics != 0 ? "nvlink" : "pcie";
}

/// This creates no CUDA context on any GPU.
nb::list list_gpus() {
  int devices = 0;
  if (const cudaError_t code = cudaGetDeviceCount(&devices); code != cudaSuccess) {
    throw Error(cudaGetErrorString(code));
  }
  nb::list all;
  for (int device = 0; device < devices; ++device) {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, device), "reading the GPU's properties");
    std::vector<std::string> peers(devices);
    for (int peer = 0; peer < devices; ++peer) peers[peer] = link_between(device, peer);
    all.append(
        dict_of("name"_a = std::string(gpu.name), "architecture"_a = concat("SM", gpu.major, gpu.minor),
                "sms"_a = gpu.multiProcessorCount, "memory_bytes"_a = gpu.totalGlobalMem,
                "pci"_a = pci_address_of(device),
                "why_no_rdma"_a = std::string(NicAccess(device).unavailable_reason()), "peers"_a = peers));
  }
  return all;
}
#else
nb::list list_gpus() { throw Error("this build of Ferry is CPU-only"); }
#endif

}  // namespace

void define_doctor(nb::module_& module) {
  module.def("settings", list_settings);
  module.def("unknown_settings", unknown_settings);
  module.def("check_transport", [](const std::string& name, const std::string& origin) {
    TransportName::parse(name, origin.c_str());
  });
  module.def("host_id", host_id);
  module.def("gpus", list_gpus);
  module.def("transports", list_transports);
  module.def("rdma_devices", [] { return rdma_devices(); });
  module.def("why_topology_unknown", [] { return Topology::of_this_machine().why_unknown(); });
  module.def("nearness", [](const std::string& a, const std::string& b) {
    return Topology::of_this_machine().nearness(a, b);
  });
  // For `ferry plan`: the rails of each rank of a host whose RDMA NICs are all alike.
  module.def("share_nics", [](size_t ranks, size_t nics) {
    return assign_nics(Topology::of_this_machine(), std::vector<std::string>(ranks),
                       std::vector<Nic>(nics, {.name = "", .pci = "", .rdma = true}));
  });
  module.def("rails_of_rank", rails_of_rank);
}

}  // namespace ferry
