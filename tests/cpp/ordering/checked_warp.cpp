#include "ordering/checked_warp.hpp"

#include <cstdio>
#include <cstring>
#include <utility>

#include "common/packet.hpp"

// A race is reported with the kernel's instruction, and not with one in this file.
#define FERRY_CALLER __builtin_return_address(0)

namespace ferry::test {

Site Site::here(const char* file, int line) { return {file, line}; }

// Scheduling.

CheckedWarp::CheckedWarp(Checker& checker, int rank, int index) : checker_(checker), agent_{rank, index} {}

void CheckedWarp::start(Kernel& kernel, const Clock& before) {
  kernel_ = &kernel;
  num_blocks_ = kernel.num_blocks;
  warps_per_block_ = kernel.warps_per_block;
  status_ = Status::kRuns;
  agent_.clock = before_kernel_ = before;
  released_ = last_loaded_ = nullptr;
  loaded_ = arrived_ = {};
  acquires_ = inherited_ = 0;
  just_read_.clear();
  for (Lane& lane : lanes_) {
    lane.active_blocks = num_blocks_;
    lane.awaited = lane.issued = 0;
  }
}

void CheckedWarp::run_lane(void* self) {
  for (auto& warp = *static_cast<CheckedWarp*>(self);; warp.post(Call::kExit)) {
    const Observer::Scope observed(&warp);
    warp.kernel_->body(warp);
  }
}

[[gnu::noinline]] void CheckedWarp::post(Call call, const void* value, size_t bytes) {
  const Observer::Scope unobserved(nullptr);
  if (bytes > 0) std::memcpy(values_[round_][lane_].data(), value, bytes);
  lanes_[lane_].call = call;
  lanes_[lane_].coroutine.yield();
}

CheckedWarp::Status CheckedWarp::step() {
  status_ = Status::kRuns;
  int longest = 0;
  for (lane_ = 0; lane_ < kLanes; ++lane_) {
    lanes_[lane_].coroutine.resume(run_lane, this);
    longest = max(longest, lanes_[lane_].issued);
    if (lanes_[lane_].call != lanes_[0].call) {
      std::fputs("the lanes of a warp made different collective calls\n", stderr);
      std::abort();
    }
  }
  for (Lane& lane : lanes_) lane.awaited = lane.issued = max(longest, inherited_);
  round_ ^= 1;
  finish_call(lanes_[0].call);
  return status_;
}

bool CheckedWarp::keeps(Site site) {
  checker_.reached.insert(site);
  return site != checker_.removed;
}

void CheckedWarp::order_lanes() {
  agent_.tick();
  agent_.clock.join(arrived_);
}

void CheckedWarp::finish_call(Call call) {
  if (call <= Call::kAcquire || call == Call::kExit) order_lanes();
  if (call == Call::kSyncBlock) status_ = Status::kAtBarrier;
  if (call == Call::kRelease && keeps(site_)) {
    released_ = std::make_shared<Released>(Released{agent_.clock, {}, agent_.rank});
    ++kernel_->cost.releases;
  }
  if ((call == Call::kReleaseLoads || call == Call::kReleaseEarlier) && keeps(site_)) {
    Clock clock = call == Call::kReleaseLoads ? agent_.clock.only_loads(true) : before_kernel_;
    if (released_ != nullptr) clock.join(released_->system);
    released_ = std::make_shared<Released>(Released{clock, {}, agent_.rank});
  }
  if (call == Call::kAcquire && keeps(site_)) {
    agent_.clock.join(loaded_);
    kernel_->cost.acquires = max(kernel_->cost.acquires, ++acquires_);
  }
  if (call == Call::kExit || ((call == Call::kFlushLoads || call == Call::kFlushAll) && keeps(site_))) {
    agent_.tick(Engine::kBulkLoads);
    if (call != Call::kFlushLoads) agent_.tick(Engine::kBulkStores);
  }
  if (call == Call::kExit) status_ = Status::kEnded;
}

void CheckedWarp::open_barrier(std::span<const std::unique_ptr<CheckedWarp>> block) {
  Clock clock;
  bool all = true;
  int longest = 0;
  for (const auto& warp : block) {
    if (warp->status_ == Status::kEnded) continue;
    if (warp->status_ != Status::kAtBarrier) return;
    clock.join(warp->agent_.clock);
    all = all && warp->all_in_block_;
    longest = max(longest, warp->lanes_[0].awaited);
  }
  for (const auto& warp : block) {
    if (warp->status_ == Status::kEnded) continue;
    warp->status_ = Status::kRuns;
    warp->agent_.clock = clock;
    warp->all_in_block_ = all;
    warp->inherited_ = longest;
    for (Lane& lane : warp->lanes_) lane.awaited = lane.issued = longest;
  }
}

// The grid, and collective calls.

int CheckedWarp::index() const { return warp_in_block() * lanes_[lane_].active_blocks + block_index(); }
int CheckedWarp::num_warps() const { return warps_per_block_ * lanes_[lane_].active_blocks; }

bool CheckedWarp::use_blocks(int num_blocks) {
  lanes_[lane_].active_blocks = num_blocks;
  return block_index() < num_blocks;
}

std::byte* CheckedWarp::scratch() const {
  const Observer::Scope unobserved(nullptr);
  return kernel_->scratch.data() + block_index() * kScratchBytes;
}

bool CheckedWarp::sync_block(bool bit) {
  all_in_block_ = ballot(!bit) == 0;
  post(Call::kSyncBlock);
  return all_in_block_;
}

void CheckedWarp::sync() { post(Call::kSync); }

void CheckedWarp::release(Site site) {
  site_ = site;
  post(Call::kRelease);
}

void CheckedWarp::release_loads(Site site) {
  site_ = site;
  post(Call::kReleaseLoads);
}

void CheckedWarp::release_earlier_kernels(Site site) {
  site_ = site;
  post(Call::kReleaseEarlier);
}

void CheckedWarp::acquire(Site site) {
  site_ = site;
  post(Call::kAcquire);
}

void CheckedWarp::flush_bulk(bool stores, Site site) {
  site_ = site;
  post(stores ? Call::kFlushAll : Call::kFlushLoads);
}

uint32_t CheckedWarp::ballot(bool bit) {
  const uint32_t same = match(int32_t{bit});
  return bit ? same : ~same;
}

uint32_t CheckedWarp::match(int32_t key) {
  post(Call::kVote, &key, sizeof key);
  const Observer::Scope unobserved(nullptr);
  uint32_t lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes |= static_cast<uint32_t>(std::memcmp(&values_[round_ ^ 1][lane], &key, sizeof key) == 0) << lane;
  }
  return lanes;
}

