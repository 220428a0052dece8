// What the parts of an exchange share on one rank. Its constructor is the collective set-up.
#pragma once

#include <list>

#include "fault/call_signatures.hpp"
#include "fault/fault_manager.hpp"
#include "fault/step_counter.hpp"
#include "runtime/call_lock.hpp"
#include "runtime/window_manager.hpp"

namespace ferry {

/// It may also change the settings, for this rank alone.
using MakeDevice = std::function<std::unique_ptr<Device>(Settings&)>;
MakeDevice device_named(const std::string& name);

enum class Lifecycle {
  kOpen,
  kReleased,
  kExcluded,   ///< This rank is excluded.
  kNoWindows,  ///< The old windows are closed, and the new ones are not yet open.
};

struct RankContext {
  RankContext(const Group& group, Config wanted, const MakeDevice& make_device,
              const FindProviders& find_providers);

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
  std::unique_ptr<Device> device;
  /// From the smallest to the largest. There are several only after growth: see window_growth.hpp.
  std::list<WindowManager> windows;
  std::mutex windows_mutex;  ///< Growth holds it too, so that a reader of `windows` needs only this.
  std::atomic<WindowManager*> current_windows;  ///< Those of the latest call.
  CallSignatures signatures;
  StepCounter step;
  Stats stats;  ///< What the host has counted, and what the warps counted in windows that are now closed.
  Lifecycle lifecycle = Lifecycle::kNoWindows;
  FaultManager fault_manager;  ///< It comes last, because its thread uses all of the above.
};

}  // namespace ferry
