#include "ordering/happens_before.hpp"

#include <dlfcn.h>

#include <algorithm>

#include "common/text.hpp"

namespace ferry::test {
namespace {

constexpr uint8_t kSeveralLanes = 0xff;

bool conflict(AccessKind earlier, AccessKind later) {
  if (earlier <= AccessKind::kWrite || later <= AccessKind::kWrite) return writes(earlier) || writes(later);
  return later == AccessKind::kAtomicWrite && earlier >= AccessKind::kAtomicWrite;
}

}  // namespace

void Clock::join(const Clock& other) {
  for (size_t i = 0; i < times_.size(); ++i) times_[i] = max(times_[i], other.times_[i]);
}

Clock Clock::only_loads(bool with_discards) const {
  Clock loads;
  for (int agent = 0; agent < kRanks * kAgentsPerRank; ++agent) {
    loads.at(agent, Engine::kWarpLoads) = max(at(agent, Engine::kWarp), at(agent, Engine::kWarpLoads));
    if (with_discards) loads.at(agent, Engine::kDiscards) = at(agent, Engine::kWarp);
    loads.at(agent, Engine::kBulkLoads) = at(agent, Engine::kBulkLoads);
  }
  return loads;
}

void ShadowMemory::add_rank(const Node& node) {
  ranks_.at(node.group_rank) = {
      node.windows[node.rank], static_cast<uintptr_t>(node.layout.total_bytes()), node.layout, {}};
}

int ShadowMemory::owner_of(const void* address) const {
  return owner_of(reinterpret_cast<uintptr_t>(address));
}

int ShadowMemory::owner_of(uintptr_t address) const {
  for (int rank = 0; rank < Clock::kRanks; ++rank) {
    if (address - reinterpret_cast<uintptr_t>(ranks_[rank].window) < ranks_[rank].window_bytes) return rank;
  }
  return -1;
}

ShadowMemory::Word& ShadowMemory::word_at(int rank, uintptr_t address) {
  return (owner_of(address) >= 0 ? windows_
                                 : ranks_[rank].outside)[address / 8 / kPageWords][address / 8 % kPageWords];
}

std::shared_ptr<const Released>& ShadowMemory::released_at(int rank, const void* flag) {
  return word_at(rank, reinterpret_cast<uintptr_t>(flag)).released;
}

void ShadowMemory::forget(int rank, const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t at = begin; at < begin + bytes; at += 8) word_at(rank, at) = {};
}

void ShadowMemory::access(const Agent& agent, const void* address, size_t bytes, Access access) {
  Record record{access, agent.clock.at(agent.id(), access.engine) + 1, static_cast<uint8_t>(agent.id()), 0};
  const uintptr_t end = reinterpret_cast<uintptr_t>(address) + bytes;
  for (auto at = reinterpret_cast<uintptr_t>(address); at < end; at = at / 8 * 8 + 8) {
    record.bytes = static_cast<uint8_t>(((1U << min<uintptr_t>(end - at, 8)) - 1) << at % 8);
    add(word_at(agent.rank, at), agent.clock, record, at);
  }
}

void ShadowMemory::add(Word& word, const Clock& clock, Record record, uintptr_t address) {
  if (record.kind == AccessKind::kWrite) word.released = nullptr;
  const auto precedes = [&, lane = record.lane](const Record& earlier) {
    const bool loads = earlier.engine == Engine::kWarp &&
                       (!writes(earlier.kind) || earlier.kind == AccessKind::kAtomicUpdate);
    return earlier.time <= clock.at(earlier.agent, earlier.engine) ||
           (loads && earlier.time <= clock.at(earlier.agent, Engine::kWarpLoads)) ||
           (earlier.discards && earlier.time <= clock.at(earlier.agent, Engine::kDiscards)) ||
           (earlier.agent == record.agent && earlier.lane == lane);
  };
  // Whatever follows an atomic read also follows the atomic writes to those bytes before it, with no fence.
  uint8_t seen = 0;
  for (size_t i = word.records.size(); i-- > 0;) {
    const Record& earlier = word.records[i];
    const bool atomic = earlier.kind > AccessKind::kWrite;
    const int bytes = earlier.bytes & record.bytes & (atomic && writes(earlier.kind) ? ~seen : ~0);
    if (bytes == 0) continue;
    if (!precedes(earlier)) {
      // Lanes may write one address in one instruction, and then one of them wins.
      const bool together = earlier.agent == record.agent && earlier.code == record.code &&
                            earlier.engine == Engine::kWarp && earlier.kind == record.kind;
      if (conflict(earlier.kind, record.kind) && !together) report(earlier, record, address);
    } else if (atomic && (!writes(earlier.kind) || earlier.kind == AccessKind::kAtomicUpdate)) {
      seen |= earlier.bytes;
    }
  }
  record.first_look = record.kind == AccessKind::kAtomicRead;
  for (Record& earlier : word.records) {
    if (writes(record.kind)) earlier.first_look = false;
    if (earlier.first_look && earlier.agent == record.agent) record.first_look = false;
  }
  // What races with an access that is dropped here also races with the new one.
  std::erase_if(word.records, [&](const Record& earlier) {
    if ((earlier.bytes & ~record.bytes) != 0) return false;
    if (record.kind == AccessKind::kWrite) return true;
    if (earlier.kind != record.kind || earlier.first_look) return false;
    if (record.kind == AccessKind::kAtomicWrite || precedes(earlier)) return true;
    if (earlier.agent != record.agent || earlier.engine != record.engine) return false;
    record.lane = kSeveralLanes;
    return true;
  });
  word.records.push_back(record);
}

void ShadowMemory::report(const Record& earlier, const Record& later, uintptr_t address) {
  for (const Race& race : races_) {
    if (race.earlier.code == earlier.code && race.later.code == later.code) return;
  }
  std::string where = "outside the windows";
  if (const int owner = owner_of(address); owner >= 0) {
    const auto offset = static_cast<int64_t>(address - reinterpret_cast<uintptr_t>(window_of(owner)));
    const WindowLayout& layout = ranks_[owner].layout;
    int slot = -1;
    while (slot + 1 < kSlots && offset >= layout.slot_offset(slot + 1)) ++slot;
    where = slot < 0 || offset >= layout.net_region_offset()
                ? concat("at byte ", offset, " of rank ", owner, "'s window")
                : concat("at byte ", offset - layout.slot_offset(slot), " of rank ", owner, "'s slot ", slot);
  }
  races_.push_back({earlier, later, where});
}

std::vector<std::string> ShadowMemory::races() const {
  constexpr std::array kKinds{"read",         "write",        "atomic read", "atomic update",
                              "atomic write", "atomic write", "tagged read"};
  const auto describe = [&](const Record& record) {
    return concat(record.engine != Engine::kWarp ? "bulk " : "", kKinds.at(static_cast<size_t>(record.kind)),
                  " by rank ", record.agent / Clock::kAgentsPerRank, ", agent ",
                  record.agent % Clock::kAgentsPerRank);
  };
  Dl_info program{};
  const auto in_file = [&](const void* code) {
    dladdr(code, &program);
    return concat(std::hex, static_cast<const char*>(code) - static_cast<const char*>(program.dli_fbase) - 1);
  };
  std::vector<std::string> lines;
  for (const Race& race : races_) {
    const std::string code = concat(in_file(race.earlier.code), " ", in_file(race.later.code));
    lines.push_back(concat("nothing orders the ", describe(race.earlier), " before the ",
                           describe(race.later), ", ", race.where, ": addr2line -ie ", program.dli_fname, " ",
                           code));
  }
  return lines;
}

}  // namespace ferry::test
