// The entry point of the NVSHMEM plugin. It uses only NVSHMEM's public API, so that it works with each of
// NVSHMEM's own transports.
#include <nvshmem_host.h>

#include <algorithm>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"
#include "net/gpu_initiated/kernels.hpp"
#include "net/plugins/nvshmem/preferences.hpp"
#include "net/plugins/nvshmem/world.hpp"

namespace ferry {
namespace {

struct NvshmemVersion {
  int major = 0;
  int minor = 0;
  int patch = 0;

  static NvshmemVersion loaded() {
    NvshmemVersion version;
    nvshmemx_vendor_get_version_info(&version.major, &version.minor, &version.patch);
    return version;
  }
  std::string text() const { return concat(major, '.', minor, '.', patch); }
};

class NvshmemTransport final : public GpuTransport {
 public:
  NvshmemTransport(const Group& group, const ProviderQuery& query)
      : world_(NvshmemWorld::join(group, query, pes_)) {}

  bool maps(int rank) const override { return world_.heap.maps(pes_[rank]); }

  /// A block is | the memory asked for | the signals' words | the port |.
  SymmetricHeap allocate(const Group& group, int64_t bytes, int channels) override {
    const DeviceScope scope(world_.device);
    const std::scoped_lock lock(world_.mutex);
    const int64_t words_offset = round_up(bytes, kLineBytes);
    const int64_t port_offset =
        words_offset + int64_t{sizeof(uint64_t)} * channels * Signal::kWordsPerChannel;
    const Mapping block = world_.heap.allocate(group, port_offset + int64_t{sizeof(NvshmemPort)});

    NvshmemPort port{block.get(), at_offset<uint64_t>(block.get(), words_offset), world_.queues, {}};
    std::ranges::copy(pes_, port.pes);
    agree(group, [&] {
      check(cudaMemcpyAsync(block.get() + port_offset, &port, sizeof port, cudaMemcpyDefault,
                            cudaStreamPerThread),
            "copying to the window");
      check(cudaStreamSynchronize(cudaStreamPerThread), "copying to the window");
    });

    SymmetricHeap heap{std::vector<Mapping>(group.size), block.get() + port_offset, world_.heap.fixed()};
    for (int rank = 0; rank < group.size; ++rank) {
      if (maps(rank)) {
        heap.mappings[rank] = {block, static_cast<std::byte*>(nvshmem_ptr(block.get(), pes_[rank]))};
      }
    }
    heap.mappings[group.rank] = block;
    return heap;
  }

  void launch(const Device::Launch& launch) override { launch_gpu_transport_kernel(launch); }

  std::string describe() const override {
    const bool all_mapped = std::ranges::all_of(pes_, [&](int pe) { return world_.heap.maps(pe); });
    return concat("nvshmem ", NvshmemVersion::loaded().text(), " (", all_mapped ? "peer-to-peer only, " : "",
                  world_.queues.distinct ? "a queue pair for each outbox, " : "", world_.origin, ")");
  }

 private:
  std::vector<int> pes_;  ///< Indexed by rank.
  NvshmemWorld& world_;
};

class NvshmemProvider final : public GpuTransportProvider {
 public:
  NvshmemProvider(ProviderQuery query, std::vector<Nic> nics)
      : query_(std::move(query)), nics_(std::move(nics)) {
    if (nics_.empty()) nics_.push_back({"peer-to-peer", ""});
  }

  std::string name() const override { return "nvshmem"; }
  std::vector<Nic> nics() const override { return nics_; }
  std::shared_ptr<GpuTransport> open_gpu_transport(const Group& group) override {
    return std::make_shared<NvshmemTransport>(group, query_);
  }

 private:
  ProviderQuery query_;
  std::vector<Nic> nics_;
};

std::vector<std::shared_ptr<Provider>> nvshmem_providers(const ProviderQuery& query) {
  if (query.cuda_device < 0) throw Error(R"(nvshmem needs a GPU; use device "cuda", or another transport)");
  // This is NVSHMEM's own rule, which it would enforce by exiting.
  const NvshmemVersion built{NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                             NVSHMEM_VENDOR_PATCH_VERSION};
  const NvshmemVersion loaded = NvshmemVersion::loaded();
  if (loaded.major != built.major || loaded.minor < built.minor) {
    throw Error(concat("this process has loaded NVSHMEM ", loaded.text(), ", and the plugin was built with ",
                       built.text(), "; install that version, or build Ferry again"));
  }
  const NvshmemPreferences preferences;
  std::vector<Nic> nics = preferences.nics();
  if (nics.empty() && !query.one_host && !preferences.names_transport() && !nvshmem_has_started()) {
    throw Error(
        "NVSHMEM's default transport needs a Mellanox NIC, with an active port and a file in "
        "/dev/infiniband, and this host has none; for another network set NVSHMEM_REMOTE_TRANSPORT");
  }
  return {std::make_shared<NvshmemProvider>(query, std::move(nics))};
}

}  // namespace
}  // namespace ferry

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::nvshmem_providers};
  return &kPlugin;
}
