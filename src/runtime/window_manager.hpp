// Owns what a rank's calls run on: its node's windows, and its network context. They can be given up and
// made again, with or without some ranks, and need only an all-gather for that.
//
// New windows are always new memory, so a rank that is excluded can write to the old ones for as long as it
// likes. Where the device allows it they take the old addresses, so that captured graphs stay valid.
#pragma once

#include <atomic>

#include "bootstrap/group_layout.hpp"
#include "fault/control_messages.hpp"
#include "net/network_context.hpp"
#include "runtime/direct_pool.hpp"

namespace ferry {

/// Throws a `SetupError`, which starts with `what`, if ranks cannot regroup over the transport.
void require_reopening(const SelectedTransport& transport, const std::string& what);

class WindowManager {
 public:
  /// Collective. Finds the nodes and chooses the network, but makes no window.
  WindowManager(const Group& group, Config config, const Settings& settings, Device& device,
                const TransportName& transport, const FindProviders& find_providers);

  /// For a new process. It has no network until `use_transport`.
  WindowManager(int rank, Config config, const Settings& settings, Device& device, const GroupLayout& layout);

  /// Collective. The same nodes and network as `previous`, for windows of other sizes.
  WindowManager(const Group& group, Config config, const WindowManager& previous);

  // The steps of set-up that `Admission` repeats while the windows are closed. Those that take `nodes`
  // are collective over the ranks that are present there.

  void connect(const Group& group, const Nodes& nodes);
  /// Returns a function that undoes any later `connect`.
  std::function<void()> save_connection();
  /// Returns `GroupLayout::pushes`.
  std::vector<uint8_t> agree_on_pushes(const Group& group, const Nodes& nodes) const;
  /// With other nodes or pushes than before, the next windows get new addresses. Any present ones that are
  /// `in_graphs` stay mapped, so that a replay finds its failure there.
  void arrange(const GroupLayout& layout, bool in_graphs);
  /// It is collective if the transport posts from kernels.
  void use_transport(const Group& group, const SelectedTransport& transport);
  /// Makes this rank's window ahead of `open`.
  void prepare_window();

  /// Collective over the ranks that are not `excluded`.
  void open(const Group& group, const RankSet& excluded);
  /// Once no step runs: leaves the network, and makes any replayed call fail. Adds its counts to `totals`.
  void close(Stats& totals);
  /// Frees the windows, after `close`.
  void release();
  /// Why `release` cannot work now, if it cannot.
  std::string why_pinned() const;

  /// How many smaller windows the exchange had before these.
  size_t index() const { return index_; }
  /// The epoch before their first call.
  uint64_t first_epoch() const { return (uint64_t{index_} << kWindowShift) + settings_.first_epoch; }
  const Config& config() const { return config_; }
  const RankSet& excluded() const { return excluded_; }
  const Node& node() const { return node_; }
  const Nodes& nodes() const { return nodes_; }
  const GroupLayout& layout() const { return layout_; }
  /// The last that was in use, if any was.
  const SelectedTransport* transport() const { return net_context_ ? &net_context_->transport() : nullptr; }
  const Device::Connection& connection() const { return connection_; }
  DirectPool& pool() const { return *pool_; }
  /// Null within one node.
  NetworkContext* net_context() const { return node_.across() ? net_context_.get() : nullptr; }
  const Buffer& status() const { return status_; }
  int64_t held_bytes() const;

  /// In any thread, while the windows are open.
  void read_progress(Progress& progress) const;
  /// Of this rank's call of an epoch, with its entry of `State::global_scales`. Zeros if it has made none.
  std::pair<uint64_t, uint32_t> signature_of(uint64_t epoch) const;
  uint64_t read_state(uint64_t State::*word) const;
  RankSet skipped() const;
  void report_skips_in(bool* flags) { node_.skipped = flags; }
  /// Adds what the open windows and the network have counted. Between calls.
  void add_totals(Stats& stats) const;

 private:
  Control& control() const { return *at_offset<Control>(node_.windows[node_.rank], 0); }
  const CallHeader& own_header(uint64_t slot) const;
  WindowManager(int rank, Config config, const Settings& settings, Device& device);
  /// Gives up the windows' addresses. With `in_use` they stay mapped until the exchange ends.
  void drop_windows(bool in_use);
  /// Whether the `fresh` windows of the ranks that are not `excluded` can take the old ones' addresses.
  bool fit_in_place(const Windows& fresh, const RankSet& excluded) const;
  /// Collective. Returns it by rank within the node, of which `members` are present.
  std::vector<std::byte*> map_message_memory(const Group& group, const std::vector<int>& members);
  bool has_send_buffer() const { return layout_.local_pass && !node_.across(); }
  void fail_replays();
  void adopt(Windows fresh, const RankSet& excluded);
  void initialize(const RankSet& excluded);

  const size_t index_ = 0;
  const Config config_;
  const Settings& settings_;
  Device& device_;
  GroupLayout layout_;
  Nodes nodes_{{}, 1};
  Device::Connection connection_;
  LowLatencySizes sizes_;
  Node node_;
  Buffer status_;

  Windows windows_;  ///< By rank within the node. With `released_`, only their addresses.
  bool released_ = true;
  /// Of this rank's window, or of what lies at those addresses meanwhile. Any thread may ask `held_bytes`.
  std::atomic<int64_t> window_bytes_ = 0;
  bool open_ = false;
  std::vector<Mapping> message_memory_;            ///< Where it is apart from the windows: see `Connections`.
  std::atomic<int64_t> message_memory_bytes_ = 0;  ///< This rank's.
  RankSet excluded_;                               ///< When the windows were made.
  std::vector<Mapping> retired_;                   ///< Graphs or excluded ranks may still use them.
  std::shared_ptr<DirectPool> pool_;
  /// It uses all of the above. It stays if the nodes become one, because graphs hold its addresses.
  std::unique_ptr<NetworkContext> net_context_;
};

}  // namespace ferry
