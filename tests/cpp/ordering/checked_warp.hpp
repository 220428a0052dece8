// A simulated warp that orders memory only as `CudaWarp` does, and counts what a link makes slow.
// Its lanes are coroutines, which checked_node.hpp runs one collective call at a time.
//
// - A lane's accesses are in order. Those of two lanes are ordered by `sync`, `release`, `acquire` and
//   `sync_block`, but not by a ballot or a shuffle.
// - Flags are relaxed. `signal` passes on what came before the warp's last `release`, and `acquire` takes
//   what the flags passed on that the warp has loaded. `release_loads` and `release_earlier_kernels` add only
//   what they name.
// - `arrive` releases and acquires through its counter, but only for the warps of one rank.
//   `arrive_after_loads` passes on and takes only loads, and leaves the rest to an `acquire`.
// - `load_atomic` orders nothing.
// - The accesses of the bulk copy engine come before nothing until `flush_bulk`.
// - Across nodes the warp posts its own writes. The NIC reads only what the warp has released. Its write
// comes
//   before the peer's `acquire` that follows `has_reached`, and its read before the sender's `flush`.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "backend/cpu/host_memory.hpp"
#include "common/packet.hpp"
#include "common/wire.hpp"
#include "ordering/happens_before.hpp"
#include "support/coroutine.hpp"

namespace ferry::test {

/// A line of source that calls a fence.
struct Site {
  std::string_view file;
  int line = 0;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE());
  bool operator==(const Site&) const = default;
  bool operator<(const Site& other) const {
    return line != other.line ? line < other.line : file < other.file;
  }
};

/// What one call costs one rank. Stores to a peer are free, since nothing waits for them.
struct Cost {
  /// The longest chain of reads of peers' windows. The checker follows no values, so it takes a read to
  /// depend on all earlier ones of its lane, on those of its warp before a collective call, and on those of
  /// other warps before a block barrier or an `arrive`. There are two exceptions:
  /// - A read of an address that the warp has just read is a poll, and adds nothing.
  /// - A scatter or a sum of rows is one read, which leaves together with the reads since the last collective
  ///   call. Nothing depends on rows, so it ends the warp's own chain.
  /// The chains of a call's kernels add up.
  int round_trips = 0;
  int remote_polls = 0;  ///< The words of peers' windows that were read as flags or tags, however often.
  int releases = 0;      ///< Of all warps.
  int acquires = 0;      ///< The most of one warp, added up over the kernels.
};

/// What the warps of all ranks share.
struct Checker {
  struct SignalWord {
    uint64_t count = 0;
    std::shared_ptr<const Released> released;
  };

  ShadowMemory memory;
  std::array<Clock, Clock::kRanks> nic_times;  ///< Each holds only the times of that rank's NIC.
  std::array<std::map<int32_t, SignalWord>, Clock::kRanks> signals;
  std::optional<Site> removed;  ///< This fence does nothing but its warp barrier.
  std::set<Site> reached;
  int64_t now_ns = 0;
};

/// What the warps of one launch share.
struct Kernel {
  const Node* node = nullptr;
  uint64_t epoch = 0;
  int num_blocks = 1;
  int warps_per_block = 1;
  std::function<void(class CheckedWarp&)> body{};
  std::vector<std::byte> scratch{};
  Cost cost{};
  std::set<const void*> polled{};
};

class CheckedWarp final : public HostMemory, public Observer {
 public:
  static constexpr int kLanes = 32;
  static constexpr uint32_t kPollsPerCheck = 4;
  static constexpr uint32_t kFastPathPolls = 32;

  // For the scheduler.

  enum class Status { kRuns, kIdles, kAtBarrier, kEnded };

  CheckedWarp(Checker& checker, int rank, int index);
  /// `before` is what comes before the kernel.
  void start(Kernel& kernel, const Clock& before);
  /// Runs all lanes through their next collective call.
  Status step();
  Status status() const { return status_; }
  /// Lets a block's warps go on if all are at its barrier.
  static void open_barrier(std::span<const std::unique_ptr<CheckedWarp>> block);
  const Clock& clock() const { return agent_.clock; }

  // See kernels/primitives/warp.hpp.

  int lane() const { return lane_; }
  int warp_in_block() const { return agent_.index % warps_per_block_; }
  int warps_per_block() const { return warps_per_block_; }
  int block_index() const { return agent_.index / warps_per_block_; }
  int num_blocks() const { return num_blocks_; }
  int index() const;
  int num_warps() const;
  bool use_blocks(int num_blocks);
  std::byte* scratch() const;
  /// Launches of three blocks have too little for the fast path of planning.
  int32_t scratch_bytes() const { return num_blocks_ != 3 ? kScratchBytes : 0; }

  bool sync_block(bool bit);
  void sync();
  void release(Site site = Site::here());
  void release_loads(Site site = Site::here());
  void release_earlier_kernels(Site site = Site::here());
  void acquire(Site site = Site::here());
  uint32_t ballot(bool bit);
  uint32_t match(int32_t key);
  template <class T>
  T shuffle(T value, int from) {
    static_assert(sizeof value <= sizeof(Value));
    shuffle(&value, sizeof value, from);
    return value;
  }

