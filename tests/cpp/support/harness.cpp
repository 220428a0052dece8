// Builds an exchange for each platform, and lists the platforms.
#include "support/harness.hpp"

#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "common/text.hpp"
#include "runtime/impl.hpp"
#include "support/providers.hpp"
#include "support/simulated_device.hpp"

#ifdef FERRY_WITH_CUDA
#include "backend/cuda/runtime.hpp"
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

/// A proxy's thread uses this, because its own stream holds no kernel.
void copy_past_kernels(void* to, const void* from, int64_t bytes) {
  copy_with_gpu(to, from, bytes, cudaStreamPerThread);
}

#else

void copy_past_kernels(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) { std::abort(); }
bool has_gpu() { return false; }
Stream open_stream() { std::abort(); }
void close_stream(Stream /*stream*/) { std::abort(); }
Buffer allocate_on_gpu(int64_t /*bytes*/, Stream /*stream*/) { std::abort(); }
void copy_with_gpu(void* /*to*/, const void* /*from*/, int64_t /*bytes*/, Stream /*stream*/) { std::abort(); }

#endif

void copy_on_host(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

std::string transport_of(Net net) {
  if (net == Net::kNixl) return "nixl:UCX";
  if (net == Net::kVerbs) return read_settings().transport;
  return net == Net::kTcp ? "libfabric:tcp" : "libfabric:shm";
}

/// Ranks that are threads share a host, where this back end is not offered.
bool on_nixl_libfabric(Net net) { return net == Net::kNixl && provider_asked_for() == "nixl:LIBFABRIC"; }

/// Draws at least two cliques, of any sizes.
std::vector<int> draw_cliques(int ranks, unsigned seed) {
  std::mt19937 random(seed);
  const unsigned count = 2 + random() % 3;
  std::vector<int> labels(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    labels[rank] = rank < 2 ? rank : static_cast<int>(random() % count);
  }
  std::shuffle(labels.begin(), labels.end(), random);
  return labels;
}

}  // namespace

Rank::Rank(Platform platform, Group group) : platform_(platform), group_(std::move(group)) {
  if (platform_.backend == Backend::kCuda) stream_ = open_stream();
}

Rank::~Rank() {
  if (platform_.backend == Backend::kCuda) close_stream(stream_);
}

Exchange Rank::connect(Config config, unsigned seed) const {
  const bool on_gpu = platform_.backend == Backend::kCuda;
  config.device = on_gpu ? "cuda" : "cpu";
  if (config.num_sms == 0) config.num_sms = 1 + static_cast<int>(seed + index()) % 4;
  if (platform_.ranks_per_node > 0) {
    config.ranks_per_node =
        std::clamp(group_.size - 1, 1, std::min(platform_.ranks_per_node, config.ranks_per_node));
  }
  if (platform_.net > Net::kShuffled && config.transport == "auto") {
    config.transport = transport_of(platform_.net);
  }
  return build(config, seed);
}

Exchange Rank::join(const std::string& ticket, JoinOptions options, unsigned seed) const {
  options.device = platform_.backend == Backend::kCuda ? "cuda" : "cpu";
  return build({.device = options.device}, seed, ticket, options);
}

Exchange Rank::build(const Config& config, unsigned seed, const std::string& ticket,
                     const JoinOptions& joining) const {
  const bool on_gpu = platform_.backend == Backend::kCuda;
  const auto make = [&](const MakeDevice& make_device, const FindProviders& find) {
    return Exchange(ticket.empty() ? std::make_unique<Exchange::Impl>(group_, config, make_device, find)
                                   : std::make_unique<Exchange::Impl>(Ticket::decode(ticket), joining,
                                                                      make_device, find));
  };
  const Toggle pushes = push || (seed > 0 && seed % 3 == 0) ? Toggle::kOn : Toggle::kOff;
  if (platform_.net != Net::kShuffled && (on_gpu || platform_.backend == Backend::kCpu)) {
    if (pushes == Toggle::kOff && !adjust && !on_nixl_libfabric(platform_.net)) {
      return ticket.empty() ? Exchange(group_, config) : Exchange::join(ticket, joining);
    }
    const auto make_device = [&](Settings& settings) {
      settings.push = pushes;
      if (on_nixl_libfabric(platform_.net)) settings.nics = kCable;
      if (adjust) adjust(settings);
      return device_named(config.device)(settings);
    };
    const auto find = [this](const std::string& plugin, const ProviderQuery& query) {
      return on_nixl_libfabric(platform_.net) ? std::vector{provider_named(provider_asked_for())}
                                              : providers_in_plugin(plugin, query);
    };
    return make(make_device, find);
  }

  std::minstd_rand random(seed * kMaxRanks + index() + 1);
  random.discard(2);
  Simulation simulation{
      platform_.backend == Backend::kWarps ? 32 : (platform_.backend == Backend::kOneLane ? 1 : 0),
      static_cast<unsigned>(random()),
      cliques,
      random() % 2 == 0,
      index(),
      captured,
      before_cliques,
      connection};
  if (platform_.net == Net::kShuffled && platform_.ranks_per_node == 0 && cliques.empty()) {
    simulation.cliques = draw_cliques(group_.size, seed);
  }
  const ShuffleOptions options{static_cast<unsigned>(random()),
                               rails > 0 ? rails : 1 + static_cast<int>(random() % 3),
                               on_gpu ? copy_past_kernels : copy_on_host, tamper};
  return make(
      [&](Settings& settings) {
        settings.log = LogLevel::kOff;
        settings.push = pushes;
        settings.nics = "mock0";
        for (int rail = 1; rail < options.rails; ++rail) settings.nics += concat(",mock", rail);
        settings.nics += ';';
        if (adjust) adjust(settings);
        return on_gpu ? device_named(config.device)(settings) : make_simulated_device(settings, simulation);
      },
      [this, options](const std::string& /*plugin*/, const ProviderQuery& /*query*/) {
        if (!has_network) throw Error("no NIC");
        return std::vector{make_shuffled_provider(index(), options)};
      });
}

