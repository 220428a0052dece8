// The state of one exchange that the GIN plugin's device code reads. `Network::port` points to it.
#pragma once

#include <nccl.h>
#include <nccl_device.h>

#include "common/wire.hpp"

namespace ferry {

struct GinPort {
  ncclDevComm communicator;
  ncclWindow_t window;
  const std::byte* memory;  ///< Where the window starts.
};

}  // namespace ferry
