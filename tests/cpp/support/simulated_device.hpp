// CPU devices for tests: with the shape of a GPU, or on a made-up machine.
#pragma once

#include "backend/device.hpp"

namespace ferry::test {

struct Simulation {
  /// 1 or 32, for several warps with a seeded pace. 0 runs the calling thread, as a CPU rank does.
  int lanes = 0;
  unsigned seed = 0;
  std::vector<int>
      cliques{};         ///< A label for each rank, if ranks are to reach only the windows of their own.
  bool in_ring = false;  ///< No NIC can reach the window.
};

std::unique_ptr<Device> make_simulated_device(const Settings& settings, const Simulation& simulation);

}  // namespace ferry::test
