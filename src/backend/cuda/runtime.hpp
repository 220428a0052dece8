// Checked access to the CUDA runtime and driver. The runtime is linked statically and opens the driver
// on its first call, so nothing of CUDA is loaded until a CUDA exchange is made.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace ferry {

void check(cudaError_t code, std::string_view action);
void check(CUresult code, std::string_view action);

int attribute_of(int device, cudaDeviceAttr attribute);

/// The driver's calls that the runtime does not wrap.
struct Driver {
  static const Driver& get();
  /// False for an attribute that this driver does not know.
  bool supports(int device, CUdevice_attribute what) const;

  PFN_cuGetErrorString_v6000 error_string;
  PFN_cuDeviceGetAttribute_v2000 attribute;
  PFN_cuDevicePrimaryCtxGetState_v7000 context_state;
  PFN_cuMemGetAllocationGranularity_v10020 granularity;
  PFN_cuMemCreate_v10020 create;
  PFN_cuMemRetainAllocationHandle_v11000 retain;
  PFN_cuMemRelease_v10020 release;
  PFN_cuMemExportToShareableHandle_v10020 export_handle;
  PFN_cuMemImportFromShareableHandle_v10020 import_handle;
  PFN_cuMemAddressReserve_v10020 reserve;
  PFN_cuMemAddressFree_v10020 free_address;
  PFN_cuMemMap_v10020 map;
  PFN_cuMemUnmap_v10020 unmap;
  PFN_cuMemSetAccess_v10020 set_access;
  PFN_cuMemGetHandleForAddressRange_v11070 export_range;
  PFN_cuPointerSetAttribute_v6000 set_pointer_attribute;
};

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
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int device_;
  int previous_ = -1;
};

}  // namespace ferry
