// Finds data races with vector clocks. Each word of memory remembers its recent accesses, and a new access
// that conflicts with one of them must come after it by the clock of its agent. checked_warp.hpp says what
// moves those clocks.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/node.hpp"

namespace ferry::test {

/// The bulk copy engine runs beside its warp, so its loads and its stores each have a time of their own. No
/// access has the last two engines. Their times cover only the warp's loads, and only its discards.
enum class Engine : uint8_t { kWarp, kBulkLoads, kBulkStores, kWarpLoads, kDiscards };

/// For each engine of each agent, the time up to which its accesses come before the clock's owner.
class Clock {
 public:
  static constexpr int kRanks = 4;
  static constexpr int kAgentsPerRank = 13;

  uint32_t& at(int agent, Engine engine) { return times_[agent * kEngines + static_cast<int>(engine)]; }
  uint32_t at(int agent, Engine engine) const { return times_[agent * kEngines + static_cast<int>(engine)]; }
  void join(const Clock& other);
  /// The same clock, but that no store comes before its owner, except maybe discards.
  Clock only_loads(bool with_discards) const;

 private:
  static constexpr int kEngines = 5;
  std::array<uint32_t, size_t{kRanks} * kAgentsPerRank * kEngines> times_{};
};

struct Agent {
  static constexpr int kMaxWarps = 9;
  /// The indices after those of the warps.
  enum Other { kHost = kMaxWarps, kExperts, kReportReader, kNic };
  static_assert(kNic + 1 == Clock::kAgentsPerRank);

  int rank = 0;   ///< In the group.
  int index = 0;  ///< Within the rank.
  Clock clock{};

  int id() const { return rank * Clock::kAgentsPerRank + index; }
  /// Puts the engine's accesses so far before all that the agent does next, in any lane.
  void tick(Engine engine = Engine::kWarp) { ++clock.at(id(), engine); }
};

enum class AccessKind : uint8_t {
  kRead,
  kWrite,
  // The next three conflict only with plain accesses.
  kAtomicRead,
  kAtomicUpdate,
  kAtomicAnyWrite,  ///< A store that may land in any order, such as one of the value that is there.
  /// A store of a new value. It must also follow the store before it, or the two could land in either order.
  kAtomicWrite,
  /// An atomic read that found its call's tag. The next store must follow it, or the data could be gone.
  kTaggedRead,
};

inline bool writes(AccessKind kind) {
  return kind != AccessKind::kRead && kind != AccessKind::kAtomicRead && kind != AccessKind::kTaggedRead;
}

struct Access {
  AccessKind kind;
  const void* code;  ///< The instruction after the one that made it.
  uint8_t lane = 0;
  Engine engine = Engine::kWarp;
  bool discards = false;  ///< A write that only drops a line from the GPU's own cache.
};

/// What the readers of a flag can acquire.
struct Released {
  Clock system;
  Clock gpu;  ///< More, for the warps of `rank`.
  int rank = 0;
  int round_trips = 0;  ///< See `Cost`.
};

class ShadowMemory {
 public:
  void add_rank(const Node& node);
  std::byte* window_of(int rank) const { return ranks_.at(rank).window; }
  /// The rank whose window holds the address, or -1.
  int owner_of(const void* address) const;

  void access(const Agent& agent, const void* address, size_t bytes, Access access);
  std::shared_ptr<const Released>& released_at(int rank, const void* flag);

  // Memory outside the windows belongs to one rank, so it has a history only within a kernel.
  void forget(int rank, const void* address, size_t bytes);
  void forget_kernel(int rank) { ranks_[rank].outside.clear(); }

  /// One line for each pair of instructions.
  std::vector<std::string> races() const;

 private:
  struct Record : Access {
    uint32_t time;
    uint8_t agent;
    uint8_t bytes;  ///< A bit for each byte of the word.
    /// Whether it is its agent's first atomic read of the word's value. Later polls do not replace it.
    bool first_look = false;
  };
  struct Word {
    std::vector<Record> records;
    std::shared_ptr<const Released> released;
  };
  struct Race {
    Record earlier;
    Record later;
    std::string where;
  };
  static constexpr uintptr_t kPageWords = 64;
  using Pages = std::unordered_map<uintptr_t, std::array<Word, kPageWords>>;
  struct RankMemory {
    std::byte* window = nullptr;
    uintptr_t window_bytes = 0;
    WindowLayout layout;
    Pages outside;  ///< Of the windows.
  };

  Word& word_at(int rank, uintptr_t address);
  void add(Word& word, const Clock& clock, Record record, uintptr_t address);
  void report(const Record& earlier, const Record& later, uintptr_t address);
  int owner_of(uintptr_t address) const;

  std::array<RankMemory, Clock::kRanks> ranks_;
  Pages windows_;
  std::vector<Race> races_;
};

/// Is told of the plain accesses of a thread: see instrumentation.cpp.
class Observer {
 public:
  virtual void on_access(const void* address, size_t bytes, AccessKind kind, const void* code) = 0;
  virtual void on_allocation(const void* address, size_t bytes) = 0;

  /// Sets the observer of this thread for as long as it lives.
  class Scope {
   public:
    explicit Scope(Observer* observer);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    Observer* before_;
  };

 protected:
  ~Observer() = default;
};

/// Tells this thread's observer of an access by code that is not instrumented.
void observe(const void* address, size_t bytes, AccessKind kind);

}  // namespace ferry::test
