// A network interface, as a transport describes it.
#pragma once

#include <string>

namespace ferry {

struct Nic {
  std::string name;            ///< What `FERRY_NICS` calls it: "rdmap79s0", "mlx5_0", "eth0".
  std::string pci;             ///< As "0000:4f:00.0"; empty if it is virtual or unknown.
  double gigabits = 0;         ///< 0 if unknown.
  bool rdma = false;           ///< The NIC moves the bytes, and not the kernel's network stack.
  bool device_memory = false;  ///< It can register GPU memory.
  /// False for one that works but is used only when named, such as a container bridge.
  bool by_default = true;
};

}  // namespace ferry
