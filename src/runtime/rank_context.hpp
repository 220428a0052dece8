// What the parts of an exchange share on one rank. Its constructor is the collective set-up.
#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "fault/call_signatures.hpp"
#include "fault/fault_manager.hpp"
#include "fault/step_counter.hpp"
#include "runtime/routes.hpp"
#include "runtime/window_manager.hpp"

namespace ferry {

/// It may also change the settings, for this rank alone.
using MakeDevice = std::function<std::unique_ptr<Device>(Settings&)>;
MakeDevice device_named(const std::string& name);

inline constexpr const char* kWhyGrowthRefusesJoins =
    "with grow the ranks open larger windows through their group, which a new process is not in; size the "
    "exchange for its largest shape instead";

enum class Lifecycle {
  kOpen,
  kReleased,
  kExcluded,   ///< This rank is excluded.
  kNoWindows,  ///< The old windows are closed, and the new ones are not yet open.
};

/// Lets host threads take turns on an exchange. It throws where waiting would never end: in a forked child,
/// and in a signal handler that `Config::on_wait` runs while its thread holds the lock.
class CallLock {
 public:
  void lock() {
    if (forked()) {
      throw Error("this process was forked from the exchange's; call it there, or make a new one here");
    }
    if (holder_ == std::this_thread::get_id()) {
      throw Error(
          "the exchange was called from within its own call, as by a signal handler; raise an exception "
          "there");
    }
    mutex_.lock();
    holder_ = std::this_thread::get_id();
  }

  void unlock() {
    holder_ = std::thread::id();
    mutex_.unlock();
  }

  bool held() const { return holder_ != std::thread::id(); }
  bool forked() const { return fork_guard_.inherited(); }

 private:
  const ForkGuard fork_guard_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

struct RankContext {
  RankContext(const Group& group, Config wanted, const MakeDevice& make_device, FindProviders find);
  /// For a new process: prepares, and then shows the ticket. `wanted` is its config with this process's
  /// options.
  RankContext(const Ticket& ticket, Config wanted, const MakeDevice& make_device, FindProviders find);

  /// Collective over the ranks that are not `excluded`.
  void open_windows(const Group& group, const RankSet& excluded);
  /// Throws unless calls can be made.
  void check_open() const;
  Report& report() const { return device->report(); }

  CallLock lock;
  const uint64_t id;  ///< It tells this exchange's routes and pending calls from another's.
  const int rank;
  const int ranks;
  Config config;
  Settings settings;
  FindProviders find_providers;
  std::unique_ptr<Device> device;
  /// From the smallest to the largest. There are several only after growth: see window_growth.hpp.
  std::list<WindowManager> windows;
  std::mutex windows_mutex;  ///< Growth holds it too, so that a reader of `windows` needs only this.
  std::atomic<WindowManager*> current_windows;  ///< Those of the latest call.
  Routes routes{id};
  CallSignatures signatures;
  StepCounter step;
  std::string remedy;  ///< See `Exchange::set_remedy`.
  Stats stats;  ///< What the host has counted, and what the warps counted in windows that are now closed.
  Lifecycle lifecycle = Lifecycle::kNoWindows;
  bool is_new = false;         ///< Whether this process came with a ticket, and has yet to open windows.
  FaultManager fault_manager;  ///< It comes last, because its thread uses all of the above.
};

}  // namespace ferry