void CheckedWarp::shuffle(void* value, size_t bytes, int from) {
  post(Call::kShuffle, value, bytes);
  const Observer::Scope unobserved(nullptr);
  std::memcpy(value, values_[round_ ^ 1].at(from).data(), bytes);
}

int64_t CheckedWarp::now_ns() const { return checker_.now_ns; }
void CheckedWarp::idle(uint32_t /*polls*/) { status_ = Status::kIdles; }

// Plain accesses.

void CheckedWarp::on_access(const void* address, size_t bytes, AccessKind kind, const void* code) {
  // The lanes' stacks stand for registers.
  if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(this) < sizeof *this) return;
  const bool reads = !writes(kind);
  const Engine engine =
      !lanes_[lane_].bulk ? Engine::kWarp : (reads ? Engine::kBulkLoads : Engine::kBulkStores);
  checker_.memory.access(agent_, address, bytes, {kind, code, static_cast<uint8_t>(lane_), engine});
  const int owner = checker_.memory.owner_of(address);
  if (reads && bytes > 0 && owner >= 0 && owner != agent_.rank) count_remote_read(address, kind);
}

void CheckedWarp::on_allocation(const void* address, size_t bytes) {
  checker_.memory.forget(agent_.rank, address, bytes);
}

void CheckedWarp::count_remote_read(const void* address, AccessKind kind) {
  Cost& cost = kernel_->cost;
  Lane& lane = lanes_[lane_];
  if (kind != AccessKind::kRead && kernel_->polled.insert(address).second) ++cost.remote_polls;
  if (lane.before_rows >= 0) {
    cost.round_trips = max(cost.round_trips, lane.before_rows + 1);
  } else if (just_read_.insert(address).second) {
    cost.round_trips = max(cost.round_trips, ++lane.issued);
  }
}

