// GPU memory through NIXL. Without a NIC, UCX can only copy out of it, through the host.
#include "backend/cuda/device_memory.hpp"
#include "support/harness.hpp"
#include "support/providers.hpp"
#include "support/rail_endpoint.hpp"

namespace ferry::test {
namespace {

using NixlGpuMemory = BackendTest;

TEST_P(NixlGpuMemory, IsRegisteredAndWrittenFrom) {
  run(1, [](Rank& rank) {
    constexpr std::int64_t kBytes = 1 << 20;
    const auto provider = provider_named("nixl:UCX");
    Nic nic = provider->nics().back();
    nic.device_memory = true;
    const Bytes sent(kBytes, std::byte{7});
    // Not from a stream's pool, which UCX takes for managed memory.
    const Buffer on_gpu = allocate_zeroed(0, kBytes);
    rank.write(on_gpu.get(), sent.data(), kBytes);
    RailEndpoint host(*provider, kBytes);
    RailEndpoint gpu(*provider, 4096);
    gpu.rail = provider->open(nic, {static_cast<std::byte*>(on_gpu.get()), kBytes, 0}, 16);
    const int to_host = gpu.rail->connect(host.rail->address());
    host.rail->connect(gpu.rail->address());

    ASSERT_TRUE(gpu.rail->write({to_host, 0, 0, kBytes, 1, 1}));
    ASSERT_TRUE(eventually([&] {
      host.poll();
      gpu.poll();
      return !gpu.delivered.empty();
    })) << gpu.rail->last_failure();
    EXPECT_TRUE(std::ranges::equal(host.memory(0, kBytes), sent));
  });
}

INSTANTIATE_TEST_SUITE_P(, NixlGpuMemory, testing::Values(Platform{Backend::kCuda, Net::kNixl}),
                         platform_name);

}  // namespace
}  // namespace ferry::test
