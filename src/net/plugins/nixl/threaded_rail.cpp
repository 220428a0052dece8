// Wraps a rail whose calls may block for ever in one whose calls never block.
//
// NIXL's LIBFABRIC back end retries without end when it cannot connect to a peer. So such a rail runs on a
// thread of its own, which is detached if it is still stuck when the rail closes.
#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <thread>
#include <utility>

#include "net/plugins/nixl/rail.hpp"

namespace ferry::nixl {
namespace {

constexpr std::chrono::seconds kSetUpTimeout{60};
/// A closing thread is stuck if one turn of its loop, or closing itself, takes longer than this.
constexpr std::chrono::seconds kCloseTimeout{2};
/// The thread polls without a pause for this long after any work, and then sleeps between polls.
constexpr std::chrono::microseconds kSpin{500};
constexpr std::chrono::microseconds kIdleSleep{50};

/// What the thread shares with the rail. The mutex is never held across a call to `inner`.
struct SharedState {
  Region region;
  std::unique_ptr<std::byte[]> copy;
  std::unique_ptr<Rail> inner;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::packaged_task<int()>> calls;
  std::deque<Write> writes;
  std::deque<Event> events;
  std::string last_failure;
  std::exception_ptr broken;
  bool closing = false;  ///< From then on `region` is not touched.
  bool closed = false;

  void run() {
    pthread_setname_np(pthread_self(), "ferry-nixl");
    prctl(PR_SET_TIMERSLACK, 1000UL);
    try {
      serve();
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex);
      broken = std::current_exception();
    }
    inner.reset();
    const std::lock_guard lock(mutex);
    closed = true;
    changed.notify_all();
  }

  void serve() {
    std::deque<Write> taken;
    auto busy = std::chrono::steady_clock::now();
    for (std::unique_lock lock(mutex); !closing;) {
      auto pending = std::exchange(calls, {});
      for (; !writes.empty(); writes.pop_front()) taken.push_back(writes.front());
      lock.unlock();

      for (auto& call : pending) call();
      const bool writing = !taken.empty();
      while (!taken.empty() && inner->write(taken.front())) taken.pop_front();
      std::array<Event, 64> polled;
      const std::size_t count = inner->poll(polled);
      const std::string failure = count > 0 ? inner->last_failure() : "";
      const auto now = std::chrono::steady_clock::now();
      if (writing || count > 0) busy = now;
      if (count == 0) std::this_thread::yield();

      lock.lock();
      events.insert(events.end(), polled.begin(), polled.begin() + count);
      if (!failure.empty()) last_failure = failure;
      if (now - busy > kSpin && writes.empty()) changed.wait_for(lock, kIdleSleep);
    }
  }
};

class ThreadedRail final : public Rail {
 public:
  ThreadedRail(const Region& region, bool bounce, const OpenInner& open)
      : state_(std::make_shared<SharedState>()) {
    SharedState& state = *state_;
    state.region = region;
    if (bounce) {
      state.copy = std::make_unique_for_overwrite<std::byte[]>(region.bytes);
      state.inner = open({state.copy.get(), region.bytes}, [&state](std::int64_t offset, std::int64_t bytes) {
        const std::lock_guard lock(state.mutex);
        if (!state.closing) std::memcpy(state.region.base + offset, &state.copy[offset], bytes);
      });
    } else {
      state.inner = open(region, nullptr);
    }
    address_ = state.inner->address();
    max_write_bytes_ = state.inner->max_write_bytes();
    max_in_flight_ = state.inner->max_in_flight();
    thread_ = std::thread([shared = state_] { shared->run(); });
  }

  ~ThreadedRail() override {
    std::unique_lock lock(state_->mutex);
    state_->closing = true;
    state_->changed.notify_all();
    if (state_->changed.wait_for(lock, kCloseTimeout, [&] { return state_->closed; })) {
      lock.unlock();
      thread_.join();
    } else {
      const sched_param none{};
      pthread_setschedparam(thread_.native_handle(), SCHED_IDLE, &none);
      thread_.detach();
    }
  }

  std::string address() const override { return address_; }
  std::int64_t max_write_bytes() const override { return max_write_bytes_; }
  int max_in_flight() const override { return max_in_flight_; }

  std::string last_failure() const override {
    const std::lock_guard lock(state_->mutex);
    return state_->last_failure;
  }

  int connect(const std::string& address) override {
    return on_thread([address](Rail& inner) { return inner.connect(address); });
  }

  void use_plain_writes() override {
    on_thread([](Rail& inner) {
      inner.use_plain_writes();
      return 0;
    });
  }

  bool write(const Write& write) override {
    if (in_flight_ >= max_in_flight_) return false;
    ++in_flight_;
    if (state_->copy && Range{0, state_->region.bytes}.holds(write.from, write.bytes)) {
      std::memcpy(&state_->copy[write.from], state_->region.base + write.from, write.bytes);
    }
    const std::lock_guard lock(state_->mutex);
    state_->writes.push_back(write);
    state_->changed.notify_all();
    return true;
  }

  std::size_t poll(std::span<Event> events) override {
    const std::lock_guard lock(state_->mutex);
    if (state_->broken) std::rethrow_exception(state_->broken);
    const std::size_t count = std::min(events.size(), state_->events.size());
    for (Event& event : events.first(count)) {
      event = state_->events.front();
      state_->events.pop_front();
      if (event.kind != Event::Kind::kArrived) --in_flight_;
    }
    return count;
  }

 private:
  int on_thread(const std::function<int(Rail&)>& step) {
    std::packaged_task<int()> call([state = state_.get(), step] { return step(*state->inner); });
    std::future<int> result = call.get_future();
    {
      const std::lock_guard lock(state_->mutex);
      if (state_->broken) std::rethrow_exception(state_->broken);
      state_->calls.push_back(std::move(call));
    }
    if (result.wait_for(kSetUpTimeout) == std::future_status::timeout) {
      throw Error(concat("NIXL has not reached a peer within ", kSetUpTimeout.count(),
                         " s; name NICs that can in FERRY_NICS"));
    }
    return result.get();
  }

  const std::shared_ptr<SharedState> state_;
  std::string address_;
  std::int64_t max_write_bytes_ = 0;
  int max_in_flight_ = 0;
  int in_flight_ = 0;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Rail> threaded_rail(const Region& region, bool bounce, const OpenInner& open) {
  return std::make_unique<ThreadedRail>(region, bounce, open);
}

}  // namespace ferry::nixl
