// One rank of an exchange: it checks a call, sizes its memory, and queues its steps on a device.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "exchange/council.hpp"
#include "exchange/quarters.hpp"
#include "ferry/exchange.hpp"
#include "platform/forks.hpp"

namespace ferry {

struct Route::Plan {
  uint64_t exchange = 0;
  uint64_t roster = 0;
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
  Impl(const Group& group, Config config, const MakeDevice& make_device, const FindProviders& find_providers);
  ~Impl();
  /// In place of `delete`. A forked child's copy is left as it is, since ending it would join threads that
  /// the child lacks, and close connections that the parent still uses.
  static void dispose(Impl* exchange);

  Dispatched dispatch(const DispatchArgs& args);
  void combine(const CombineArgs& args);
  Pending<Dispatched> send(const DispatchArgs& args);
  Pending<void> send(const CombineArgs& args);
  Dispatched receive(const Pending<Dispatched>& pending, Stream stream);
  void receive(const Pending<void>& pending, Stream stream);
  /// For a group of any number of `ranks`: see `CensusCall`. It is local, and works after a failure too.
  void census(const Routing& routing, int64_t tokens, int ranks, int group_ranks, int32_t* counts,
              std::byte* map, Stream stream);
  Buffer allocate(int64_t bytes, Stream stream);
  /// As the default allocator gives it.
  Buffer allocate_output(int64_t bytes) { return device_->allocate(bytes, nullptr); }
  void synchronize();
  void finish();
  Stats stats();
  const Buffer& status() const { return quarters_.status(); }
  void abandon();

  void exclude(const std::vector<int>& ranks);
  void include(const std::vector<int>& ranks);
  std::vector<int> excluded();
  void release();
  void resume();

  int64_t window_bytes() const { return quarters_.held_bytes(); }
  int num_sms() const { return quarters_.connection().num_sms; }
  std::vector<int> nodes() const;
  /// Null within one node.
  Gateway* gateway() const { return quarters_.gateway(); }

 private:
  struct Dispatching;

  enum class Phase {
    kOpen,
    kReleased,
    kExcluded,  ///< This rank is.
    kAdrift,    ///< Between the old windows and the new.
  };

  /// The exchange's lock. `Config::on_wait` may run a signal handler, which must not wait for it.
  class Hold {
   public:
    explicit Hold(Impl& exchange);
    Hold(const Hold&) = delete;
    ~Hold();

   private:
    Impl& exchange_;
  };

  /// Collective. Checks the arguments and what all ranks must have in common, and returns the device.
  std::unique_ptr<Device> agree_on_terms(const Group& group, const MakeDevice& make_device);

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

  /// Throws if this or an earlier call has failed, as every call then does until the ranks regroup.
  /// With `auto_exclude` they do so first, unless `stream` is being captured or the exchange is `closing`.
  void check_failure(Stream stream = nullptr, bool closing = false);
  /// Also throws, once, if a call without a host wait met a bad id.
  void check_earlier_calls(Stream stream = nullptr, bool closing = false);
  void poll_caller();
  void rethrow_interruption();

  RankSet check_ranks(const std::vector<int>& ranks) const;
  void require_regrouping(const char* what) const;
  void check_phase() const;
  /// This rank is among `ranks`.
  void leave(const RankSet& ranks);
  void leave_out(const RankSet& ranks);
  void stop(Phase phase);
  /// See `Assembly::convene`.
  void regroup(std::optional<RankSet> absent, bool keeps_routes);
  void open(const Group& group);

  const Birthplace birthplace_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  const uint64_t id_;
  Config config_;
  Settings settings_;
  std::unique_ptr<Device> device_;
  Quarters quarters_;
  const Node& node_ = quarters_.node();
  Council council_;  ///< Its thread uses all of the above.

  Phase phase_ = Phase::kAdrift;
  RankSet absent_;
  RankSet unwanted_;     ///< Named in an `exclude` that has not succeeded yet.
  uint64_t roster_ = 0;  ///< Counts the times that routes became void.
  std::exception_ptr interruption_;
  uint64_t calls_ = 0;  ///< Started by the host. The device counts replays too.
  std::array<Sent, kSlots> sent_;
  bool split_unsettled_ = false;
  Stats stats_;
  std::array<int64_t, 2> room_{};  ///< A guess at the rows of the next dispatch, by rank and by expert.
  uint32_t attempts_ = 0;          ///< At a new dispatch, rejected ones too.
  uint64_t routes_ = 0;
  int32_t most_local_experts_ = 0;
  uint64_t bad_calls_seen_ = 0;
  bool failure_thrown_ = false;
  bool mid_call_ = false;  ///< Left set if a call ends after its first step and before its last.
};

}  // namespace ferry
