// One rank of an exchange: it checks a call, sizes its memory, and queues its steps on a device.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "bootstrap/fork_guard.hpp"
#include "fault/call_signatures.hpp"
#include "fault/fault_manager.hpp"
#include "fault/step_counter.hpp"
#include "ferry/exchange.hpp"
#include "runtime/window_manager.hpp"

namespace ferry {

struct Route::Plan {
  uint64_t exchange = 0;
  uint64_t route_generation = 0;
  uint64_t number = 0;  ///< Of its dispatch; equal on all ranks.
  RouteView view;
  int64_t rows = 0;
  int64_t align = 1;
  bool wide_ids = false;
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
  /// For a group of any number of `ranks`: see `DispatchLayoutCall`. It is local, and works after a failure
  /// too.
  void dispatch_layout(const Routing& routing, int64_t tokens, int ranks, int group_ranks, int32_t* counts,
                       std::byte* map, Stream stream);
  /// Whether the receive half of this call may read its input, if no rank has more than `max_tokens`.
  bool reads_late(const DispatchArgs& args, int64_t max_tokens);
  bool reads_late(const CombineArgs& args, int64_t max_tokens);
  Buffer allocate(int64_t bytes, Stream stream);
  /// As the default allocator gives it.
  Buffer allocate_output(int64_t bytes) { return device_->allocate(bytes, nullptr); }
  void synchronize();
  void finish();
  Stats stats();
  bool flag_heard();
  const Buffer& status() const { return window_manager_.status(); }
  void abandon();

  void exclude(const std::vector<int>& ranks);
  void include(const std::vector<int>& ranks);
  std::vector<int> excluded();
  void release();
  void resume();
  StepCounter& step() { return step_; }

  // For ranks that each keep a mask of their own, and do not change it together. They need `auto_exclude`.

  /// Local. A regrouping excludes a rank at once if all who remain mask it, and lets one back in if none
  /// does. A rank that fails is masked.
  void set_masked(const std::vector<int>& ranks);
  std::vector<int> masked();
  /// Regroups now. The others join when their next call would wait for this rank, and raise a `PeerError`
  /// with no ranks. One that does not come within the timeout is excluded.
  void apply_masks();
  /// From now on, low-latency calls within one node go on without a silent rank, and set its entry in
  /// `flags`, which is device memory and outlives them. Null ends this for later calls, which fail while any
  /// rank is skipped.
  void skip_silent_ranks(bool* flags);
  /// Those skipped since the last regrouping, with this rank if the others skip it. Between calls.
  std::vector<int> skipped();
  /// Whether this rank is out because it could not reach the others, and not because they excluded it.
  bool in_minority() const { return in_minority_; }
  /// In any thread: whether a peer that has failed is waiting for this rank to regroup.
  bool awaited() { return fault_manager_.awaited(); }
  /// The number of the next call on the device, which counts those of graphs too. Waits for the queued calls.
  uint64_t next_epoch();
  bool captured() const { return device_->captured(); }

  int64_t window_bytes() const { return window_manager_.held_bytes(); }
  int num_sms() const { return window_manager_.connection().num_sms; }
  const Device::Connection& connection() const { return window_manager_.connection(); }
  std::vector<int> nodes() const;
  /// Null within one node.
  NetworkContext* net_context() const { return window_manager_.net_context(); }

 private:
  struct Dispatching;

  enum class Lifecycle {
    kOpen,
    kReleased,
    kExcluded,   ///< This rank is.
    kNoWindows,  ///< Between the old windows and the new.
  };

  /// What the program is doing when it hears of an error. A send half counts as a dispatch once it has run.
  enum class Moment { kDispatch, kCombine, kSynchronize, kClose };

  /// The exchange's lock. `Config::on_wait` may run a signal handler, which must not wait for it.
  class Lock {
   public:
    explicit Lock(Impl& exchange);
    Lock(const Lock&) = delete;
    ~Lock();

   private:
    Impl& exchange_;
  };

