#include "net/proxy/proxy.hpp"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>

#include "backend/cpu/host_memory.hpp"
#include "bootstrap/affinity.hpp"
#include "bootstrap/futex.hpp"
#include "bootstrap/running_clock.hpp"
#include "common/abort_word.hpp"
#include "common/text.hpp"

namespace ferry {
namespace {

using namespace std::chrono_literals;

/// How long to wait for a credit that was in flight when a write failed, and for the last writes at close.
constexpr auto kGrace = 100ms;
/// How long it stays at close for ranks that have yet to fetch the last packets.
constexpr auto kFetchGrace = 2s;

uint64_t load_flag(const uint64_t& word) { return HostMemory::load_flag(&word); }

/// The warps poll these words across PCIe, so a word that has not changed is not written.
bool update(uint64_t& word, uint64_t value) {
  if (word == value) return false;
  HostMemory::signal(&word, value);
  return true;
}

/// Only the proxy's thread writes the totals, so this needs no atomic add.
void add(std::atomic<int64_t>& total, int64_t amount) {
  total.store(total.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

Proxy::Proxy(int rank, int ranks, Links links, NetBufferLayout layout, ProxyFifo& fifo, Report& report,
             ProxyOptions options, std::unique_ptr<Fetcher> fetcher)
    : rank_(rank),
      ranks_(ranks),
      fifo_(fifo),
      report_(report),
      options_(std::move(options)),
      rails_(std::move(links.rails)),
      fetcher_(std::move(fetcher)),
      in_flight_(rails_.size()),
      is_touched_(links.by_channel.size()),
      connected_(links.by_channel.size()),
      unconnected_(fetcher_ ? fetcher_->unconnected() : -1) {
  for (Link& link : links.by_channel) {
    const auto index = static_cast<int>(channels_.size());
    channels_.emplace_back(index, std::move(link), layout);
    touch(index);
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

Proxy::~Proxy() {
  thread_.request_stop();
  futex::wake(fifo_.asleep);
}

void Proxy::await_handshakes(double timeout_seconds) const {
  const auto start = RunningClock::now();
  const auto unconnected = [&] {
    for (size_t channel = 0; channel < channels_.size(); ++channel) {
      if (!connected_[channel]) return channels_[channel].link().rank;
    }
    return unconnected_.load();
  };
  for (int rank = unconnected(); rank >= 0; rank = unconnected()) {
    const uint64_t abort_word = load_flag(report_.abort_word);
    const bool failed = abort_word != 0;
    if (failed || RunningClock::now() - start > std::chrono::duration<double>(timeout_seconds)) {
      throw Error(concat("it cannot reach rank ", suspect_in(abort_word) >= 0 ? suspect_in(abort_word) : rank,
                         " (", failed ? cause() : "no answer within the timeout", ")"));
    }
    std::this_thread::sleep_for(std::clamp<Clock::duration>((RunningClock::now() - start) / 4, 200us, 20ms));
  }
}

std::string Proxy::cause() const {
  const std::scoped_lock lock(mutex_);
  return cause_;
}

void Proxy::run(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "ferry-proxy");
  if (!options_.cpus.empty()) pin_this_thread(options_.cpus);
  // The default timer slack would add 50 us to every sleep.
  prctl(PR_SET_TIMERSLACK, 1000UL);
  try {
    const auto scope = options_.scope();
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
    // A software provider moves its bytes only while it is polled.
    if (idle < options_.spin * (writing() ? 10 : 1)) {
      std::this_thread::yield();
      continue;
    }
    futex::arm(fifo_.asleep);
    if (stop.stop_requested()) break;
    const auto pause = std::clamp<std::chrono::nanoseconds>(idle / 8, 20us, options_.max_sleep);
    if (take_commands() || futex::sleep(fifo_.asleep, pause.count())) busy = Clock::now();
  }

  const auto is_awaited = [](const Channel& channel) { return channel.closed() && !channel.kept().empty(); };
  for (const Clock::time_point end = Clock::now() + kFetchGrace; Clock::now() < end;) {
    if (step()) continue;
    if (std::ranges::none_of(channels_, is_awaited)) break;
    std::this_thread::sleep_for(200us);
  }
  for (const Clock::time_point end = Clock::now() + kGrace; Clock::now() < end;) {
    if (step()) continue;
    if (!writing()) break;
    std::this_thread::sleep_for(200us);
  }
}

bool Proxy::writing() const {
  return !touched_.empty() || (fetcher_ && fetcher_->has_writes()) ||
         std::ranges::any_of(in_flight_, [](int count) { return count > 0; });
}

/// Returns whether it did anything.
bool Proxy::step() {
  bool worked = take_commands();
  watch_failures();
  worked = post_writes() || worked;
  worked = (fetcher_ && serve_fetcher()) || worked;
  for (int rail = 0; rail < std::ssize(rails_); ++rail) worked = poll(rail) || worked;
  publish();
  return worked;
}

bool Proxy::take_commands() {
  const uint64_t first = commands_;
  for (;; ++commands_) {
    const Command command = Command::from(load_flag(fifo_.commands[commands_ % ProxyFifo::kCommands]));
    if (command.phase != ProxyFifo::phase_of(commands_)) return commands_ != first;
    switch (command.kind) {
      case Command::kPut: channels_[command.channel].put(command.bytes); break;
      case Command::kPutKept: channels_[command.channel].put(command.bytes, command.packet); break;
      case Command::kCredit: channels_[command.channel].free_inbox(); break;
      case Command::kFetch: fetcher_->ask(command.channel, command.packet, command.bytes); continue;
    }
    touch(command.channel);
  }
}

void Proxy::touch(int channel) {
  if (std::exchange(is_touched_[channel], 1) == 0) touched_.push_back(channel);
}

/// The channels take turns, so one whose rail is full holds up no other.
bool Proxy::post_writes() {
  bool any = false;
  for (bool posted = true; posted; any = any || posted) {
    posted = false;
    for (const int channel : touched_) {
      std::deque<Channel::Queued>& queue = channels_[channel].queue();
      if (queue.empty()) continue;
      const auto& [rail, write] = queue.front();
      if (!post(rail, write)) continue;
      // A bare message header only says that the call falls back from the low-latency mode, so it does not
      // count as data.
      const bool data = Tag::from(write.tag).kind == Tag::kPart &&
                        static_cast<size_t>(write.bytes) != sizeof(MessageHeader);
      if (data) add(data_writes_, 1);
      queue.pop_front();
      posted = true;
    }
  }
  return any;
}

bool Proxy::post(int rail, const Write& write) {
  if (in_flight_[rail] >= rails_[rail]->max_in_flight() || !rails_[rail]->write(write)) return false;
  ++in_flight_[rail];
  add(bytes_, write.bytes);
  return true;
}

bool Proxy::serve_fetcher() {
  const bool newly_silent = fetcher_->note_silent(silent_ranks(report_, ranks_), channels_);
  if (fetcher_->any_silent()) {
    fetcher_->serve(channels_, load_flag(fifo_.unpacked));
    for (int channel = 0; channel < std::ssize(channels_); ++channel) {
      if (channels_[channel].closed()) touch(channel);
    }
  }
  if (unconnected_.load(std::memory_order_relaxed) >= 0) unconnected_ = fetcher_->unconnected();
  return (fetcher_->has_writes() &&
          fetcher_->post_writes([&](const Write& write) { return post(0, write); })) ||
         newly_silent;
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
    if (tag.is_for_fetcher()) {
      const bool delivered = event.kind == Event::Kind::kDelivered;
      fetcher_->on_completion(tag, delivered);
      if (!delivered && tag.low == Tag::kHello) {
        raise(Failure::kNetwork, rank_, static_cast<int>(tag.who), rails_[rail]->last_failure());
      }
      continue;
    }
    event.kind == Event::Kind::kDelivered ? channels_[tag.who].on_delivery(tag)
                                          : on_failure(tag, *rails_[rail]);
    touch(static_cast<int>(tag.who));
  }
  return count > 0;
}

void Proxy::on_arrival(Tag tag) {
  const auto who = static_cast<int>(tag.who);
  if (tag.kind == Tag::kErrorWord) {
    const auto suspect = static_cast<int>(tag.high);
    if (!is_failure(tag.low) || who >= ranks_ || suspect >= ranks_) {
      return raise(Failure::kCorrupt, rank_, -1);
    }
    // A silent rank and the others go on apart, and each side's failures are its own.
    if (fetcher_ && (fetcher_->is_silent(who) || fetcher_->is_silent(rank_))) return;
    return raise(static_cast<Failure>(tag.low), who, suspect == who ? -1 : suspect);
  }
  if (fetcher_ && tag.is_for_fetcher()) {
    needs_flush_ = needs_flush_ || tag.low == Tag::kPiece;
    if (!fetcher_->on_arrival(tag)) raise(Failure::kCorrupt, rank_, -1);
    return;
  }
  if (who >= std::ssize(channels_)) return raise(Failure::kCorrupt, rank_, -1);
  if (!channels_[who].on_arrival(tag)) return raise(Failure::kCorrupt, rank_, channels_[who].link().rank);
  needs_flush_ = needs_flush_ || tag.kind == Tag::kPart;
  touch(who);
}

void Proxy::on_failure(Tag cookie, const Rail& rail) {
  Channel& channel = channels_[cookie.who];
  if (cookie.kind == Tag::kHandshake) {
    return raise(Failure::kNetwork, rank_, channel.link().rank, rail.last_failure());
  }
  if (cookie.kind == Tag::kCredit) return channel.on_lost_credit();
  const int ahead = cookie.ahead_of(channel.delivered());
  if (cookie.kind != Tag::kPart || ahead < 0 || channel.closed()) return;
  // A call that may skip ranks waits until the hosts have named the peer.
  const uint64_t message = channel.delivered() + ahead;
  if (std::ranges::count(channel.kept(), message, &Channel::Kept::message) != 0) return;
  failed_writes_.push_back({static_cast<int>(cookie.who), message, Clock::now(), rail.last_failure()});
}

void Proxy::publish() {
  if (std::exchange(needs_flush_, false)) options_.flush();
  bool changed = false;
  std::erase_if(touched_, [&](int index) {
    Channel& channel = channels_[index];
    const uint64_t closed = channel.closed() ? ProxyFifo::kClosed : 0;
    changed = update(fifo_.arrived[index], channel.arrived() | closed) || changed;
    changed = update(fifo_.delivered[index], channel.delivered() | closed) || changed;
    changed = (fetcher_ && update(fifo_.released[index], channel.released())) || changed;
    connected_[index].store(channel.connected(), std::memory_order_release);
    is_touched_[index] = channel.queue().empty() ? 0 : 1;
    return channel.queue().empty();
  });
  if (fetcher_) {
    fetcher_->take_arrivals(
        [&](int rank, uint64_t pieces) { changed = update(fifo_.pieces[rank], pieces) || changed; });
  }
  if (changed) options_.wake();
}

void Proxy::watch_failures() {
  std::erase_if(failed_writes_, [&](const FailedWrite& failed) {
    if (channels_[failed.channel].delivered() > failed.message) return true;
    if (Clock::now() - failed.since < kGrace) return false;
    raise(Failure::kNetwork, rank_, channels_[failed.channel].link().rank, failed.cause);
    return true;
  });

  // Every rank that fails tells its peers, so the error word reaches all nodes even if the reporter cannot
  // reach them.
  const uint64_t error_word = error_word_passed_on_ ? 0 : load_flag(report_.error_word);
  if (error_word == 0) return;
  error_word_passed_on_ = true;
  const auto reporter = static_cast<uint32_t>(reporter_of(error_word));
  const int suspect = first_suspect(report_);
  for (int channel = 0; channel < std::ssize(channels_); ++channel) {
    channels_[channel].notify({Tag::kErrorWord, reporter,
                               suspect >= 0 ? static_cast<uint32_t>(suspect) : reporter,
                               static_cast<uint32_t>(failure_of(error_word))});
    touch(channel);
  }
}

void Proxy::raise(Failure failure, int reporter, int suspect, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!raise_abort(report_, make_abort_word(make_error_word(failure, reporter), suspect))) return;
  cause_ = cause;
  options_.wake();
}

}  // namespace ferry
