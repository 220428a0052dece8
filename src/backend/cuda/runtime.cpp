#include "backend/cuda/runtime.hpp"

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

constexpr std::string_view kMemoryRemedy = "; free GPU memory, or lower max_tokens or direct_bytes";

}  // namespace

void check(cudaError_t code, std::string_view action) {
  if (code == cudaSuccess) return;
  cudaGetLastError();
  throw Error(concat(action, " failed: ", cudaGetErrorString(code),
                     code == cudaErrorMemoryAllocation ? kMemoryRemedy : ""));
}

void check(CUresult code, std::string_view action) {
  if (code == CUDA_SUCCESS) return;
  const char* text = nullptr;
  Driver::get().error_string(code, &text);
  throw Error(concat(action, " failed: ", text != nullptr ? text : "unknown error",
                     code == CUDA_ERROR_OUT_OF_MEMORY ? kMemoryRemedy : ""));
}

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading the GPU's properties");
  return value;
}

bool Driver::supports(int device, CUdevice_attribute what) const {
  int value = 0;
  return attribute(&value, what, device) == CUDA_SUCCESS && value != 0;
}

Symbol Driver::find(const char* name) {
  constexpr unsigned kApiVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault, nullptr), name);
  if (address == nullptr) throw Error(concat("the CUDA driver lacks ", name, "; update it"));
  return {address};
}

const Driver& Driver::get() {
  static const Driver kDriver;
  return kDriver;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  Driver::get().current_context(&context);
  return context;
}

DeviceScope::DeviceScope(int device) : device_(device) { enter(); }

DeviceScope::DeviceScope(int device, CUcontext context) : device_(device) {
  if (current_context() != context) enter();
}

void DeviceScope::enter() {
  // A thread that never chose a device reads as device 0. Going back there would create a context.
  cudaGetDevice(&previous_);
  cudaSetDevice(device_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by now.
DeviceScope::~DeviceScope() {
  if (previous_ == device_ || previous_ < 0) return;
  unsigned flags = 0;
  int active = 0;
  if (Driver::get().context_state(previous_, &flags, &active) == CUDA_SUCCESS && active != 0) {
    cudaSetDevice(previous_);
  }
}

}  // namespace ferry
