// A network interface, as a transport describes it.
#pragma once

#include <string>

namespace ferry {

/// The most NICs that one rank stripes its messages over.
inline constexpr int kMaxRails = 8;

struct Nic {
  std::string name;            ///< Its name in `FERRY_NICS`, such as "rdmap79s0", "mlx5_0" or "eth0".
  std::string pci;             ///< Such as "0000:4f:00.0", or empty if it is virtual or unknown.
  double gigabits = 0;         ///< The speed per second, or 0 if it is unknown.
  bool rdma = false;           ///< The NIC moves the bytes, and not the kernel's network stack.
  bool device_memory = false;  ///< It can register GPU memory.
  /// This is false for a NIC that seems to lead to no other host, such as a container bridge. It is used
  /// only when it is named, or when there is no other.
  bool by_default = true;
};

}  // namespace ferry
