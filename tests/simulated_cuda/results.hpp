// The result codes that CUDA's driver and runtime have in common.
#pragma once

namespace ferry::simulated_cuda {

inline constexpr int kSuccess = 0;
inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotSupported = 801;

inline const char* text_of(int result) {
  return result == kSuccess ? "no error" : "refused by simulated CUDA";
}

}  // namespace ferry::simulated_cuda
