// libfabric's RDMA providers in GPU memory, which tests/simulated_cuda makes of the host's. scripts/test-rdma
// runs each suite in a process of its own, because libfabric looks for CUDA only once.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "bootstrap/descriptor.hpp"
#include "support/rail_endpoint.hpp"

extern "C" const ferry::Plugin* ferry_plugin();

namespace ferry::test {
namespace {

using testing::HasSubstr;

constexpr std::int64_t kRegionBytes = 2 << 20;

void load_simulated_cuda(const char* part) {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const auto library = folder / concat("libferry_simulated_cuda_", part, ".so");
  if (dlopen(library.c_str(), RTLD_NOW) == nullptr) throw Error(concat("cannot load ", library));
}

std::shared_ptr<Provider> provider_for_gpu(const char* name) {
  return ferry_plugin()->providers({name, false, 0}).at(0);
}

Nic nic_named(const Provider& provider, std::string_view name) {
  const auto found = std::ranges::find(provider.nics(), name, &Nic::name);
  if (found == provider.nics().end()) throw Error(concat("there is no ", name, "; use scripts/test-rdma"));
  return *found;
}

enum class Memory { kHost, kGpu, kGpuWithRefusedDmabuf };

/// A rail whose region is mapped twice: where libfabric registers it, and where the test reads and writes.
class End {
 public:
  End(Provider& provider, const Nic& nic, Memory memory) {
    const bool on_gpu = memory != Memory::kHost;
    // The file is no dmabuf, so the NIC refuses it as one whose driver lacks dmabuf would.
    const int dmabuf = memory == Memory::kGpuWithRefusedDmabuf ? file_.get() : -1;
    rail = provider.open(nic, {registered_.get(), kRegionBytes, on_gpu ? 0 : -1, dmabuf}, 16);
    // A CPU cannot touch GPU memory. Soft-RoCE has pinned the pages, but simulated EFA needs their addresses.
    if (on_gpu && provider.name() == "verbs") {
      EXPECT_EQ(mprotect(registered_.get(), kRegionBytes, PROT_NONE), 0);
    }
  }

  std::span<std::byte> bytes() const { return {visible_.get(), kRegionBytes}; }

  /// Polls once, and returns whether an event has come, which must be this one.
  bool receives(Event::Kind kind, std::uint32_t value) const {
    Event event{};
    if (rail->poll({&event, 1}) == 0) return false;
    EXPECT_EQ(event.kind, kind) << rail->last_failure();
    EXPECT_EQ(event.value, value);
    return true;
  }

 private:
  std::shared_ptr<std::byte> map() const {
    void* start = MAP_FAILED;
    if (ftruncate(file_.get(), kRegionBytes) == 0) {
      start = mmap(nullptr, kRegionBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    }
    if (start == MAP_FAILED) throw Error("the test has no memory");
    return {static_cast<std::byte*>(start), [](std::byte* mapped) { munmap(mapped, kRegionBytes); }};
  }

  Descriptor file_{memfd_create("region", 0)};
  std::shared_ptr<std::byte> registered_ = map();
  std::shared_ptr<std::byte> visible_ = map();

 public:
  std::unique_ptr<Rail> rail;  // After the memory, which must outlive it.
};

/// The smallest sizes are those that a provider would copy into its request, if they were in host memory.
void expect_writes_to_arrive(const End& from, const End& to) {
  to.rail->connect(from.rail->address());
  const int peer = from.rail->connect(to.rail->address());
  std::ranges::fill(to.bytes(), std::byte{0});
  for (const std::uint32_t size : {16, 32, 255, 4097, 1 << 20}) {
    const auto sent = from.bytes().first(size);
    for (std::size_t i = 0; i < size; ++i) sent[i] = static_cast<std::byte>(1 + (i + size) % 251);
    bool posted = false;
    bool delivered = false;
    bool arrived = false;
    ASSERT_TRUE(eventually([&] {
      posted = posted || from.rail->write({peer, 0, 64, size, size, size});
      delivered |= from.receives(Event::Kind::kDelivered, size);
      arrived |= to.receives(Event::Kind::kArrived, size);
      return delivered && arrived;
    })) << size
        << " bytes";
    EXPECT_TRUE(std::ranges::equal(to.bytes().subspan(64, size), sent)) << size << " bytes";
    EXPECT_EQ(to.bytes()[64 + size], std::byte{0});
  }
}

/// A peer may have had to stage in host memory, so GPU memory must work with either kind.
void expect_gpu_memory_to_work(Provider& provider, const Nic& nic) {
  SCOPED_TRACE(nic.name);
  ASSERT_TRUE(nic.device_memory) << provider.why_no_device_memory();
  const End gpu(provider, nic, Memory::kGpu);
  for (const Memory memory : {Memory::kGpu, Memory::kGpuWithRefusedDmabuf, Memory::kHost}) {
    SCOPED_TRACE(static_cast<int>(memory));
    const End peer(provider, nic, memory);
    expect_writes_to_arrive(gpu, peer);
    expect_writes_to_arrive(peer, gpu);
  }
}

class WithSimulatedCuda : public testing::Test {
 protected:
  void SetUp() override {
    load_simulated_cuda("driver");
    load_simulated_cuda("runtime");
  }
};
using VerbsWithCuda = WithSimulatedCuda;
using EfaWithCuda = WithSimulatedCuda;

TEST_F(VerbsWithCuda, WritesToAndFromGpuMemoryOnEachDevice) {
  const auto provider = provider_for_gpu("verbs");
  for (const char* name : {"mlx5_0", "mlx5_1"}) {
    expect_gpu_memory_to_work(*provider, nic_named(*provider, name));
  }
}

TEST_F(VerbsWithCuda, SaysThatARenamedNicHasNoGpuMemory) {
  const auto provider = provider_for_gpu("verbs");
  EXPECT_FALSE(nic_named(*provider, "ibp26s0").device_memory);
  EXPECT_THAT(provider->why_no_device_memory(), HasSubstr("names such as mlx5_0"));
}

/// verbs offers GPU memory all the same, so only registering shows the lack.
TEST(VerbsWithoutCudart, SaysWhatIsMissing) {
  load_simulated_cuda("driver");
  const auto provider = provider_for_gpu("verbs");
  EXPECT_THAT([&] { End(*provider, nic_named(*provider, "mlx5_0"), Memory::kGpu); },
              testing::ThrowsMessage<Error>(HasSubstr("libcudart.so")));
}

TEST_F(EfaWithCuda, WritesToAndFromGpuMemoryOnBothFabrics) {
  for (const char* name : {"efa-direct", "efa-plain"}) {
    SCOPED_TRACE(name);
    const auto provider = provider_for_gpu(name);
    expect_gpu_memory_to_work(*provider, provider->nics().front());
  }
}

}  // namespace
}  // namespace ferry::test
