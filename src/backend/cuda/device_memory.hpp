// Allocates and maps GPU windows at set-up, by file descriptor, fabric handle or legacy IPC.
#pragma once

#include <memory>

#include "backend/device.hpp"
#include "bootstrap/windows.hpp"
#include "common/settings.hpp"

namespace ferry {

/// `kind` is not `kAuto`. The device must be current whenever the result is used.
std::unique_ptr<WindowMemory> make_device_memory(CudaWindow kind, int device);

/// In any thread. It waits for the copy, and for nothing that is queued.
void copy_aside(int device, void* to, const void* from, std::int64_t bytes);

/// See `Device::reserve_addresses`. The device must be current.
Mapping reserve_window_addresses(int device, std::int64_t bytes);

/// For windows that are not of legacy IPC: see `Device::relocate`. The device must be current.
void relocate_window(int device, const Mapping& from, const Mapping& to, std::int64_t bytes);

/// Likewise: see `Device::shrink_windows`.
std::int64_t shrink_windows(int device, const std::vector<Device::Range>& windows,
                            const std::vector<Device::Range>& kept);

/// Zeroed. The device must be current.
Buffer allocate_zeroed(int device, std::int64_t bytes);

/// Zeroed, and at the same address for kernels.
Buffer pin_host_memory(int device, std::int64_t bytes);

}  // namespace ferry
