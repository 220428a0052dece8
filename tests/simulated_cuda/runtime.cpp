// What libfabric loads of libcudart.so, for one GPU whose memory is the host's.
#include <cstdio>
#include <cstdlib>

#include "results.hpp"

using namespace ferry::simulated_cuda;

namespace {

/// On a real GPU the call would queue behind the kernel that waits for it.
[[noreturn]] void forbid(const char* call) {
  std::fprintf(stderr, "simulated CUDA: libfabric called %s, which would wait for the GPU\n", call);
  std::abort();
}

}  // namespace

extern "C" {

const char* cudaGetErrorName(int result) { return text_of(result); }
const char* cudaGetErrorString(int result) { return text_of(result); }

int cudaGetDeviceCount(int* count) {
  *count = 1;
  return kSuccess;
}

int cudaGetDevice(int* device) {
  *device = 0;
  return kSuccess;
}
int cudaSetDevice(int device) { return device == 0 ? kSuccess : kNotSupported; }

int cudaMalloc(void** memory, std::size_t bytes) {
  *memory = std::malloc(bytes);
  return *memory != nullptr ? kSuccess : kOutOfMemory;
}

int cudaFree(void* memory) {
  std::free(memory);
  return kSuccess;
}

int cudaHostRegister() { return kSuccess; }
int cudaHostUnregister() { return kSuccess; }

int cudaMemcpy() { forbid("cudaMemcpy"); }
int cudaDeviceSynchronize() { forbid("cudaDeviceSynchronize"); }

int cudaIpcGetMemHandle() { return kNotSupported; }
int cudaIpcOpenMemHandle() { return kNotSupported; }
int cudaIpcCloseMemHandle() { return kNotSupported; }
}