Buffer Rank::allocate(int64_t bytes) const {
  if (bytes == 0) return nullptr;
  if (platform_.backend == Backend::kCuda) return allocate_on_gpu(bytes, stream_);
  const auto memory = std::make_shared<Bytes>(bytes, std::byte{kJunk});
  return {memory, memory->data()};
}

void Rank::write(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  if (platform_.backend == Backend::kCuda) return copy_with_gpu(to, from, bytes, stream_);
  std::memcpy(to, from, bytes);
}

void Rank::write_meanwhile(void* to, const void* from, int64_t bytes) const {
  (platform_.backend == Backend::kCuda ? copy_past_kernels : copy_on_host)(to, from, bytes);
}

void Rank::signal_meanwhile(std::int32_t* signal, std::int32_t value) const {
  if (platform_.backend == Backend::kCuda) return copy_past_kernels(signal, &value, sizeof value);
  std::atomic_ref(*signal).store(value, std::memory_order_release);
}

void run_ranks(Platform platform, int ranks, const std::function<void(Rank&)>& body) {
  std::vector<std::jthread> threads;
  for (const Group& group : thread_groups(ranks, 60)) {
    threads.emplace_back([&, group] {
      try {
        Rank rank(platform, group);
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << group.rank << " threw: " << error.what();
      }
    });
  }
}

void BackendTest::SetUp() {
  if (backend() == Backend::kCuda && !has_gpu()) GTEST_SKIP() << "no GPU";
  if (kSanitized && backend() == Backend::kWarps) GTEST_SKIP() << "sanitizers cannot follow coroutines";
  if (kSanitized && GetParam().net > Net::kShuffled) {
    GTEST_SKIP() << "sanitizers cannot see into network libraries";
  }
  if (const std::string named = transport_of(Net::kVerbs);
      GetParam().net == Net::kVerbs && named != "libfabric:verbs" && !named.starts_with("libfabric:efa")) {
    GTEST_SKIP() << "FERRY_TRANSPORT is neither libfabric:verbs nor libfabric:efa";
  }
  if (GetParam().net == Net::kNixl) {
    if (const std::string skip_reason = nixl_skip_reason(); !skip_reason.empty()) GTEST_SKIP() << skip_reason;
  }
}

std::string platform_name(const testing::TestParamInfo<Platform>& info) {
  constexpr std::array kBackends{"Cpu", "OneLane", "Warps", "Cuda"};
  constexpr std::array kNets{"", "Shuffled", "Tcp", "Shm", "Verbs", "Nixl"};
  const Platform& platform = info.param;
  return concat(kBackends.at(static_cast<size_t>(platform.backend)),
                kNets.at(static_cast<size_t>(platform.net)),
                platform.ranks_per_node > 0 ? std::to_string(platform.ranks_per_node) : "");
}

std::vector<Platform> node_platforms() {
  return {{Backend::kCpu}, {Backend::kOneLane}, {Backend::kWarps}, {Backend::kCuda}};
}

std::vector<Platform> shuffled_platforms() {
  return {{Backend::kCpu, Net::kShuffled},
          {Backend::kOneLane, Net::kShuffled},
          {Backend::kWarps, Net::kShuffled},
          {Backend::kCuda, Net::kShuffled, 3}};
}

std::vector<Platform> all_platforms() {
  std::vector<Platform> platforms = node_platforms();
  for (const Platform& platform : shuffled_platforms()) platforms.push_back(platform);
  for (const Net net : {Net::kTcp, Net::kShm}) {
    for (const int size : {1, 2, 3}) platforms.push_back({Backend::kCpu, net, size});
    for (const int size : {2, 4}) platforms.push_back({Backend::kCuda, net, size});
  }
  platforms.push_back({Backend::kCpu, Net::kVerbs, 2});
  platforms.push_back({Backend::kCpu, Net::kNixl, 2});
  platforms.push_back({Backend::kCuda, Net::kNixl, 4});
  return platforms;
}

}  // namespace ferry::test
