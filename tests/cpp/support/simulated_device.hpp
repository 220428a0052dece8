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
  int rank = -1;             ///< For `cliques`, if the device may be asked about only some of the ranks.
  bool captured = false;     ///< It claims to have captured a graph.
  std::function<void()> before_cliques{};  ///< Runs at set-up, and in a regrouping with a new process.
  /// Gives the connection for so many ranks, in place of a CPU's. It may throw.
  std::function<Device::Connection(int ranks)> connection{};
};

std::unique_ptr<Device> make_simulated_device(const Settings& settings, const Simulation& simulation);

}  // namespace ferry::test
