// What libfabric loads of libcuda.so.1, for one GPU that has no dmabuf.
#include "results.hpp"

using namespace ferry::simulated_cuda;

extern "C" {

int cuGetErrorString(int result, const char** text) {
  *text = text_of(result);
  return kSuccess;
}
int cuGetErrorName(int result, const char** text) { return cuGetErrorString(result, text); }

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 0;
  return kSuccess;
}

/// libfabric sets only that copies are synchronous, and there are none.
int cuPointerSetAttribute() { return kSuccess; }

// libfabric needs these to exist, but not for writes from memory whose kind it was told.
int cuPointerGetAttribute() { return kNotSupported; }
int cuPointerGetAttributes() { return kNotSupported; }
int cuDeviceCanAccessPeer() { return kNotSupported; }
int cuMemGetAddressRange_v2() { return kNotSupported; }
int cuMemGetHandleForAddressRange() { return kNotSupported; }
}
