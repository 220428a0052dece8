// The thread that posts a rank's writes, and tells its warps what has arrived.
//
// A graph replay cannot wake it, so it polls, further apart the longer it has been idle. Its only call
// to the device is `ProxyOptions::flush`, which must not wait for a kernel.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "common/calls.hpp"
#include "net/proxy/channel.hpp"

namespace ferry {

/// What a proxy needs from the rank's device.
struct ProxyOptions {
  std::chrono::microseconds spin{0};       ///< How long it polls without a pause after any work.
  std::chrono::microseconds max_sleep{0};  ///< Under a second.
  std::function<void()> flush = [] {};     ///< Makes what the NICs wrote visible to the node's warps.
  std::function<void()> wake = [] {};      ///< After a change to the FIFO.
  std::vector<int> cpus{};                 ///< To run on; empty for any.
};

class Proxy {
 public:
  struct Totals {
    int64_t bytes = 0;
    int64_t data_writes = 0;
  };

  /// The ranks are the group's. `report` is where this rank's warps tell of a failure, and hear of one.
  Proxy(int rank, int ranks, Links links, NetBufferLayout layout, ProxyFifo& fifo, Report& report,
        ProxyOptions options);
  Proxy(const Proxy&) = delete;
  /// Gives the last credits and notices a moment to leave.
  ~Proxy();

  /// Waits until a write has gone each way on every path, so that a broken one is found at set-up.
  void await_handshakes(double timeout_seconds) const;

  Totals totals() const { return {bytes_.load(), data_writes_.load()}; }
  /// What the transport said, after a `Failure::kNetwork` of this rank.
  std::string cause() const;

 private:
  using Clock = std::chrono::steady_clock;

  /// A write that failed, though its message may yet be credited.
  struct FailedWrite {
    int channel;
    uint64_t message;
    Clock::time_point since;
    std::string cause;
  };

  void run(const std::stop_token& stop);
  void serve(const std::stop_token& stop);
  bool writing() const;
  bool step();
  bool take_commands();
  bool post_writes();
  bool poll(int rail);
  void on_arrival(Tag tag);
  void on_failure(Tag cookie, const Rail& rail);
  void touch(int channel);
  void publish();
  void watch_failures();
  void raise(Failure failure, int reporter, int suspect, const std::string& cause = {});

  const int rank_;
  const int ranks_;
  ProxyFifo& fifo_;
  Report& report_;
  const ProxyOptions options_;
  Rails rails_;
  std::vector<Channel> channels_;

  uint64_t commands_ = 0;
  std::vector<int> in_flight_;  ///< By rail.
  std::vector<int> touched_;    ///< Channels that may have writes queued, or news.
  std::vector<char> is_touched_;
  bool needs_flush_ = false;
  bool error_word_passed_on_ = false;
  std::vector<FailedWrite> failed_writes_;

  std::vector<std::atomic<bool>> connected_;  ///< By channel.
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> data_writes_ = 0;
  mutable std::mutex mutex_;
  std::string cause_;
  std::jthread thread_;
};

}  // namespace ferry
