// Tells hosts apart. It is all in this header, because plugins use it and link nothing of the library.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <fstream>

#include "common/text.hpp"

namespace ferry {

/// The id is equal for two processes that can pass each other descriptors.
inline std::uint64_t host_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  if (boot.empty()) {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    boot = name.data();
  }
  // Abstract sockets belong to a network namespace.
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return std::hash<std::string>{}(concat(boot, ' ', network.st_ino));
}

}  // namespace ferry
