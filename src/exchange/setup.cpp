// Constructing an exchange.
#include <charconv>

#include "devices/cpu/cpu_device.hpp"
#include "exchange/impl.hpp"
#include "platform/agree.hpp"

#ifdef FERRY_WITH_CUDA
#include "devices/cuda/cuda_device.hpp"
#endif

namespace ferry {
namespace {

/// Changes with any record or layout that ranks share.
constexpr int64_t kWireVersion = 1;
constexpr int64_t kMostBytes = int64_t{1} << 60;

/// What all ranks must have in common.
struct Terms {
  int64_t wire_version;
  int64_t synchronous;
  int64_t window_bytes;
  int64_t cuda_window;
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
}

Exchange::Impl::MakeDevice parse_device(const std::string& name) {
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

}  // namespace

bool built_with_cuda() {
#ifdef FERRY_WITH_CUDA
  return true;
#else
  return false;
#endif
}

Exchange::Exchange(const Group& group, const Config& config)
    : impl_(std::make_unique<Impl>(group, config, parse_device(config.device))) {}

Exchange::Impl::Impl(const Group& group, const Config& config, const MakeDevice& make_device)
    : id_(random_word()) {
  check_config(group, config);
  const std::vector<Terms> all = agree(group, [&] {
    const Settings settings = read_settings();
    device_ = make_device(settings);
    return Terms{kWireVersion, device_->synchronous(), config.window_bytes,
                 static_cast<int64_t>(settings.cuda_window)};
  });
  require_equal(all, &Terms::wire_version, "the wire version", "run the same version of Ferry on all ranks");
  require_equal(all, &Terms::synchronous, "whether device is \"cpu\"", "use one kind of device on all ranks");
  require_equal(all, &Terms::window_bytes, "window_bytes", "size the exchange alike on all ranks");
  require_equal(all, &Terms::cuda_window, "FERRY_CUDA_WINDOW", "set it alike on all ranks");

  node_.layout = WindowLayout::within(config.window_bytes, config.direct_bytes);
  connection_ = device_->connect(group, config, node_.layout.total_bytes());
  node_.rank = group.rank;
  node_.ranks = group.size;
  node_.timeout_ns = static_cast<int64_t>(config.timeout_seconds * 1e9);
  node_.linger = connection_.linger;
  node_.report = &device_->report();
  for (int rank = 0; rank < group.size; ++rank) {
    node_.windows[rank] = connection_.windows.mappings[rank].get();
  }
  pool_ = std::make_shared<DirectPool>(connection_.windows.mappings[group.rank], node_.layout.direct_offset(),
                                       config.direct_bytes);
}

Exchange::Impl::~Impl() {
  try {
    device_->synchronize();
  } catch (const Error&) {
    // A broken device runs no kernel, so the windows are safe to release.
  }
}

}  // namespace ferry
