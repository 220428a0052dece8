// Matches the RDMA devices in sysfs with their files in /dev/infiniband.
#include "net/plugins/sysfs/verbs_nics.hpp"

#include <unistd.h>

#include "net/plugins/sysfs/interfaces.hpp"
#include "net/plugins/sysfs/rdma_devices.hpp"

namespace ferry {

std::vector<Nic> verbs_nics(NicVendor vendor, const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  const fs::path devices = root / fs::path(kRdmaFolder).relative_path();
  std::vector<Nic> nics;
  std::error_code ignored;
  for (const std::string& name : rdma_devices(devices)) {
    const fs::path pci_device = devices / name / "device";
    const fs::path driver = fs::read_symlink(pci_device / "driver", ignored).filename();
    if (vendor != NicVendor::kAny && driver != (vendor == NicVendor::kEfa ? "efa" : "mlx5_core")) continue;
    for (const fs::directory_entry& verbs :
         fs::directory_iterator(pci_device / "infiniband_verbs", ignored)) {
      std::string owner;
      std::ifstream(verbs.path() / "ibdev") >> owner;
      const fs::path file = root / "dev/infiniband" / verbs.path().filename();
      if (owner != name || access(file.c_str(), R_OK | W_OK) != 0) continue;
      Nic& nic = nics.emplace_back(Nic{name, read_interface(devices / name).pci});
      std::ifstream(devices / name / "ports/1/rate") >> nic.gigabits;
      nic.rdma = nic.device_memory = true;
    }
  }
  return nics;
}

}  // namespace ferry
