// What a rank's calls run on: its node's windows, and its way to the other nodes. They can be given up and
// made again, with or without some ranks, and need only an all-gather for that.
//
// New windows are always new memory, so a rank that is excluded can write to the old ones for as long as it
// likes. Where the device allows it they take the old addresses, so that captured graphs stay valid.
#pragma once

#include "runtime/direct_pool.hpp"
#include "net/network_context.hpp"
#include "fault/control_messages.hpp"

namespace ferry {

class Quarters {
 public:
  /// Collective. Finds the nodes and chooses the network, but makes no window.
  Quarters(const Group& group, const Config& config, const Settings& settings, Device& device,
           const TransportName& transport, const FindProviders& find_providers);

  /// Collective over the ranks that are not `absent`.
  void open(const Group& group, const RankSet& absent);
  /// Once no step runs: leaves the network, and makes any replayed call fail.
  void close();
  /// Frees the windows, after `close`.
  void release();
  /// Why `release` cannot work now, if it cannot.
  std::string why_pinned() const;

  const Node& node() const { return node_; }
  const Nodes& nodes() const { return nodes_; }
  const Device::Connection& connection() const { return connection_; }
  DirectPool& pool() const { return *pool_; }
  /// Null within one node.
  Gateway* gateway() const { return gateway_.get(); }
  const Buffer& status() const { return status_; }
  int64_t held_bytes() const;

  /// In any thread, while they are open.
  Progress progress() const;
  /// Of this rank's call of an epoch, with its entry of `State::global_scales`. Zeros if it has made none.
  std::pair<uint64_t, uint32_t> signature_of(uint64_t epoch) const;
  uint64_t read_state(uint64_t State::*word) const;
  std::vector<int> skipped() const;
  void report_skips_in(bool* flags) { node_.skipped = flags; }
  /// Sets what the workers and the network have counted. Between calls.
  void read_totals(Stats& stats) const;

 private:
  Control& control() const { return *at_offset<Control>(node_.windows[node_.rank], 0); }
  const Greeting& own_header(uint64_t slot) const;
  void fail_replays();
  void stand_in();
  void settle_in(Windows fresh, const RankSet& absent);
  void furnish(const RankSet& absent);
  void add_tallies(Stats& stats) const;

  const Config& config_;
  const Settings& settings_;
  Device& device_;
  Nodes nodes_{{}, 1};
  Device::Connection connection_;
  Node node_;
  Buffer status_;

  Windows windows_;  ///< By rank within the node. With `vacant_`, only their addresses.
  bool vacant_ = false;
  int64_t stand_in_bytes_ = 0;  ///< What lies at those addresses meanwhile.
  bool open_ = false;
  RankSet absent_;                ///< When the windows were made.
  std::vector<Mapping> retired_;  ///< Graphs or excluded ranks may still use them.
  std::shared_ptr<DirectPool> pool_;
  Stats earlier_;                     ///< The tallies of windows that were closed.
  std::unique_ptr<Gateway> gateway_;  ///< It uses all of the above.
};

}  // namespace ferry
