// A CPU device that runs the protocol as a GPU does: on several workers at once, each of 1 or 32
// lanes, in batches. It lets a machine without a GPU find mistakes in the lane and ticket logic.
#pragma once

#include "devices/device.hpp"

namespace ferry::test {

/// Each step gets a number of workers and a pace drawn from `seed`.
std::unique_ptr<Device> make_simulated_device(const Settings& settings, int lanes, unsigned seed);

}  // namespace ferry::test
