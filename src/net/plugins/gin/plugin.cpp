// The entry point of the GIN plugin. It reaches DOCA GPUNetIO through NCCL's GPU-initiated networking (GIN).
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"
#include "net/gpu_initiated/kernels.hpp"
#include "net/plugins/gin/communicator.hpp"
#include "net/plugins/sysfs/verbs_nics.hpp"

namespace ferry {
namespace {

class GinTransport final : public GpuTransport {
 public:
  GinTransport(const Group& group, int device) : communicator_(std::make_shared<GinCommunicator>(device)) {
    communicator_->connect(group);
  }

  bool maps(int rank) const override { return communicator_->maps(rank); }

  SymmetricHeap allocate(const Group& group, int64_t bytes, int channels) override {
    communicator_->allocate(group, bytes, channels);
    SymmetricHeap heap{std::vector<Mapping>(group.size), communicator_->port()};
    agree(group, [&] {
      for (int rank = 0; rank < group.size; ++rank) {
        if (rank != group.rank && maps(rank)) {
          heap.mappings[rank] = {communicator_, communicator_->memory_of(rank)};
        }
      }
    });
    heap.mappings[group.rank] = {communicator_, communicator_->memory()};
    return heap;
  }

  void launch(const Device::Launch& launch) override { launch_gpu_transport_kernel(launch); }
  std::string describe() const override {
    return concat("gin (DOCA GPUNetIO in NCCL ", check_nccl_version(), ")");
  }

 private:
  std::shared_ptr<GinCommunicator> communicator_;
};

class GinProvider final : public GpuTransportProvider {
 public:
  GinProvider(int device, std::vector<Nic> nics) : device_(device), nics_(std::move(nics)) {}

  std::string name() const override { return "gin"; }
  std::vector<Nic> nics() const override { return nics_; }
  std::shared_ptr<GpuTransport> open_gpu_transport(const Group& group) override {
    return std::make_shared<GinTransport>(group, device_);
  }

 private:
  int device_;
  std::vector<Nic> nics_;
};

std::vector<std::shared_ptr<Provider>> gin_providers(const ProviderQuery& query) {
  if (query.cuda_device < 0) throw Error(R"(gin needs a GPU; use device "cuda", or another transport)");
  check_nccl_version();
  std::vector<Nic> nics = verbs_nics(NicVendor::kMellanox);
  if (nics.empty()) {
    throw Error(
        "gin needs a Mellanox NIC, with an active port and a file in /dev/infiniband, and this host has "
        "none; use another transport");
  }
  return {std::make_shared<GinProvider>(query.cuda_device, std::move(nics))};
}

}  // namespace
}  // namespace ferry

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::gin_providers};
  return &kPlugin;
}