void CheckedWarp::begin_rows(bool bulk) {
  Lane& lane = lanes_[lane_];
  lane.bulk = bulk;
  lane.before_rows = lane.awaited;
}

void CheckedWarp::end_rows() {
  const Observer::Scope unobserved(nullptr);
  Lane& lane = lanes_[lane_];
  lane.bulk = false;
  lane.before_rows = -1;
  lane.awaited = lane.issued = inherited_;
  just_read_.clear();
}

void CheckedWarp::discard_line(const void* line) {
  const Observer::Scope unobserved(nullptr);
  checker_.memory.access(
      agent_, line, kLineBytes,
      {AccessKind::kWrite, FERRY_CALLER, static_cast<uint8_t>(lane_), Engine::kWarp, true});
}

void CheckedWarp::fill(std::byte* to, uint8_t byte, int64_t bytes) {
  const Observer::Scope unobserved(nullptr);
  for (int64_t at = int64_t{lane_} * 16; at < bytes; at += int64_t{kLanes} * 16) {
    on_access(to + at, min<int64_t>(16, bytes - at), AccessKind::kWrite, FERRY_CALLER);
    std::memset(to + at, byte, min<int64_t>(16, bytes - at));
  }
}

void CheckedWarp::copy(void* to, const void* from, int64_t bytes) {
  const Observer::Scope unobserved(nullptr);
  for (int64_t at = int64_t{lane_} * 16; at < bytes; at += int64_t{kLanes} * 16) {
    on_access(static_cast<const std::byte*>(from) + at, 16, AccessKind::kRead, FERRY_CALLER);
    on_access(static_cast<std::byte*>(to) + at, 16, AccessKind::kWrite, FERRY_CALLER);
    std::memcpy(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at, 16);
  }
}

// Flags and tags. Only one lane of all ranks runs at a time, so plain accesses serve as atomic ones.

void CheckedWarp::take(const Released& released, Clock& into) {
  into.join(released.system);
  if (released.rank != agent_.rank) return;
  into.join(released.gpu);
  inherited_ = max(inherited_, released.round_trips);
}

void CheckedWarp::observe_flag(const void* flag, size_t bytes, const void* code) {
  const Observer::Scope unobserved(nullptr);
  on_access(flag, bytes, AccessKind::kAtomicRead, code);
  const ReleasedPointer& released = checker_.memory.released_at(agent_.rank, flag);
  if (released != nullptr && released != last_loaded_) take(*(last_loaded_ = released), loaded_);
}

uint64_t CheckedWarp::load_flag(const uint64_t* flag) {
  // Without the host's clock, only the simulated time decides when a wait is over.
  if (flag == &kernel_->node->report->running_ticks) return 0;
  observe_flag(flag, sizeof *flag, FERRY_CALLER);
  return __atomic_load_n(flag, __ATOMIC_RELAXED);
}

int32_t CheckedWarp::load_flag(const int32_t* flag) {
  observe_flag(flag, sizeof *flag, FERRY_CALLER);
  return *flag;
}

CallHeader CheckedWarp::load_flag(const CallHeader* flag) {
  observe_flag(flag, sizeof *flag, FERRY_CALLER);
  return *flag;
}

