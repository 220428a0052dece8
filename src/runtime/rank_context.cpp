#include "runtime/rank_context.hpp"

#include <charconv>

#include "backend/cpu/cpu_device.hpp"
#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "common/text.hpp"
#include "common/wire_version.hpp"
#include "net/transport_matching.hpp"
#include "runtime/admission.hpp"
#include "runtime/sizing.hpp"

#ifdef FERRY_WITH_CUDA
#include "backend/cuda/cuda_device.hpp"
#endif

namespace ferry {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 60;
constexpr const char* kPassAlike = "pass the same on all ranks";

template <class Value>
void require_equal(size_t rank, const char* name, const Value& theirs, const Value& first,
                   const char* remedy) {
  if (theirs == first) return;
  throw SetupError(
      concat("rank ", rank, " and rank 0 disagree on ", name, " (", theirs, " and ", first, "); ", remedy));
}

/// It also resolves the default of `max_ranks`.
void check_config(const Group& group, Config& config) {
  require_range("the group's size", group.size, 1, kMaxRanks);
  require_range("the group's rank", group.rank, 0, group.size - 1);
  if (!group.all_gather) reject("the group has no all_gather; set one");
  if (config.max_ranks == 0) config.max_ranks = group.size;
  require_range("max_ranks", config.max_ranks, group.size, kMaxRanks);
  if (config.grow && config.max_ranks > group.size) {
    reject("max_ranks is ", config.max_ranks, ", but ", kWhyGrowthRefusesJoins);
  }
  require_range("window_bytes", config.window_bytes, WindowLayout::window_bytes_with(1), kMaxBytes);
  require_range("direct_bytes", config.direct_bytes, 0, kMaxBytes);
  if (config.num_sms < 0) {
    reject("num_sms is ", config.num_sms, "; use a positive count, or 0 for the default");
  }
  require_timeout("timeout", config.timeout_seconds);
  TransportName::parse(config.transport, "transport");
  if (config.ranks_per_node < 1) reject("ranks_per_node is ", config.ranks_per_node, "; use 1 or more");
  if (config.message_bytes != 0) require_range("message_bytes", config.message_bytes, 1536, kMaxMessageBytes);
  if (config.low_latency) {
    require_range("low_latency's ranks", config.low_latency->ranks, config.max_ranks, config.max_ranks);
  }
}

/// Checks the arguments and what all ranks must have in common, and returns the device.
std::unique_ptr<Device> agree_on_config(const Group& group, Config& config, Settings& settings,
                                        const MakeDevice& make_device) {
  check_config(group, config);
  std::unique_ptr<Device> device;
  struct Shared {
    const char* name;
    int64_t value;
    const char* remedy = kPassAlike;
    std::span<const char* const> words{};  ///< A word for each value, or none to show a number.

    std::string show(int64_t given) const {
      return given >= 0 && given < std::ssize(words) ? words[given] : concat(given);
    }
  };
  static constexpr const char* kDeviceWords[] = {"cuda", "cpu"};
  constexpr const char* kSizeAlike = "size the exchange alike on all ranks";
  std::array<Shared, 15> shared{};
  const auto all = agree(group, [&] {
    settings = read_settings();
    device = make_device(settings);
    if (device->synchronous() && settings.link_delay_ns > 0) {
      log(settings, LogLevel::kWarn, group.rank,
          "FERRY_LINK_DELAY has no effect on CPU; use GPUs, or unset it");
    }
    if (config.ranks_per_node == kMaxNodeRanks && settings.ranks_per_node > 0) {
      config.ranks_per_node = settings.ranks_per_node;
    }
    const Sizing sized = config.low_latency.value_or(Sizing{});
    shared = {{{"the wire version", kWireVersion, "run the same version of Ferry on all ranks"},
               {"device", device->synchronous(), "use one kind of device on all ranks", kDeviceWords},
               {"max_ranks", config.max_ranks},
               {"window_bytes", config.window_bytes, kSizeAlike},
               {"FERRY_CUDA_WINDOW", static_cast<int64_t>(settings.cuda_window), "set it alike on all ranks",
                kCudaWindowWords},
               {"ranks_per_node", config.ranks_per_node, "set it and FERRY_RANKS_PER_NODE alike"},
               {"message_bytes", config.message_bytes, kSizeAlike},
               {"auto_exclude", config.auto_exclude, kPassAlike, kFlagWords},
               {"grow", config.grow, kPassAlike, kFlagWords},
               {"low_latency.ranks", sized.ranks, kSizeAlike},
               {"low_latency.num_experts", sized.num_experts, kSizeAlike},
               {"low_latency.hidden", sized.hidden, kSizeAlike},
               {"low_latency.topk", sized.topk, kSizeAlike},
               {"low_latency.max_tokens", sized.max_tokens, kSizeAlike},
               {"low_latency_round_once", config.low_latency_round_once, kPassAlike, kFlagWords}}};
    std::array<int64_t, std::tuple_size_v<decltype(shared)>> values{};
    std::ranges::transform(shared, values.begin(), &Shared::value);
    return values;
  });
  for (size_t i = 0; i < shared.size(); ++i) {
    for (size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank][i] == all[0][i]) continue;
      require_equal(rank, shared[i].name, shared[i].show(all[rank][i]), shared[i].show(all[0][i]),
                    shared[i].remedy);
    }
  }
  return device;
}

