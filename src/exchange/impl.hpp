// One rank of an exchange: it checks a call, sizes its memory, and queues its steps on a device.
#pragma once

#include <exception>
#include <mutex>

#include "devices/device.hpp"
#include "exchange/direct_pool.hpp"
#include "exchange/gateway.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

struct Route::Plan {
  uint64_t exchange = 0;
  uint64_t number = 0;  ///< Of its dispatch; equal on all ranks.
  RouteView view;
  int64_t rows = 0;
  int64_t align = 1;
  Buffer token_memory;
  Buffer row_memory;
};

class Exchange::Impl {
 public:
  /// It may also change the settings, for this rank alone.
  using MakeDevice = std::function<std::unique_ptr<Device>(Settings&)>;
  static MakeDevice device_named(const std::string& name);

  Impl(const Group& group, const Config& config);
  Impl(const Group& group, const Config& config, const MakeDevice& make_device,
       const FindProviders& find_providers);
  ~Impl();

  Dispatched dispatch(const DispatchArgs& args);
  void combine(const CombineArgs& args);
  Pending<Dispatched> send(const DispatchArgs& args);
  Pending<void> send(const CombineArgs& args);
  Dispatched receive(const Pending<Dispatched>& pending, Stream stream);
  void receive(const Pending<void>& pending, Stream stream);
  Buffer allocate(int64_t bytes, Stream stream);
  /// As the default allocator gives it.
  Buffer allocate_output(int64_t bytes) { return device_->allocate(bytes, nullptr); }
  void synchronize();
  void finish();
  Stats stats();
  int64_t window_bytes() const {
    return connection_.windows.own_bytes + (gateway_ ? gateway_->host_bytes() : 0);
  }
  int num_sms() const { return connection_.num_sms; }
  const std::vector<int>& nodes() const { return nodes_; }
  /// Null within one node.
  Gateway* gateway() { return gateway_.get(); }

 private:
  struct Dispatching;

  /// A call between its halves.
  struct Sent {
    uint64_t call = 0;
    uint64_t capture = 0;
    std::function<Dispatched(Stream)> receive;
  };

  /// Rejects a call that cannot start now.
  Turn next_turn(bool split, int sms, Stream stream);
  /// Of the call that has just been sent; returns its number.
  uint64_t remember(Stream stream, std::function<Dispatched(Stream)> receive);
  Dispatched receive(uint64_t exchange, uint64_t call, Stream stream);
  /// Makes the stream wait until the node is done with this rank's calls so far.
  void settle(Stream stream);
  /// If the window dies with this rank, and its last receive half did not wait for the readers.
  void outlast_readers();
  const Route::Plan& plan_of(const Route& route) const;

  void prepare(Dispatching& work, bool split);
  static void check_ids(const PlanCall& call);
  void start(Dispatching& work);
  void end(Dispatching& work);
  Buffer allocate(const DispatchArgs& args, Output what, int64_t rows, int64_t bytes);
  void allocate_route(Dispatching& work);
  void allocate_lists(Dispatching& work, int64_t room);
  void allocate_rows(Dispatching& work, int64_t rows);
  void plan_and_await(Dispatching& work);

  CombineCall prepare(const CombineArgs& args, bool split);
  void start(const CombineCall& call, Stream stream);
  int64_t direct_offset(const CombineCall& call, bool rank_partials) const;

  /// Throws if this or an earlier call has failed, which no later call can recover from.
  void check_failure();
  /// Also throws, once, if a call without a host wait met a bad id.
  void check_earlier_calls();

  std::mutex mutex_;
  const uint64_t id_;
  std::unique_ptr<Device> device_;
  Device::Connection connection_;
  std::shared_ptr<DirectPool> pool_;
  Node node_;
  std::vector<int> nodes_;
  uint64_t calls_ = 0;  ///< Started by the host. The device counts replays too.
  std::array<Sent, kSlots> sent_;
  bool split_unsettled_ = false;
  std::unique_ptr<Gateway> gateway_;  ///< Its proxy uses all of the above.
  Stats stats_;
  std::array<int64_t, 2> room_{};  ///< A guess at the rows of the next dispatch, by rank and by expert.
  uint32_t attempts_ = 0;          ///< At a new dispatch, rejected ones too.
  uint64_t routes_ = 0;
  uint64_t bad_calls_seen_ = 0;
  bool failure_thrown_ = false;
  bool mid_call_ = false;  ///< Left set if a call ends after its first step and before its last.
};

}  // namespace ferry