  /// Collective. Checks the arguments and what all ranks must have in common, and returns the device.
  std::unique_ptr<Device> agree_on_config(const Group& group, const MakeDevice& make_device);

  /// A call between its halves.
  struct Sent {
    uint64_t call = 0;
    uint64_t capture = 0;
    std::function<Dispatched(Stream)> receive;
  };

  /// Rejects a call that cannot start now.
  Halves next_halves(bool split, int sms, Stream stream);
  /// Of the call that has just been sent; returns its number.
  uint64_t remember(Stream stream, std::function<Dispatched(Stream)> receive);
  Dispatched receive(uint64_t exchange, uint64_t call, Moment moment, Stream stream);
  /// Makes the stream wait until the node is done with this rank's calls so far.
  void wait_for_peers(Stream stream);
  /// If the window dies with this rank, and its last receive half did not wait for the readers.
  void outlast_readers();
  const Route::Plan& plan_of(const Route& route) const;

  void prepare(Dispatching& work, bool split);
  uint64_t sign(const Dispatching& work, uint64_t route);
  void copy_counts(Dispatching& work);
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
  /// With `auto_exclude` they do so first, unless `stream` is being captured or the exchange is closing.
  void check_failure(Moment moment, Stream stream = nullptr);
  void note_failure(Moment moment);
  /// Also throws, once, for a mistake that a call without a host wait met: a bad id, or too many rows.
  void check_earlier_calls(Moment moment, Stream stream = nullptr);
  void check_combines(const char* sequel, bool dispatches_too);
  /// Ends a call or a half. On a synchronous device it raises what went wrong in it.
  void end_call(Moment moment);
  void poll_caller();
  void rethrow_interruption();

  RankSet check_ranks(const std::vector<int>& ranks) const;
  void require_regrouping(const char* what) const;
  void check_open() const;
  /// This rank is among `ranks`.
  void leave(const RankSet& ranks);
  void leave_out(const RankSet& ranks);
  void stop(Lifecycle lifecycle);
  /// See `Membership::convene`.
  void regroup(std::optional<RankSet> excluded, bool keeps_routes, bool prompt = false);
  /// Of the ranks that are excluded, those that this rank wants to stay so.
  RankSet kept_out() const { return masked_ ? excluded_ & *masked_ : excluded_; }
  void open(const Group& group);

  const ForkGuard fork_guard_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  const uint64_t id_;
  Config config_;
  Settings settings_;
  std::unique_ptr<Device> device_;
  WindowManager window_manager_;
  const Node& node_ = window_manager_.node();
  CallSignatures signatures_;
  FaultManager fault_manager_;  ///< Its thread uses all of the above.

  Lifecycle lifecycle_ = Lifecycle::kNoWindows;
  RankSet excluded_;
  RankSet unwanted_;               ///< Named in an `exclude` that has not succeeded yet.
  std::optional<RankSet> masked_;  ///< Once `set_masked` has been called.
  bool in_minority_ = false;
  StepCounter step_;
  uint64_t route_generation_ = 0;  ///< Counts the times that routes became void.
  std::exception_ptr interruption_;
  uint64_t calls_ = 0;  ///< Started by the host. The device counts replays too.
  std::array<Sent, kSlots> sent_;
  bool split_call_unawaited_ = false;
  Stats stats_;
  std::array<int64_t, 2> room_{};  ///< A guess at the rows of the next dispatch, by rank and by expert.
  uint32_t attempts_ = 0;          ///< At a new dispatch, rejected ones too.
  uint64_t routes_ = 0;
  int32_t max_local_experts_ = 0;
  uint64_t bad_calls_seen_ = 0;
  int64_t uncombined_ = 0;  ///< Dispatches since the last combine.
  bool skips_ = false;
  bool has_left_ = false;  ///< By naming itself in `exclude`, since the last regrouping.
  bool failure_thrown_ = false;
  bool mid_call_ = false;  ///< Left set if a call ends after its first step and before its last.
};

}  // namespace ferry
