#include "net/proxy/proxy.hpp"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>

#include "common/abort_word.hpp"
#include "common/text.hpp"
#include "backend/cpu/host_memory.hpp"
#include "bootstrap/affinity.hpp"
#include "bootstrap/futex.hpp"
#include "fault/running_clock.hpp"

namespace ferry {
namespace {

using namespace std::chrono_literals;

/// For a credit that was on its way when a write failed, and for the last writes at close.
constexpr auto kGrace = 100ms;

uint64_t observe(const uint64_t& word) { return HostMemory::observe(&word); }

/// The workers poll these words across PCIe, so one that has not changed is left alone.
bool update(uint64_t& word, uint64_t value) {
  if (word == value) return false;
  HostMemory::signal(&word, value);
  return true;
}

/// There is one writer.
void add(std::atomic<int64_t>& total, int64_t amount) {
  total.store(total.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

Proxy::Proxy(int rank, int ranks, Links links, WireLayout layout, Board& board, Report& report,
             ProxyHabits habits)
    : rank_(rank),
      ranks_(ranks),
      board_(board),
      report_(report),
      habits_(std::move(habits)),
      rails_(std::move(links.rails)),
      in_flight_(rails_.size()),
      is_touched_(links.by_channel.size()),
      greeted_(links.by_channel.size()) {
  for (Link& link : links.by_channel) {
    const auto index = static_cast<int>(channels_.size());
    channels_.emplace_back(index, std::move(link), layout);
    touch(index);
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

Proxy::~Proxy() {
  thread_.request_stop();
  futex::wake(board_.asleep);
}

void Proxy::await_greetings(double timeout_seconds) const {
  const auto start = RunningClock::now();
  for (size_t channel = 0; channel < channels_.size(); ++channel) {
    while (!greeted_[channel]) {
      const uint64_t alarm = observe(report_.alarm);
      const bool failed = alarm != 0;
      if (failed || RunningClock::now() - start > std::chrono::duration<double>(timeout_seconds)) {
        throw Error(concat("it cannot reach rank ",
                           accused_in(alarm) >= 0 ? accused_in(alarm) : channels_[channel].link().rank, " (",
                           failed ? cause() : "no answer within the timeout", ")"));
      }
      std::this_thread::sleep_for(
          std::clamp<Clock::duration>((RunningClock::now() - start) / 4, 200us, 20ms));
    }
  }
}

std::string Proxy::cause() const {
  const std::scoped_lock lock(mutex_);
  return cause_;
}

void Proxy::run(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "ferry-proxy");
  if (!habits_.cpus.empty()) pin_this_thread(habits_.cpus);
  // The default would add 50 us to every nap.
  prctl(PR_SET_TIMERSLACK, 1000UL);
  try {
    serve(stop);
  } catch (const std::exception& error) {
    raise(Failure::kNetwork, rank_, -1, error.what());
  }
}

void Proxy::serve(const std::stop_token& stop) {
  Clock::time_point busy = Clock::now();
  while (!stop.stop_requested()) {
    if (step()) {
      busy = Clock::now();
      continue;
    }
    const Clock::duration idle = Clock::now() - busy;
    // A provider in software moves its bytes only while it is polled.
    if (idle < habits_.spin * (writing() ? 10 : 1)) {
      std::this_thread::yield();
      continue;
    }
    futex::arm(board_.asleep);
    if (stop.stop_requested()) break;
    const auto nap = std::clamp<std::chrono::nanoseconds>(idle / 8, 20us, habits_.longest_nap);
    if (take_commands() || futex::sleep(board_.asleep, nap.count())) busy = Clock::now();
  }

  for (const Clock::time_point end = Clock::now() + kGrace; Clock::now() < end;) {
    if (step()) continue;
    if (!writing()) break;
    std::this_thread::sleep_for(200us);
  }
}

bool Proxy::writing() const {
  return !touched_.empty() ||
         std::any_of(in_flight_.begin(), in_flight_.end(), [](int count) { return count > 0; });
}

/// Returns whether it did anything.
bool Proxy::step() {
  bool worked = take_commands();
  watch_failures();
  worked = post_writes() || worked;
  for (int rail = 0; rail < std::ssize(rails_); ++rail) worked = poll(rail) || worked;
  publish();
  return worked;
}

bool Proxy::take_commands() {
  const uint64_t first = commands_;
  for (;; ++commands_) {
    const Command command = Command::from(observe(board_.commands[commands_ % Board::kCommands]));
    if (command.lap != Board::lap_of(commands_)) return commands_ != first;
    Channel& channel = channels_[command.channel];
    command.kind == Command::kPut ? channel.put(command.bytes) : channel.free_inbox();
    touch(command.channel);
  }
}

void Proxy::touch(int channel) {
  if (std::exchange(is_touched_[channel], 1) == 0) touched_.push_back(channel);
}

/// The channels take turns, and one that is refused holds up no other.
bool Proxy::post_writes() {
  bool any = false;
  for (bool posted = true; posted; any = any || posted) {
    posted = false;
    for (const int channel : touched_) {
      std::deque<Channel::Queued>& queue = channels_[channel].queue();
      if (queue.empty()) continue;
      const auto& [rail, write] = queue.front();
      if (in_flight_[rail] >= rails_[rail]->most_in_flight() || !rails_[rail]->write(write)) continue;
      ++in_flight_[rail];
      add(bytes_, write.bytes);
      // A bare envelope declines a quick call, and carries no more data than a credit.
      const bool data =
          Tag::from(write.tag).kind == Tag::kPart && static_cast<size_t>(write.bytes) != sizeof(Envelope);
      if (data) add(data_writes_, 1);
      queue.pop_front();
      posted = true;
    }
  }
  return any;
}

bool Proxy::poll(int rail) {
  std::array<Event, 64> events;
  const size_t count = rails_[rail]->poll(events);
  for (const Event& event : std::span(events.data(), count)) {
    const Tag tag = Tag::from(event.value);
    if (event.kind == Event::Kind::kArrived) {
      on_arrival(tag);
      continue;
    }
    --in_flight_[rail];
    event.kind == Event::Kind::kDelivered ? channels_[tag.who].on_delivery(tag)
                                          : on_failure(tag, *rails_[rail]);
    touch(static_cast<int>(tag.who));
  }
  return count > 0;
}

void Proxy::on_arrival(Tag tag) {
  const auto who = static_cast<int>(tag.who);
  if (tag.kind == Tag::kNotice) {
    const auto accused = static_cast<int>(tag.high);
    if (!is_failure(tag.low) || who >= ranks_ || accused >= ranks_) {
      return raise(Failure::kCorrupt, rank_, -1);
    }
    return raise(static_cast<Failure>(tag.low), who, accused == who ? -1 : accused);
  }
  if (who >= std::ssize(channels_)) return raise(Failure::kCorrupt, rank_, -1);
  if (!channels_[who].on_arrival(tag)) return raise(Failure::kCorrupt, rank_, channels_[who].link().rank);
  needs_flush_ = needs_flush_ || tag.kind == Tag::kPart;
  touch(who);
}

void Proxy::on_failure(Tag cookie, const Rail& rail) {
  Channel& channel = channels_[cookie.who];
  if (cookie.kind == Tag::kHello) {
    return raise(Failure::kNetwork, rank_, channel.link().rank, rail.last_failure());
  }
  if (cookie.kind == Tag::kCredit) return channel.on_lost_credit();
  const int ahead = cookie.ahead_of(channel.delivered());
  if (cookie.kind != Tag::kPart || ahead < 0) return;
  doubts_.push_back(
      {static_cast<int>(cookie.who), channel.delivered() + ahead, Clock::now(), rail.last_failure()});
}

void Proxy::publish() {
  if (std::exchange(needs_flush_, false)) habits_.flush();
  bool news = false;
  std::erase_if(touched_, [&](int index) {
    Channel& channel = channels_[index];
    news = update(board_.arrived[index], channel.arrived()) || news;
    news = update(board_.delivered[index], channel.delivered()) || news;
    greeted_[index].store(channel.greeted(), std::memory_order_release);
    is_touched_[index] = channel.queue().empty() ? 0 : 1;
    return channel.queue().empty();
  });
  if (news) habits_.wake();
}

void Proxy::watch_failures() {
  std::erase_if(doubts_, [&](const Doubt& doubt) {
    if (channels_[doubt.channel].delivered() > doubt.message) return true;
    if (Clock::now() - doubt.since < kGrace) return false;
    raise(Failure::kNetwork, rank_, channels_[doubt.channel].link().rank, doubt.cause);
    return true;
  });

  // Every rank that fails tells its peers, so the notice reaches all nodes even if the reporter cannot.
  const uint64_t notice = notice_passed_on_ ? 0 : observe(report_.notice);
  if (notice == 0) return;
  notice_passed_on_ = true;
  const auto reporter = static_cast<uint32_t>(reporter_of(notice));
  const int accused = first_accused(report_);
  for (int channel = 0; channel < std::ssize(channels_); ++channel) {
    channels_[channel].notify({Tag::kNotice, reporter,
                               accused >= 0 ? static_cast<uint32_t>(accused) : reporter,
                               static_cast<uint32_t>(failure_of(notice))});
    touch(channel);
  }
}

void Proxy::raise(Failure failure, int reporter, int accused, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!raise_alarm(report_, make_alarm(make_notice(failure, reporter), accused))) return;
  cause_ = cause;
  habits_.wake();
}

}  // namespace ferry