Tagged CheckedWarp::load_atomic(const Tagged* unit) {
  const Observer::Scope unobserved(nullptr);
  const bool arrived = unit->tag == tag_of(kernel_->epoch);
  on_access(unit, sizeof *unit, arrived ? AccessKind::kTaggedRead : AccessKind::kAtomicRead, FERRY_CALLER);
  return *unit;
}

DirectRows CheckedWarp::load_atomic(const DirectRows* rows) {
  const Observer::Scope unobserved(nullptr);
  const bool arrived = is_of(rows->sequence, kernel_->epoch);
  on_access(rows, sizeof *rows, arrived ? AccessKind::kTaggedRead : AccessKind::kAtomicRead, FERRY_CALLER);
  return *rows;
}

void CheckedWarp::store_flag(void* flag, const void* value, size_t bytes, const void* code) {
  const Observer::Scope unobserved(nullptr);
  // Whoever fails writes the error word, and any one of their words will do.
  const int owner = checker_.memory.owner_of(flag);
  const bool any_order =
      std::memcmp(flag, value, bytes) == 0 ||
      (owner >= 0 && flag == &at_offset<Control>(checker_.memory.window_of(owner), 0)->error_word);
  on_access(flag, bytes, any_order ? AccessKind::kAtomicAnyWrite : AccessKind::kAtomicWrite, code);
  checker_.memory.released_at(agent_.rank, flag) = released_;
  std::memcpy(flag, value, bytes);
}

void CheckedWarp::signal(uint64_t* flag, uint64_t value) {
  store_flag(flag, &value, sizeof value, FERRY_CALLER);
  read_report(flag);
}

void CheckedWarp::store_atomic(Tagged* to, const Tagged& unit) {
  store_flag(to, &unit, sizeof unit, FERRY_CALLER);
}

void CheckedWarp::store_atomic(DirectRows* to, const DirectRows& rows) {
  store_flag(to, &rows, sizeof rows, FERRY_CALLER);
}

void CheckedWarp::store_atomic(CallHeader* to, const CallHeader& header) {
  store_flag(to, &header, sizeof header, FERRY_CALLER);
}

/// The host may see a flag of the `Report` at once, and then reads what the flag stands for.
void CheckedWarp::read_report(const uint64_t* flag) {
  const Observer::Scope unobserved(nullptr);
  const Report& report = *kernel_->node->report;
  const auto read = [&](const auto& field) {
    const Agent host{agent_.rank, Agent::kReportReader, released_ != nullptr ? released_->system : Clock{}};
    checker_.memory.access(host, &field, sizeof field, {AccessKind::kRead, FERRY_CALLER});
  };
  if (flag == &report.size) read(report.bad_calls);
  if (flag == &report.bad_calls) read(report.bad_id);
  if (flag == &report.error_word) read(report.failed_epoch);
}

void CheckedWarp::pass_on(uint64_t* counter, const Clock& clock, Clock& taken) {
  ReleasedPointer& released = checker_.memory.released_at(agent_.rank, counter);
  const auto next = std::make_shared<Released>(released != nullptr ? *released : Released{});
  take(*next, taken);
  next->gpu.join(clock);
  next->rank = agent_.rank;
  next->round_trips = max(next->round_trips, lanes_[lane_].awaited);
  released = next;
}

uint64_t CheckedWarp::arrive(uint64_t* counter, uint64_t amount, Site site) {
  const Observer::Scope unobserved(nullptr);
  on_access(counter, sizeof *counter, AccessKind::kAtomicUpdate, FERRY_CALLER);
  if (keeps(site)) pass_on(counter, agent_.clock, arrived_);
  return std::exchange(*counter, *counter + amount);
}

