// The proxy's flush of a NIC's writes must neither disturb the application's thread nor wait for it.
#include <cuda_runtime_api.h>

#include <atomic>
#include <future>
#include <thread>

#include "backend/cuda/nic_access.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

class GpuFlush : public BackendTest {
 protected:
  /// Flushes in a thread that is set up as the proxy's is.
  static std::future<void> start_flushing() {
    return std::async(std::launch::async, [] {
      const NetworkScope scope(0);
      const NicAccess access(0);
      // Far more than fit between the start of the main thread's call and its blocking.
      for (int i = 0; i < 1000; ++i) {
        access.flush();
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    });
  }

  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    const NicAccess access(0);
    if (!access.unavailable_reason().empty()) GTEST_SKIP() << access.unavailable_reason();
    if (attribute_of(0, cudaDevAttrGPUDirectRDMAWritesOrdering) >=
        cudaGPUDirectRDMAWritesOrderingAllDevices) {
      GTEST_SKIP() << "this GPU needs no flush";
    }
    check(cudaMalloc(&memory_, 4096), "cudaMalloc");
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
  }

  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
    if (memory_ != nullptr) cudaFree(memory_);
  }

  void* memory_ = nullptr;
  cudaStream_t stream_ = nullptr;
};

TEST_P(GpuFlush, LeavesACaptureValid) {
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "starting a capture");
  EXPECT_EQ(cudaMemsetAsync(memory_, 0, 4096, stream_), cudaSuccess);
  EXPECT_NO_THROW(start_flushing().get());
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream_, &graph), cudaSuccess);
  cudaGraphDestroy(graph);
}

/// The stream stands for a call that waits for an arrival, which the proxy announces only after the flush.
TEST_P(GpuFlush, GoesOnWhileCudaFreeWaitsForTheGpu) {
  void* pinned = nullptr;
  check(cudaHostAlloc(&pinned, sizeof(uint32_t), cudaHostAllocMapped), "cudaHostAlloc");
  const std::atomic_ref arrived(*static_cast<uint32_t*>(pinned));
  arrived = 0;
  const PFN_cuStreamWaitValue32_v11070 wait_value = Driver::find("cuStreamWaitValue32");
  check(wait_value(stream_, reinterpret_cast<CUdeviceptr>(pinned), 1, CU_STREAM_WAIT_VALUE_EQ), "waiting");
  check(cudaMemsetAsync(memory_, 0, 4096, stream_), "cudaMemsetAsync");

  auto freed = std::async(std::launch::async, cudaFree, std::exchange(memory_, nullptr));
  std::future<void> flushed = start_flushing();
  EXPECT_EQ(flushed.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_EQ(freed.wait_for(std::chrono::seconds(0)), std::future_status::timeout) << "cudaFree did not wait";
  arrived = 1;
  EXPECT_NO_THROW(flushed.get());
  EXPECT_EQ(freed.get(), cudaSuccess);
  cudaFreeHost(pinned);
}

INSTANTIATE_TEST_SUITE_P(, GpuFlush, testing::Values(Platform{Backend::kCuda}), platform_name);

}  // namespace
}  // namespace ferry::test
