// GPU memory through NIXL. Without a NIC, UCX copies it through the host, but Ferry's side is the same.
#include "devices/cuda/device_memory.hpp"
#include "support/harness.hpp"
#include "support/providers.hpp"
#include "support/station.hpp"

namespace ferry::test {
namespace {

using NixlGpuMemory = BackendTest;

TEST_P(NixlGpuMemory, IsWrittenToAndFrom) {
  run(1, [](Rank& rank) {
    constexpr std::int64_t kBytes = 1 << 20;
    const auto provider = provider_named("nixl:UCX");
    Nic nic = provider->nics().back();
    nic.device_memory = true;
    const Bytes sent(kBytes, std::byte{7});
    // Not from a stream's pool, which UCX takes for managed memory.
    const Buffer on_gpu = allocate_zeroed(0, kBytes);
    rank.write(on_gpu.get(), sent.data(), kBytes);
    Station host(*provider, 2 * kBytes);
    Station gpu(*provider, 4096);
    gpu.rail = provider->open(nic, {static_cast<std::byte*>(on_gpu.get()), kBytes, 0}, 16);
    const int to_host = gpu.rail->connect(host.rail->address());
    const int to_gpu = host.rail->connect(gpu.rail->address());
    const auto deliver = [&](Station& from, const Write& write) {
      return from.rail->write(write) && eventually([&] {
               host.poll();
               gpu.poll();
               return !from.delivered.empty();
             });
    };

    ASSERT_TRUE(deliver(gpu, {to_host, 0, 0, kBytes, 1, 1})) << gpu.rail->last_failure();
    EXPECT_TRUE(std::ranges::equal(host.memory(0, kBytes), sent));
    ASSERT_TRUE(deliver(host, {to_gpu, kBytes, 0, kBytes, 2, 2})) << host.rail->last_failure();
    EXPECT_TRUE(rank.download(on_gpu, kBytes) == Bytes(kBytes));
  });
}

INSTANTIATE_TEST_SUITE_P(, NixlGpuMemory, testing::Values(Rig{Backend::kCuda, Net::kNixl}), rig_name);

}  // namespace
}  // namespace ferry::test
