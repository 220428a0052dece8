// CPU devices for tests, which simulate the warps of a GPU, or a machine with other links.
#pragma once

#include "backend/device.hpp"

namespace ferry::test {

struct Simulation {
  /// 1 or 32, for several warps with seeded random tuning. 0 runs the calling thread, as a CPU rank does.
  int lanes = 0;
  unsigned seed = 0;
  /// A label for each rank, if a rank is to reach only the windows of those with the same label.
  std::vector<int> cliques{};
  bool host_staged = false;  ///< No NIC can reach the window.
};

std::unique_ptr<Device> make_simulated_device(const Settings& settings, const Simulation& simulation);

}  // namespace ferry::test