uint64_t CheckedWarp::arrive_after_loads(uint64_t* counter, uint64_t amount, Site site) {
  const Observer::Scope unobserved(nullptr);
  on_access(counter, sizeof *counter, AccessKind::kAtomicUpdate, FERRY_CALLER);
  if (keeps(site)) {
    Clock taken;
    pass_on(counter, agent_.clock.only_loads(false), taken);
    arrived_.join(taken.only_loads(false));
    loaded_.join(taken);
  }
  return std::exchange(*counter, *counter + amount);
}

void CheckedWarp::update(const void* word, size_t bytes, const void* code) {
  const Observer::Scope unobserved(nullptr);
  on_access(word, bytes, AccessKind::kAtomicUpdate, code);
}

int32_t CheckedWarp::add(int32_t* word, int32_t amount) {
  update(word, sizeof *word, FERRY_CALLER);
  return (*word += amount) - amount;
}

uint64_t CheckedWarp::add(uint64_t* word, uint64_t amount) {
  update(word, sizeof *word, FERRY_CALLER);
  return (*word += amount) - amount;
}

uint32_t CheckedWarp::set_bits(uint32_t* word, uint32_t bits) {
  update(word, sizeof *word, FERRY_CALLER);
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

uint64_t CheckedWarp::swap(uint64_t* word, uint64_t value) {
  update(word, sizeof *word, FERRY_CALLER);
  return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
}

bool CheckedWarp::claim(uint64_t* word) {
  const Observer::Scope unobserved(nullptr);
  if (const ReleasedPointer& released = checker_.memory.released_at(agent_.rank, word)) {
    take(*released, arrived_);
  }
  return swap(word, 1) == 0;
}

// The network. A write lands at once, since what it is ordered with does not depend on when it does.

void CheckedWarp::put(const void* /*port*/, const PutDescriptor& put) {
  sync();
  if (lane_ == 0) {
    const Observer::Scope unobserved(nullptr);
    Clock& times = checker_.nic_times[agent_.rank];
    Agent nic{agent_.rank, Agent::kNic, times};
    std::byte* to = checker_.memory.window_of(put.rank) + put.to;
    if (released_ != nullptr) nic.clock.join(released_->system);
    checker_.memory.access(nic, put.from, put.bytes,
                           {AccessKind::kRead, FERRY_CALLER, 0, Engine::kBulkLoads});
    nic.clock.join(agent_.clock);
    checker_.memory.access(nic, to, put.bytes, {AccessKind::kWrite, FERRY_CALLER, 0, Engine::kBulkStores});
    std::memcpy(to, put.from, put.bytes);
    ++times.at(nic.id(), Engine::kBulkLoads);
    Released written;
    written.system.at(nic.id(), Engine::kBulkStores) = ++times.at(nic.id(), Engine::kBulkStores);
    checker_.signals[put.rank][put.signal.word] = {put.signal.count, std::make_shared<Released>(written)};
  }
  sync();
}

void CheckedWarp::advance(const void* /*port*/, int32_t rank, Signal signal) {
  const Observer::Scope unobserved(nullptr);
  checker_.signals[rank][signal.word] = {signal.count, released_};
}

bool CheckedWarp::has_reached(const void* /*port*/, Signal signal) {
  const Observer::Scope unobserved(nullptr);
  const Checker::SignalWord& word = checker_.signals[agent_.rank][signal.word];
  if (word.released != nullptr) take(*word.released, loaded_);
  return word.count >= signal.count;
}

uint64_t CheckedWarp::flush(const void* /*port*/, const Backlog& backlog) {
  sync();
  const Observer::Scope unobserved(nullptr);
  const int nic = Agent{agent_.rank, Agent::kNic}.id();
  agent_.clock.at(nic, Engine::kBulkLoads) = checker_.nic_times[agent_.rank].at(nic, Engine::kBulkLoads);
  return max(backlog.delivered, backlog.wanted);
}

}  // namespace ferry::test

#undef FERRY_CALLER