/// It leaves the result in `config`, for tickets.
TransportName agree_on_transport(const Group& group, Config& config, const Settings& settings) {
  TransportName name;
  const std::vector<std::string> all = agree_on_bytes(group, [&] {
    name = TransportName::parse(config.transport, "transport");
    if (name.plugin.empty() && !settings.transport.empty()) {
      name = TransportName::parse(settings.transport, "FERRY_TRANSPORT");
    }
    return name.text();
  });
  for (size_t rank = 1; rank < all.size(); ++rank) {
    require_equal(rank, "the transport", all[rank], all[0],
                  "set transport and FERRY_TRANSPORT alike on all ranks");
  }
  config.transport = name.text();
  return name;
}

std::list<WindowManager> first_windows(const Group& group, Config& config, const Settings& settings,
                                       Device& device, const FindProviders& find_providers) {
  const TransportName transport = agree_on_transport(group, config, settings);
  std::list<WindowManager> windows;
  windows.emplace_back(group, config, settings, device, transport, find_providers);
  return windows;
}

std::unique_ptr<Device> device_for(const Ticket& ticket, Config& config, Settings& settings,
                                   const MakeDevice& make_device) {
  check_config(group_of_one(ticket.invitation.rank, config.max_ranks), config);
  const std::string& kind = ticket.invitation.config.device;
  if (!config.device.starts_with(kind)) {
    reject("device is \"", config.device, "\", but the group runs on \"", kind, "\"; use one of that kind");
  }
  settings = read_settings();
  settings.cuda_window = ticket.layout.window_kind;
  return make_device(settings);
}

std::list<WindowManager> prepared_windows(const Ticket& ticket, const Config& config,
                                          const Settings& settings, Device& device,
                                          const FindProviders& find_providers) {
  std::list<WindowManager> windows;
  windows.emplace_back(ticket.invitation.rank, config, settings, device, ticket.layout);
  Admission::prepare(ticket, windows.front(), settings, device, find_providers);
  return windows;
}

std::string interface_of(const NetworkContext* net_context) {
  return net_context != nullptr && !net_context->transport().nics.empty()
             ? net_context->transport().nics[0].name
             : "";
}

}  // namespace

MakeDevice device_named(const std::string& name) {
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

RankContext::RankContext(const Group& group, Config wanted, const MakeDevice& make_device, FindProviders find)
    : id(random_word()),
      rank(group.rank),
      ranks(std::max(group.size, wanted.max_ranks)),
      config(std::move(wanted)),
      find_providers(std::move(find)),
      device(agree_on_config(group, config, settings, make_device)),
      windows(first_windows(group, config, settings, *device, find_providers)),
      current_windows(&windows.front()),
      fault_manager(group, config, settings, interface_of(windows.front().net_context()), report()) {}

RankContext::RankContext(const Ticket& ticket, Config wanted, const MakeDevice& make_device,
                         FindProviders find)
    : id(random_word()),
      rank(ticket.invitation.rank),
      ranks(wanted.max_ranks),
      config(std::move(wanted)),
      find_providers(remembering(std::move(find))),
      device(device_for(ticket, config, settings, make_device)),
      windows(prepared_windows(ticket, config, settings, *device, find_providers)),
      current_windows(&windows.front()),
      lifecycle(Lifecycle::kExcluded),
      is_new(true),
      fault_manager(ticket, config, settings, report()) {}

void RankContext::open_windows(const Group& group, const RankSet& excluded) {
  for (WindowManager& each : windows) each.open(group, excluded);
  const auto progress = [this] {
    Progress now{.idle = device->synchronous() && !lock.held() ? 1U : 0U};
    const std::scoped_lock held(windows_mutex);
    try {
      for (const WindowManager& each : windows) each.read_progress(now);
      return now;
    } catch (const Error&) {
      return Progress{.idle = 1};  // The GPU is broken.
    }
  };
  const auto describe_call = [this](uint64_t epoch) -> std::string {
    const std::scoped_lock held(windows_mutex);
    const auto failed = std::ranges::find(windows, epoch >> kWindowShift, &WindowManager::index);
    if (failed == windows.end()) return "";
    try {
      const auto [signature, scale_change] = failed->signature_of(epoch);
      return signatures.describe(signature, scale_change);
    } catch (const Error&) {
      return "";
    }
  };
  fault_manager.watch(FaultManager::Probes{progress, describe_call});
  lifecycle = Lifecycle::kOpen;
  is_new = false;
}

void RankContext::check_open() const {
  if (lifecycle == Lifecycle::kOpen) return;
  const std::string here = concat("rank ", rank, ": ");
  if (lifecycle == Lifecycle::kReleased) {
    throw Error(here + "the windows are released; call resume on all ranks");
  }
  if (lifecycle == Lifecycle::kNoWindows) {
    throw Error(here + "making new windows failed; call exclude again, on all ranks that remain");
  }
  throw PeerError(concat(here, "this rank is excluded. To return, call include([", rank,
                         "]) together with the ranks that remain"),
                  {rank});
}

}  // namespace ferry
