// GPU windows, of three kinds.
#pragma once

#include <memory>

#include "core/settings.hpp"
#include "platform/windows.hpp"

namespace ferry {

/// `kind` is not `kAuto`. The device must be current whenever the result is used.
std::unique_ptr<WindowMemory> make_device_memory(CudaWindow kind, int device);

/// Zeroed, and at the same address for kernels.
Buffer pin_host_memory(int device, std::int64_t bytes);

}  // namespace ferry
