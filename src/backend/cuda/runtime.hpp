// Checked access to the CUDA runtime and driver. The runtime is linked statically and opens the driver
// on its first call, so nothing of CUDA is loaded until a CUDA exchange is made.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <string_view>

#include "bootstrap/dynamic_library.hpp"

namespace ferry {

void check(cudaError_t code, std::string_view action);
void check(CUresult code, std::string_view action);

int attribute_of(int device, cudaDeviceAttr attribute);

/// The driver's calls that the runtime does not wrap, and those that queue a step. A decode call runs from
/// cold caches, where the runtime's wrappers would add to its time.
struct Driver {
  static const Driver& get();
  static Symbol find(const char* name);
  /// False for an attribute that this driver does not know.
  bool supports(int device, CUdevice_attribute what) const;

  PFN_cuGetErrorString_v6000 error_string = find("cuGetErrorString");
  PFN_cuDeviceGetAttribute_v2000 attribute = find("cuDeviceGetAttribute");
  PFN_cuDevicePrimaryCtxGetState_v7000 context_state = find("cuDevicePrimaryCtxGetState");
  PFN_cuMemGetAllocationGranularity_v10020 granularity = find("cuMemGetAllocationGranularity");
  PFN_cuMemCreate_v10020 create = find("cuMemCreate");
  PFN_cuMemRetainAllocationHandle_v11000 retain = find("cuMemRetainAllocationHandle");
  PFN_cuMemRelease_v10020 release = find("cuMemRelease");
  PFN_cuMemExportToShareableHandle_v10020 export_handle = find("cuMemExportToShareableHandle");
  PFN_cuMemImportFromShareableHandle_v10020 import_handle = find("cuMemImportFromShareableHandle");
  PFN_cuMemAddressReserve_v10020 reserve = find("cuMemAddressReserve");
  PFN_cuMemAddressFree_v10020 free_address = find("cuMemAddressFree");
  PFN_cuMemMap_v10020 map = find("cuMemMap");
  PFN_cuMemUnmap_v10020 unmap = find("cuMemUnmap");
  PFN_cuMemSetAccess_v10020 set_access = find("cuMemSetAccess");
  PFN_cuMemGetHandleForAddressRange_v11070 export_range = find("cuMemGetHandleForAddressRange");
  PFN_cuPointerSetAttribute_v6000 set_pointer_attribute = find("cuPointerSetAttribute");
  PFN_cuCtxGetCurrent_v4000 current_context = find("cuCtxGetCurrent");
  PFN_cuStreamIsCapturing_v10000 is_capturing = find("cuStreamIsCapturing");
  PFN_cuLaunchKernelEx_v11060 launch = find("cuLaunchKernelEx");
  PFN_cuEventRecord_v2000 record = find("cuEventRecord");
};

/// This thread's, or null.
CUcontext current_context();

/// Keeps this thread's calls from breaking a capture on another stream.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Makes a device current for a scope. It cannot fail loudly, as destructors use it; the calls in the
/// scope report a broken device.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  /// It does nothing if `context`, which is the device's, is current already.
  DeviceScope(int device, CUcontext context);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void enter();

  int device_;
  int previous_ = -1;
};

}  // namespace ferry
