// The proxy thread. During a call it takes the kernels' commands from a FIFO in host memory, posts the writes
// to the NICs, and tells the kernels what has arrived and what has been delivered.
//
// A graph replay cannot wake it, so it polls, at longer intervals the longer it has been idle. Its only call
// to the device is `ProxyOptions::flush`, which must not wait for a kernel.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "common/calls.hpp"
#include "net/proxy/fetcher.hpp"

namespace ferry {

/// What a proxy needs from the rank's device.
struct ProxyOptions {
  std::chrono::microseconds spin{0};       ///< How long it polls without a pause after any work.
  std::chrono::microseconds max_sleep{0};  ///< It must be under a second.
  std::function<void()> flush = [] {};     ///< Makes what the NICs wrote visible to the node's warps.
  std::function<void()> wake = [] {};      ///< Runs after a change to the FIFO's counters.
  std::vector<int> cpus{};                 ///< The CPUs to run on, or empty for any.
  /// The thread holds the result for as long as it runs. See `Device::network_scope`.
  std::function<std::shared_ptr<void>()> scope = [] { return nullptr; };
};

class Proxy {
 public:
  /// `rank` and `ranks` refer to the whole group. Through `report` this rank's warps report a failure, and
  /// learn of one. It needs a `fetcher` if packets are kept.
  Proxy(int rank, int ranks, Links links, NetBufferLayout layout, ProxyFifo& fifo, Report& report,
        ProxyOptions options, std::unique_ptr<Fetcher> fetcher = nullptr);
  Proxy(const Proxy&) = delete;
  /// Gives the last credits and error words a moment to leave.
  ~Proxy();

  /// Waits until a write has gone each way on every path, so that a broken one is found at set-up.
  void await_handshakes(double timeout_seconds) const;

  int64_t bytes_sent() const { return bytes_; }
  int64_t data_writes() const { return data_writes_; }
  /// The transport's error text, after a `Failure::kNetwork` of this rank.
  std::string cause() const;

 private:
  using Clock = std::chrono::steady_clock;

  /// A write that failed. It is not an error yet, because a credit may still show that its message arrived.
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
  bool post(int rail, const Write& write);
  bool serve_fetcher();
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
  std::unique_ptr<Fetcher> fetcher_;

  uint64_t commands_ = 0;
  std::vector<int> in_flight_;  ///< Indexed by rail.
  std::vector<int> touched_;    ///< The channels that may have queued writes or new counts.
  std::vector<char> is_touched_;
  bool needs_flush_ = false;
  bool error_word_passed_on_ = false;
  std::vector<FailedWrite> failed_writes_;

  std::vector<std::atomic<bool>> connected_;  ///< Indexed by channel.
  std::atomic<int> unconnected_;              ///< See `Fetcher::unconnected`.
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> data_writes_ = 0;
  mutable std::mutex mutex_;
  std::string cause_;
  std::jthread thread_;
};

}  // namespace ferry