  uint64_t load_flag(const uint64_t* flag);
  int32_t load_flag(const int32_t* flag);
  CallHeader load_flag(const CallHeader* flag);
  void signal(uint64_t* flag, uint64_t value);
  Tagged load_atomic(const Tagged* unit);
  DirectRows load_atomic(const DirectRows* rows);
  void store_atomic(DirectRows* to, const DirectRows& rows);
  void store_atomic(Tagged* to, const Tagged& unit);
  void store_atomic(CallHeader* to, const CallHeader& header);
  uint64_t arrive(uint64_t* counter, uint64_t amount, Site site = Site::here());
  uint64_t arrive_after_loads(uint64_t* counter, uint64_t amount, Site site = Site::here());
  int32_t add(int32_t* word, int32_t amount);
  uint64_t add(uint64_t* word, uint64_t amount);
  uint32_t set_bits(uint32_t* word, uint32_t bits);
  uint64_t swap(uint64_t* word, uint64_t value);
  bool claim(uint64_t* word);

  // See kernels/internode/gpu_endpoint.hpp.
  void put(const void* port, const PutDescriptor& put);
  void advance(const void* port, int32_t rank, Signal signal);
  bool has_reached(const void* port, Signal signal);
  uint64_t flush(const void* port, const Backlog& backlog);

  // A fast path moves rows itself.
  template <class T>
  T load_once(const T* unit) {
    begin_rows(false);
    const T value = *unit;
    end_rows();
    return value;
  }
  Vector load_last(const Vector* unit) { return load_once(unit); }
  void discard_line(const void* line);

  static void wake_peers() {}
  int64_t now_ns() const;
  void idle(uint32_t polls);
  void fill(std::byte* to, uint8_t byte, int64_t bytes);
  void copy(void* to, const void* from, int64_t bytes);

  // For a `Scatter` and a `Reducer`.

  /// The lane's accesses between these two are those of a scatter or a sum.
  void begin_rows(bool bulk);
  void end_rows();
  /// Collective. Waits for the engine's loads, and with `stores` for those too.
  void flush_bulk(bool stores, Site site = Site::here());

  void on_access(const void* address, size_t bytes, AccessKind kind, const void* code) override;
  void on_allocation(const void* address, size_t bytes) override;

 private:
  // Those up to `kAcquire` order the lanes.
  enum class Call {
    kSync,
    kSyncBlock,
    kRelease,
    kReleaseLoads,
    kAcquire,
    kReleaseEarlier,
    kFlushLoads,
    kFlushAll,
    kVote,
    kShuffle,
    kExit
  };
  using Value = std::array<std::byte, 32>;
  using ReleasedPointer = std::shared_ptr<const Released>;

  struct Lane {
    Coroutine coroutine;
    Call call = Call::kExit;
    int active_blocks = 0;
    bool bulk = false;
    // Lengths of chains of remote reads.
    int awaited = 0;  ///< At the last collective call.
    int issued = 0;
    int before_rows = -1;  ///< Within a scatter or a sum: `awaited` at its start.
  };

  static void run_lane(void* self);
  void post(Call call, const void* value = nullptr, size_t bytes = 0);
  void shuffle(void* value, size_t bytes, int from);
  void finish_call(Call call);
  void order_lanes();
  void pass_on(uint64_t* counter, const Clock& clock, Clock& taken);
  bool keeps(Site site);
  void count_remote_read(const void* address, AccessKind kind);
  void observe_flag(const void* flag, size_t bytes, const void* code);
  void store_flag(void* flag, const void* value, size_t bytes, const void* code);
  void update(const void* word, size_t bytes, const void* code);
  void take(const Released& released, Clock& into);
  void read_report(const uint64_t* flag);

  Checker& checker_;
  Agent agent_;
  Kernel* kernel_ = nullptr;
  int num_blocks_ = 1;
  int warps_per_block_ = 1;
  Status status_ = Status::kEnded;
  int lane_ = 0;
  Site site_;  ///< Of the collective call that the lanes are in.
  std::array<std::array<Value, kLanes>, 2> values_{};
  int round_ = 0;  ///< Which of `values_` the lanes post to.
  bool all_in_block_ = false;

  Clock before_kernel_;
  ReleasedPointer released_;     ///< By the last `release`.
  ReleasedPointer last_loaded_;  ///< It is part of `loaded_` already.
  Clock loaded_;                 ///< For the next `acquire`.
  Clock arrived_;                ///< What one lane's `arrive` has acquired, for the next warp barrier.
  int acquires_ = 0;
  int inherited_ = 0;  ///< The longest chain of remote reads among the warps that this one has waited for.
  std::set<const void*> just_read_;

  std::array<Lane, kLanes> lanes_;
};

}  // namespace ferry::test
