// Counts NVLinks on a stand-in for NVML. Its GPUs 0 and 1 are joined by eight of their 18 links, as H800s
// are, and GPU 2 has none.
#include "backend/cuda/nvlink.hpp"

#include <gtest/gtest.h>

namespace ferry::test {
namespace {

Uuid gpu_with(unsigned char last) {
  return {0x01, 0x23, 0x45, 0x67, 0x89, 0xab, 0xcd, 0xef, 0, 1, 2, 3, 4, 5, 6, last};
}

Nvml three_gpus() {
  static std::array<int, 3> links{8, 8, 0};
  return {[](const char* name, Nvml::Gpu* gpu) {
            for (size_t i = 0; i < links.size(); ++i) {
              if (name == concat("GPU-01234567-89ab-cdef-0001-02030405060", i)) *gpu = &links[i];
            }
            return *gpu != nullptr ? 0 : 6;
          },
          [](Nvml::Gpu gpu, unsigned link, int* active) {
            *active = static_cast<int>(link) < *static_cast<int*>(gpu) ? 1 : 0;
            return link < 18 ? 0 : 2;
          },
          [](Nvml::Gpu gpu, Nvml::Gpu peer, int /*capability*/, int* status) {
            *status = *static_cast<int*>(gpu) > 0 && *static_cast<int*>(peer) > 0 ? 0 : 5;
            return 0;
          }};
}

TEST(Nvlinks, CountOnlyIfTheyReachEveryPeer) {
  EXPECT_EQ(count_nvlinks(three_gpus(), gpu_with(0), {gpu_with(1)}), 8);
  EXPECT_EQ(count_nvlinks(three_gpus(), gpu_with(0), {gpu_with(1), gpu_with(2)}), 0);
}

TEST(Nvlinks, UnknownPeerFollowsTheOwnGpu) {
  EXPECT_EQ(count_nvlinks(three_gpus(), gpu_with(0), {gpu_with(9)}), 8);
  EXPECT_EQ(count_nvlinks(three_gpus(), gpu_with(2), {gpu_with(9)}), 0);
  EXPECT_EQ(count_nvlinks(three_gpus(), gpu_with(9), {gpu_with(0)}), std::nullopt);
}

}  // namespace
}  // namespace ferry::test
