// Constructing an exchange.
#include <algorithm>
#include <charconv>

#include "core/log.hpp"
#include "devices/cpu/cpu_device.hpp"
#include "exchange/impl.hpp"
#include "exchange/sizing.hpp"
#include "platform/agree.hpp"

#ifdef FERRY_WITH_CUDA
#include "devices/cuda/cuda_device.hpp"
#endif

namespace ferry {
namespace {

/// Changes with any record or layout that ranks share.
constexpr int64_t kWireVersion = 3;
constexpr int64_t kMostBytes = int64_t{1} << 60;

/// What all ranks must have in common.
struct Terms {
  int64_t wire_version;
  int64_t synchronous;
  int64_t window_bytes;
  int64_t cuda_window;
  int64_t ranks_per_node;
  int64_t message_bytes;
};

void require_equal(const std::vector<Terms>& all, int64_t Terms::*term, const char* name,
                   const char* remedy) {
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].*term == all[0].*term) continue;
    throw SetupError(concat("rank ", rank, " and rank 0 disagree on ", name, " (", all[rank].*term, " and ",
                            all[0].*term, "); ", remedy));
  }
}

void check_config(const Group& group, const Config& config) {
  require_range("the group's size", group.size, 1, kMaxRanks);
  require_range("the group's rank", group.rank, 0, group.size - 1);
  if (!group.all_gather) reject("the group has no all_gather; set one");
  require_range("window_bytes", config.window_bytes, WindowLayout::window_bytes_with(1), kMostBytes);
  require_range("direct_bytes", config.direct_bytes, 0, kMostBytes);
  if (config.num_sms < 0) {
    reject("num_sms is ", config.num_sms, "; use a positive count, or 0 for the default");
  }
  require_timeout("timeout", config.timeout_seconds);
  TransportName::parse(config.transport, "transport");
  if (config.ranks_per_node < 1) reject("ranks_per_node is ", config.ranks_per_node, "; use 1 or more");
  if (config.message_bytes != 0) require_range("message_bytes", config.message_bytes, 1536, kMaxMessageBytes);
}

TransportName agree_on_transport(const Group& group, const Config& config, const Settings& settings) {
  TransportName name;
  const std::vector<std::string> all = agree_on_bytes(group, [&] {
    std::string text =
        config.transport == "auto" && !settings.transport.empty() ? settings.transport : config.transport;
    name = TransportName::parse(text, "FERRY_TRANSPORT");
    return text;
  });
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    throw SetupError(concat("rank ", rank, " and rank 0 disagree on the transport (", all[rank], " and ",
                            all[0], "); set transport and FERRY_TRANSPORT alike on all ranks"));
  }
  return name;
}

}  // namespace

Exchange::Impl::MakeDevice Exchange::Impl::device_named(const std::string& name) {
  if (name == "cpu") return [](const Settings& settings) { return std::make_unique<CpuDevice>(settings); };
  int index = -1;
  if (name != "cuda") {
    constexpr std::string_view kPrefix = "cuda:";
    const char* end = name.data() + name.size();
    if (!name.starts_with(kPrefix) || std::from_chars(name.data() + kPrefix.size(), end, index).ptr != end ||
        index < 0) {
      reject("device is \"", name, R"("; use "cuda", "cuda:N" or "cpu")");
    }
  }
  return [=]([[maybe_unused]] const Settings& settings) -> std::unique_ptr<Device> {
#ifdef FERRY_WITH_CUDA
    return make_cuda_device(index, settings);
#else
    throw Error(concat("device is \"", name,
                       "\", but this build of Ferry is CPU-only; use \"cpu\", or build it again ",
                       "with nvcc on the PATH"));
#endif
  };
}

bool built_with_cuda() {
#ifdef FERRY_WITH_CUDA
  return true;
#else
  return false;
#endif
}

Exchange::Exchange(const Group& group, const Config& config) : impl_(std::make_unique<Impl>(group, config)) {}

Exchange::Impl::Impl(const Group& group, const Config& config)
    : Impl(group, config, device_named(config.device), providers_in_plugin) {}

Exchange::Impl::Impl(const Group& group, const Config& config, const MakeDevice& make_device,
                     const FindProviders& find_providers)
    : id_(random_word()) {
  check_config(group, config);
  Settings settings;
  const std::vector<Terms> all = agree(group, [&] {
    settings = read_settings();
    device_ = make_device(settings);
    return Terms{kWireVersion,          device_->synchronous(),
                 config.window_bytes,   static_cast<int64_t>(settings.cuda_window),
                 config.ranks_per_node, config.message_bytes};
  });
  require_equal(all, &Terms::wire_version, "the wire version", "run the same version of Ferry on all ranks");
  require_equal(all, &Terms::synchronous, "whether device is \"cpu\"", "use one kind of device on all ranks");
  require_equal(all, &Terms::window_bytes, "window_bytes", "size the exchange alike on all ranks");
  require_equal(all, &Terms::cuda_window, "FERRY_CUDA_WINDOW", "set it alike on all ranks");
  require_equal(all, &Terms::ranks_per_node, "ranks_per_node", "pass the same on all ranks");
  require_equal(all, &Terms::message_bytes, "message_bytes", "size the exchange alike on all ranks");
  const TransportName transport = agree_on_transport(group, config, settings);

  const Islands islands = device_->survey(group, config.timeout_seconds);
  const Nodes nodes(islands, std::min(config.ranks_per_node, kMaxNodeRanks));
  for (int rank = 0; rank < group.size; ++rank) nodes_.push_back(nodes.node_of(rank));
  const std::vector<int>& members = nodes.members(nodes_[group.rank]);
  node_.rank = nodes.index_of(group.rank);
  node_.ranks = static_cast<int32_t>(members.size());
  node_.group_rank = group.rank;
  node_.group_ranks = group.size;
  node_.timeout_ns = static_cast<int64_t>(config.timeout_seconds * 1e9);
  node_.report = &device_->report();
  node_.layout = WindowLayout::within(config.window_bytes, config.direct_bytes);
  try {
    if (node_.across()) {
      gateway_ = std::make_unique<Gateway>(group, config, settings, nodes, *device_, transport,
                                           find_providers, node_.layout);
    }
  } catch (const SetupError& error) {
    if (islands.obstacle.empty()) throw;
    throw SetupError(concat(error.what(), ". The network is needed because ", islands.obstacle));
  }
  if (!islands.obstacle.empty() && group.rank == 0) {
    log(settings, LogLevel::kWarn, 0, "some ranks of one host will use the network, because ",
        islands.obstacle);
  }

  connection_ = device_->connect(group, members, config, node_.layout.total_bytes());
  node_.linger = connection_.linger;
  const std::vector<uint8_t> pushes = agree(group, [&]() -> uint8_t {
    return settings.push == Wish::kAuto ? connection_.slow_link : settings.push == Wish::kOn;
  });
  node_.push = std::any_of(members.begin(), members.end(), [&](int member) { return pushes[member] != 0; });
  for (int rank = 0; rank < node_.ranks; ++rank) {
    node_.windows[rank] = connection_.windows.mappings[rank].get();
  }
  pool_ = std::make_shared<DirectPool>(connection_.windows.mappings[node_.rank], node_.layout.direct_offset(),
                                       config.direct_bytes);
  if (gateway_) gateway_->open(group, node_);
}

Exchange::Impl::~Impl() {
  try {
    outlast_readers();
    device_->drain();
  } catch (const Error&) {
    // A broken device runs no kernel, so the windows are safe to release.
  }
}

}  // namespace ferry
