#include "runtime/window_manager.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "bootstrap/agree.hpp"
#include "common/abort_word.hpp"
#include "common/log.hpp"
#include "net/transport_matching.hpp"
#include "runtime/sizing.hpp"

namespace ferry {

void require_reopening(const SelectedTransport& transport, const std::string& what) {
  if (!transport.provider->posts_from_kernels()) return;
  throw SetupError(concat(what, ", because ", transport.provider->name(),
                          " needs all ranks to set its memory up; use libfabric or nixl"));
}

WindowManager::WindowManager(int rank, Config config, const Settings& settings, Device& device)
    : config_(std::move(config)), settings_(settings), device_(device) {
  node_.group_rank = rank;
  node_.group_ranks = config_.max_ranks;
  node_.timeout_ns = static_cast<int64_t>(config_.timeout_seconds * 1e9);
  node_.longest_stop_ns =
      device.synchronous() ? std::numeric_limits<int64_t>::max()
                           : static_cast<int64_t>(std::clamp(20 * config_.timeout_seconds, 60.0, 1e9) * 1e9);
  node_.report = &device.report();
}

WindowManager::WindowManager(const Group& group, Config config, const Settings& settings, Device& device,
                             const TransportName& transport, const FindProviders& find_providers)
    : WindowManager(group.rank, std::move(config), settings, device) {
  const Cliques cliques = device.find_cliques(group, config_.timeout_seconds);
  const Nodes nodes = plan_nodes(cliques, config_.max_ranks, std::min(config_.ranks_per_node, kMaxNodeRanks))
                          .without(empty_places(group, config_.max_ranks));
  const Group places = with_empty_places(group, config_.max_ranks);
  GroupLayout layout;
  layout.set_nodes(nodes);
  layout.window_kind = device.window_kind();
  try {
    if (nodes.count() > 1) {
      const SelectedTransport selected = NetworkContext::select(group, present_nodes(nodes), config_,
                                                                settings, device, transport, find_providers);
      if (nodes.excluded().any()) require_reopening(selected, "max_ranks cannot work");
      layout.transport = identify(selected, find_hosts(group).count() == 1);
      use_transport(group, selected);
    }
  } catch (const SetupError& error) {
    if (cliques.unavailable_reason.empty()) throw;
    throw SetupError(concat(error.what(), ". The network is needed because ", cliques.unavailable_reason));
  }
  if (!cliques.unavailable_reason.empty() && group.rank == 0) {
    log(settings, LogLevel::kWarn, 0, "some ranks of one host will use the network, because ",
        cliques.unavailable_reason);
  }

  connect(places, nodes);
  agree(group, [&] { status_ = device.allocate_status(); });
  layout.pushes = agree_on_pushes(places, nodes);
  const std::vector<uint8_t> passes = agree(group, [&]() -> uint8_t {
    return settings.local_pass == Toggle::kOn || connection_.local_pass ? 1 : 0;
  });
  layout.local_pass = std::ranges::min(passes) != 0;
  arrange(layout, false);
}

WindowManager::WindowManager(int rank, Config config, const Settings& settings, Device& device,
                             const GroupLayout& layout)
    : WindowManager(rank, std::move(config), settings, device) {
  status_ = device.allocate_status();
  arrange(layout, false);
}

WindowManager::WindowManager(const Group& group, Config config, const WindowManager& previous)
    : index_(previous.index_ + 1),
      config_(std::move(config)),
      settings_(previous.settings_),
      device_(previous.device_),
      layout_(previous.layout_),
      nodes_(previous.nodes_),
      connection_(previous.connection_),
      sizes_(previous.sizes_),
      node_(previous.node_),
      status_(previous.status_) {
  if (node_.across()) use_transport(group, previous.net_context_->transport());
}

void WindowManager::connect(const Group& group, const Nodes& nodes) {
  const Device::Connection connection = device_.connect(group, nodes, config_);
  const bool pinned = !windows_.mappings.empty() && !connection_.movable;
  connection_ = connection;
  connection_.movable = connection.movable && !pinned;
  node_.await_readers = connection.await_readers;
}

std::function<void()> WindowManager::save_connection() {
  return [this, restore_device = device_.save_connection(), saved = connection_] {
    restore_device();
    const bool movable = connection_.movable;  // It follows the windows, which may have changed since.
    connection_ = saved;
    connection_.movable = movable;
  };
}

std::vector<uint8_t> WindowManager::agree_on_pushes(const Group& group, const Nodes& nodes) const {
  const std::vector<uint8_t> wanted = agree(group, [&]() -> uint8_t {
    return settings_.push == Toggle::kAuto ? connection_.slow_link : settings_.push == Toggle::kOn;
  });
  std::vector<uint8_t> pushes(nodes.count());
  for (int node = 0; node < nodes.count(); ++node) {
    // The hosts of an empty node will be like the others.
    const std::vector<int> ranks = nodes.present(node).empty() ? nodes.present() : nodes.present(node);
    pushes[node] = std::ranges::any_of(ranks, [&](int rank) { return wanted[rank] != 0; }) ? 1 : 0;
  }
  return pushes;
}

void WindowManager::arrange(const GroupLayout& layout, bool in_graphs) {
  const bool moves = layout.node_of != layout_.node_of || layout.pushes != layout_.pushes;
  layout_ = layout;
  if (!moves) return;
  drop_windows(in_graphs || node_.await_readers);
  pool_.reset();
  released_ = true;
  window_bytes_ = 0;
  nodes_ = layout.nodes();
  const int own_node = nodes_.node_of(node_.group_rank);
  sizes_ = low_latency_sizes(config_, nodes_, std::ranges::max(layout.pushes) != 0);
  node_.rank = nodes_.index_of(node_.group_rank);
  node_.ranks = nodes_.size(own_node);
  node_.push = layout.pushes[own_node] != 0;
  node_.sized_tokens = sizes_.tokens;
  node_.status = static_cast<int32_t*>(status_.get());
  node_.net = {};
}

void WindowManager::use_transport(const Group& group, const SelectedTransport& transport) {
  if (net_context_) return net_context_->replace_transport(transport);
  net_context_ = NetworkContext::make(group, config_, settings_, device_, transport);
}

void WindowManager::prepare_window() {
  WindowLayout layout = layout_for(config_, sizes_, has_send_buffer());
  if (node_.across()) layout.net_region_bytes = NetworkRegionPlan::kRegionBytes;
  device_.prepare_window(layout.total_bytes());
}

void WindowManager::drop_windows(bool in_use) {
  if (in_use) std::ranges::remove_copy(windows_.mappings, std::back_inserter(retired_), nullptr);
  windows_ = {};
  std::ranges::fill(node_.windows, nullptr);
}

bool WindowManager::fit_in_place(const Windows& fresh, const RankSet& excluded) const {
  if (!connection_.movable || windows_.mappings.empty()) return false;
  auto bytes = fresh.bytes.begin();
  for (const int member : nodes_.without(excluded).present(nodes_.node_of(node_.group_rank))) {
    // A new process may have another `direct_bytes` than its place was made for.
    if (windows_.bytes[nodes_.index_of(member)] != *bytes++) return false;
  }
  return true;
}

void WindowManager::open(const Group& group, const RankSet& excluded) {
  const Nodes nodes = nodes_.without(excluded);
  const std::vector<int> members = nodes.present(nodes.node_of(group.rank));
  WindowLayout layout = layout_for(config_, sizes_, has_send_buffer());
  std::optional<Windows> fresh;
  if (node_.across()) {
    net_context_->fit(group, nodes, sizes_, layout);
    fresh = net_context_->map_windows(group, members, layout.total_bytes());
  }
  if (!fresh) fresh = device_.map_windows(group, members, layout.total_bytes(), config_.timeout_seconds);
  agree(group, [&] {
    device_.prepare_window(0);
    node_.layout = layout;
    adopt(*std::move(fresh), excluded);
    initialize(excluded);
  });
  if (node_.across()) net_context_->open(group, node_, map_message_memory(group, members));
}

std::vector<std::byte*> WindowManager::map_message_memory(const Group& group,
                                                          const std::vector<int>& members) {
  std::vector<std::byte*> memory(node_.ranks);
  if (node_.layout.message_memory_bytes > 0) {
    const std::vector<int64_t> offsets = agree(group, [&] { return node_.layout.message_memory_offset(); });
    for (int rank = 0; rank < node_.ranks; ++rank) {
      memory[rank] = node_.windows[rank] + offsets[members[rank]];
    }
    return memory;
  }
  const Windows mapped =
      device_.map_windows(group, members, net_context_->message_memory_bytes(), config_.timeout_seconds);
  message_memory_ = mapped.mappings;
  message_memory_bytes_ = mapped.bytes[index_in(members, group.rank)];
  for (size_t i = 0; i < members.size(); ++i) memory[nodes_.index_of(members[i])] = mapped.mappings[i].get();
  return memory;
}

void WindowManager::adopt(Windows fresh, const RankSet& excluded) {
  const bool in_place = fit_in_place(fresh, excluded);
  connection_.movable = connection_.movable && !fresh.shares_addresses;
  // Under legacy IPC, an excluded rank must not find a peer's memory freed.
  const bool has_readers = node_.await_readers && (excluded & ~excluded_).any();
  if (has_readers) retired_.insert(retired_.end(), message_memory_.begin(), message_memory_.end());
  message_memory_.clear();
  message_memory_bytes_ = 0;
  if (!in_place) {
    drop_windows(device_.captured() || has_readers);
    windows_ = {std::vector<Mapping>(node_.ranks), std::vector<int64_t>(node_.ranks)};
  }
  const std::vector<int>& members = nodes_.members(nodes_.node_of(node_.group_rank));
  const int64_t own_bytes = fresh.bytes[index_in(
      nodes_.without(excluded).present(nodes_.node_of(node_.group_rank)), node_.group_rank)];
  for (int rank = 0, next = 0; rank < node_.ranks; ++rank) {
    const bool present = !excluded[members[rank]];
    Mapping& window = windows_.mappings[rank];
    if (window != nullptr) {
      device_.relocate(present ? fresh.mappings[next] : nullptr, window, windows_.bytes[rank]);
    } else if (present) {
      window = fresh.mappings[next];
      windows_.bytes[rank] = fresh.bytes[next];
    } else if (connection_.movable) {
      // A graph that is captured now holds the address at which this rank's window will be.
      window = device_.reserve_addresses(own_bytes);
      windows_.bytes[rank] = own_bytes;
    }
    node_.windows[rank] = window.get();
    next += present ? 1 : 0;
  }
  if (!in_place) {
    pool_ = std::make_shared<DirectPool>(windows_.mappings[node_.rank], node_.layout.direct_offset(),
                                         config_.direct_bytes, device_.kernel_waiter());
  }
  pool_->clear_readers();
  excluded_ = excluded;
  released_ = false;
  window_bytes_ = own_bytes;
  open_ = true;
}

void WindowManager::initialize(const RankSet& excluded) {
  // All windows report to one word of the host's, so no two may ever have the same count.
  const uint64_t bad_calls = uint64_t{index_} << 32;
  device_.write(&control().state.bad_calls, &bad_calls, sizeof bad_calls);
  if (excluded.any()) {
    ExcludedRanks excluded_ranks{1, {}};
    const std::vector<int> ranks = nodes_.by_position(node_.group_rank);
    for (size_t position = 0; position < ranks.size(); ++position) {
      excluded_ranks.at[position] = excluded[ranks[position]];
    }
    device_.write(&control().state.excluded_ranks, &excluded_ranks, sizeof excluded_ranks);
  }
  if (const uint64_t epoch = first_epoch(); epoch != 0) {
    device_.write(&control().state.epoch, &epoch, sizeof epoch);
    device_.write(control().done, std::vector(size_t{kSlots} * kMaxNodeRanks, epoch).data(),
                  sizeof Control::done);
  }
}

void WindowManager::close(Stats& totals) {
  add_totals(totals);
  if (net_context_) net_context_->close();
  if (!open_) return;
  // The application's kernels may be using the pool, and unmapping waits for none.
  if (connection_.movable && config_.direct_bytes > 0) device_.drain(true);
  open_ = false;
  fail_replays();
}

void WindowManager::fail_replays() {
  const uint64_t error_word = make_error_word(Failure::kStale, node_.group_rank);
  if (device_.captured()) device_.write(&control().error_word, &error_word, sizeof error_word);
}

std::string WindowManager::why_pinned() const {
  if (connection_.movable || !device_.captured()) return "";
  return "a graph holds the windows' addresses, which legacy IPC and ranks that are threads cannot keep";
}

void WindowManager::release() {
  device_.trim();
  device_.prepare_window(0);
  if (released_) return;
  released_ = true;
  message_memory_.clear();
  message_memory_bytes_ = 0;
  if (!connection_.movable) {
    windows_ = {};
    pool_.reset();
  }
  window_bytes_ = 0;
  std::vector<Device::Range> windows;
  for (size_t rank = 0; rank < windows_.mappings.size(); ++rank) {
    const Mapping& window = windows_.mappings[rank];
    if (window == nullptr) continue;
    windows.push_back({window.get(), windows_.bytes[rank]});
    if (!device_.captured()) device_.relocate(nullptr, window, windows_.bytes[rank]);
  }
  if (!device_.captured()) return;

  // A graph holds the windows' addresses, and a replay must find its failure there and not an illegal
  // address. A call that fails at its start relies only on this rank's `Control` and `Cluster`.
  std::byte* own = node_.windows[node_.rank];
  std::vector<Device::Range> kept{{own, sizeof(Control)}};
  if (node_.across()) kept.push_back({own + node_.layout.net_region_offset(), sizeof(Cluster)});
  window_bytes_ = device_.shrink_windows(windows, kept);
  fail_replays();
}

int64_t WindowManager::held_bytes() const {
  return window_bytes_ + message_memory_bytes_ + (net_context_ ? net_context_->own_bytes() : 0);
}

void WindowManager::read_progress(Progress& progress) const {
  for (int32_t slot = 0; slot < kSlots; ++slot) {
    const size_t entry = Progress::entry_of(first_epoch() / kSlots * kSlots + slot);
    device_.read(&progress.headers_sent[entry], &own_header(slot).sequence, sizeof(uint64_t));
    device_.read(&progress.done[entry], &control().done[slot][node_.rank], sizeof(uint64_t));
  }
}

RankSet WindowManager::skipped() const {
  const std::vector<int> by_position = nodes_.by_position(node_.group_rank);
  std::vector<uint64_t> marks(by_position.size());
  device_.read(marks.data(), control().to_skip, std::ssize(marks) * 8);
  // The warps hear of those that the hosts have named only when they next wait.
  RankSet ranks = silent_ranks(*node_.report, node_.group_ranks);
  const bool left_out = ranks[node_.group_rank];
  for (size_t position = 0; position < marks.size(); ++position) {
    const int rank = by_position[position];
    if (marks[position] != 0 || (left_out && !excluded_[rank])) ranks.set(rank);
  }
  return ranks;
}

const CallHeader& WindowManager::own_header(uint64_t slot) const {
  const int64_t offset = node_.layout.slot_offset(static_cast<int64_t>(slot));
  return at_offset<SlotHead>(node_.windows[node_.rank], offset)->headers[node_.rank];
}

std::pair<uint64_t, uint32_t> WindowManager::signature_of(uint64_t epoch) const {
  uint64_t sequence = 0;
  uint64_t signature = 0;
  uint64_t scale_change = 0;
  device_.read(&sequence, &own_header(epoch % kSlots).sequence, sizeof sequence);
  if (!is_of(sequence, epoch)) return {};
  device_.read(&signature, &own_header(epoch % kSlots).signature, sizeof signature);
  device_.read(&scale_change, control().state.global_scales + epoch % kSlots, sizeof scale_change);
  return {signature, static_cast<uint32_t>(scale_change)};
}

uint64_t WindowManager::read_state(uint64_t State::*word) const {
  uint64_t value = 0;
  device_.read(&value, &(control().state.*word), sizeof value);
  return value;
}

void WindowManager::add_totals(Stats& stats) const {
  if (net_context_) net_context_->add_totals(stats);
  if (!open_) return;
  const auto counters = std::make_unique<Counters>();
  device_.read(counters.get(), &control().state.counters, sizeof(Counters));
  stats.link_bytes += static_cast<int64_t>(std::reduce(counters->link_bytes, std::end(counters->link_bytes)));
  stats.fallbacks += static_cast<int64_t>(counters->fallbacks);
  stats.local_pass_ns += static_cast<int64_t>(counters->local_pass_ns);
  stats.wait_ns.resize(node_.group_ranks);
  stats.expert_rows.resize(kMaxExperts);
  for (int rank = 0; rank < node_.group_ranks; ++rank) {
    stats.wait_ns[rank] += static_cast<int64_t>(counters->wait_ns[rank]);
  }
  for (int expert = 0; expert < kMaxExperts; ++expert) {
    stats.expert_rows[expert] += static_cast<int64_t>(counters->expert_rows[expert]);
  }
}

}  // namespace ferry
