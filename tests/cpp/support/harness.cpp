#include "support/harness.hpp"

#include <cstring>
#include <thread>

#include "exchange/impl.hpp"
#include "support/simulated_device.hpp"

#ifdef FERRY_WITH_CUDA
#include "devices/cuda/runtime.hpp"
#endif

namespace ferry::test {
namespace {

constexpr int kJunk = 0xa5;

#ifdef FERRY_WITH_CUDA

cudaStream_t cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

bool has_gpu() {
  // Ranks whose streams shared a hardware queue would wait for each other.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe): no rank runs yet.
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

Stream open_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return stream;
}

void close_stream(Stream stream) { cudaStreamDestroy(cuda(stream)); }

Buffer allocate_on_gpu(int64_t bytes, Stream stream) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, cuda(stream)), "cudaMallocAsync");
  check(cudaMemsetAsync(memory, kJunk, bytes, cuda(stream)), "cudaMemsetAsync");
  return {memory, [stream](void* allocated) { cudaFreeAsync(allocated, cuda(stream)); }};
}

/// The stream is drained first: a copy queued behind a waiting kernel could hold up other ranks' copies.
void copy_with_gpu(void* to, const void* from, int64_t bytes, Stream stream) {
  check(cudaStreamSynchronize(cuda(stream)), "a kernel");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda(stream)), "cudaMemcpyAsync");
  check(cudaStreamSynchronize(cuda(stream)), "a copy");
}

#else

bool has_gpu() { return false; }
Stream open_stream() { std::abort(); }
void close_stream(Stream /*stream*/) { std::abort(); }
Buffer allocate_on_gpu(int64_t /*bytes*/, Stream /*stream*/) { std::abort(); }
void copy_with_gpu(void* /*to*/, const void* /*from*/, int64_t /*bytes*/, Stream /*stream*/) { std::abort(); }

#endif

}  // namespace

Rank::Rank(Backend backend, Group group) : backend_(backend), group_(std::move(group)) {
  if (backend_ == Backend::kCuda) stream_ = open_stream();
}

Rank::~Rank() {
  if (backend_ == Backend::kCuda) close_stream(stream_);
}

Exchange Rank::connect(Config config, unsigned seed) const {
  config.device = backend_ == Backend::kCuda ? "cuda" : "cpu";
  if (config.num_sms == 0) config.num_sms = 1 + static_cast<int>(seed + index()) % 4;
  if (backend_ == Backend::kCpu || backend_ == Backend::kCuda) return {group_, config};
  return Exchange(std::make_unique<Exchange::Impl>(group_, config, [&](const Settings& settings) {
    return make_simulated_device(settings, backend_ == Backend::kWarps ? 32 : 1, seed * kMaxRanks + index());
  }));
}

Buffer Rank::allocate(int64_t bytes) const {
  if (bytes == 0) return nullptr;
  if (backend_ == Backend::kCuda) return allocate_on_gpu(bytes, stream_);
  const auto memory = std::make_shared<Bytes>(bytes, std::byte{kJunk});
  return {memory, memory->data()};
}

void Rank::write(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  if (backend_ == Backend::kCuda) return copy_with_gpu(to, from, bytes, stream_);
  std::memcpy(to, from, bytes);
}

void run_ranks(Backend backend, int ranks, const std::function<void(Rank&)>& body) {
  std::vector<std::jthread> threads;
  for (const Group& group : thread_groups(ranks, 60)) {
    threads.emplace_back([&, group] {
      try {
        Rank rank(backend, group);
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << group.rank << " threw: " << error.what();
      }
    });
  }
}

void BackendTest::SetUp() {
  if (GetParam() == Backend::kCuda && !has_gpu()) GTEST_SKIP() << "no GPU";
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  if (GetParam() == Backend::kWarps) GTEST_SKIP() << "sanitizers cannot follow swapcontext";
#endif
}

std::string backend_name(const testing::TestParamInfo<Backend>& info) {
  constexpr std::array kNames{"Cpu", "Workers", "Warps", "Cuda"};
  return kNames.at(static_cast<size_t>(info.param));
}

}  // namespace ferry::test
