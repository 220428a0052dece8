// One rank of an exchange: it checks a call, sizes its memory, and queues its steps on a device.
#pragma once

#include <exception>
#include <mutex>

#include "devices/device.hpp"
#include "exchange/direct_pool.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

struct Route::Plan {
  uint64_t exchange = 0;
  uint64_t number = 0;  ///< Of its dispatch; equal on all ranks.
  RouteView view;
  int64_t rows = 0;
  Buffer token_memory;
  Buffer row_memory;
};

class Exchange::Impl {
 public:
  using MakeDevice = std::function<std::unique_ptr<Device>(const Settings&)>;

  Impl(const Group& group, const Config& config, const MakeDevice& make_device);
  ~Impl();

  Dispatched dispatch(const DispatchArgs& args);
  void combine(const CombineArgs& args);
  Buffer allocate(int64_t bytes) { return pool_->allocate(bytes); }
  void synchronize();
  void finish();
  Stats stats();
  int64_t window_bytes() const { return connection_.windows.own_bytes; }
  int num_sms() const { return connection_.num_sms; }

 private:
  const Route::Plan& plan_of(const Route& route) const;
  Buffer allocate(const DispatchArgs& args, Output what, int64_t rows, int64_t bytes);
  void make_route(const DispatchArgs& args, PlanCall& call, Dispatched& got);
  void plan(const DispatchArgs& args, PlanCall& call, int64_t room, Route::Plan* route, Dispatched& got);
  int64_t await_rows(const DispatchArgs& args, const PlanCall& call);
  void move(const DispatchArgs& args, DispatchCall& call, Dispatched& got);
  int64_t direct_offset(const CombineCall& call) const;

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
  Stats stats_;
  std::array<int64_t, 2> room_{};  ///< A guess at the rows of the next dispatch, by rank and by expert.
  uint32_t attempts_ = 0;          ///< At a new dispatch, rejected ones too.
  uint64_t routes_ = 0;
  uint64_t bad_calls_seen_ = 0;
  bool failure_thrown_ = false;
  bool mid_call_ = false;  ///< Left set if a call ends after its first step and before its last.
};

}  // namespace ferry
