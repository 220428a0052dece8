#include "fault/fault_manager.hpp"

#include "common/abort_word.hpp"
#include "common/log.hpp"
#include "backend/cpu/host_memory.hpp"
#include "bootstrap/agree.hpp"
#include "bootstrap/windows.hpp"

namespace ferry {
namespace {

std::chrono::nanoseconds duration_of(double seconds) {
  return std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
}

SocketAddress control_address(const Settings& settings, const std::string& transport_interface) {
  const std::string& named = settings.control_interface;
  SocketAddress address = SocketAddress::on_interface(named.empty() ? transport_interface : named);
  if (address.length == 0 && !named.empty()) {
    throw Error(
        concat("FERRY_CONTROL_INTERFACE is \"", named,
               "\", which is not up with an address; name an interface that reaches the other hosts"));
  }
  return address.length != 0 ? address : SocketAddress::on_interface(outward_interface());
}

}  // namespace

Council::Council(const Group& group, const Config& config, const Settings& settings,
                 const std::string& interface, Report& report)
    : rank_(group.rank),
      ranks_(group.size),
      auto_exclude_(config.auto_exclude),
      report_(report),
      inquest_(
          rank_, ranks_, duration_of(config.timeout_seconds), report, std::bind_front(&Council::send, this),
          [this] {
            return probes_ && !meeting_ ? probes_->progress() : Progress{.meeting = meeting_, .idle = 1};
          },
          [this](uint64_t epoch) { return probes_ ? probes_->describe_call(epoch) : ""; }),
      assembly_(rank_, ranks_, duration_of(3 * config.timeout_seconds), config.auto_exclude,
                std::bind_front(&Council::send, this)) {
  const bool one_host = find_hosts(group).count() == 1;
  const SocketAddress address = agree(group, [&] {
    return one_host ? SocketAddress::on_host(random_word()) : control_address(settings, interface);
  })[rank_];
  try {
    switchboard_.emplace(group, address, duration_of(3 * config.timeout_seconds));
    switchboard_->start({[this] { tick(); }, std::bind_front(&Council::on_letter, this),
                         [this](int rank) {
                           const std::scoped_lock lock(mutex_);
                           inquest_.on_refusal(rank);
                           assembly_.on_refusal(rank);
                           switchboard_->wake();
                         }});
    if (!one_host) check_reach(group, config.timeout_seconds);
  } catch (const SetupError& error) {
    // Calls work without it.
    obstacle_ = error.what();
    if (rank_ == 0) {
      log(settings, LogLevel::kWarn, 0,
          "ranks cannot be excluded, and an error may name a healthy one, because ", obstacle_);
    }
  }
}

template <class Poll>
auto Council::await(std::unique_lock<std::mutex>& lock, const std::function<void()>& on_wait, Poll poll) {
  for (;;) {
    if (auto result = poll()) return *std::move(result);
    news_.wait(lock);  // The switchboard ticks.
    lock.unlock();
    std::exception_ptr thrown;
    try {
      on_wait();
    } catch (...) {
      thrown = std::current_exception();
    }
    lock.lock();
    if (thrown) std::rethrow_exception(thrown);
  }
}

void Council::tick() {
  const std::scoped_lock lock(mutex_);
  HostMemory::signal(&report_.running_ticks,
                     Report::ticks_in(RunningClock::now().time_since_epoch().count()));
  if (auto_exclude_ && probes_) end_calls_in_vain();
  inquest_.tick();
  news_.notify_all();
}

/// A member that is waiting to regroup makes no further call, so there is no point in waiting for it in one.
void Council::end_calls_in_vain() {
  for (const auto& [rank, theirs] : assembly_.waiting_members()) {
    if (theirs.failed_epoch != 0 || HostMemory::observe(&report_.alarm) != 0) continue;
    const Progress own = probes_->progress();
    for (int32_t slot = 0; slot < kSlots; ++slot) {
      if (own.greeted[slot] == 0 || !is_of_later_call(own.greeted[slot], theirs.greeted[slot])) continue;
      raise_alarm(report_, make_alarm(make_notice(Failure::kRegrouping, rank), -1));
    }
  }
}

bool Council::awaited() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(assembly_.waiting_members(),
                             [](const auto& member) { return member.second.failed_epoch != 0; });
}

void Council::leave() {
  const std::scoped_lock lock(mutex_);
  assembly_.leave();
}

/// A firewall or a wrong interface would otherwise make every rank look dead.
void Council::check_reach(const Group& group, double timeout_seconds) {
  agree(group, [&] {
    std::unique_lock lock(mutex_);
    send(RankSet().set((rank_ + 1) % ranks_), {});
    if (news_.wait_for(lock, duration_of(std::min(timeout_seconds, 10.0)), [&] { return pinged_; })) return;
    throw Error(concat("rank ", (rank_ + ranks_ - 1) % ranks_,
                       " cannot reach its control socket; set FERRY_CONTROL_INTERFACE",
                       " to an interface on which the hosts can reach each other over TCP"));
  });
}

uint64_t Council::send(const RankSet& to, Letter letter) {
  letter.serial = ++serial_;
  const std::string text = encode(letter);
  for (const int rank : ranks_in(to)) {
    if (rank != rank_) switchboard_->send(rank, text);
  }
  return letter.serial;
}

void Council::on_letter(int sender, const std::string& text) {
  const std::optional<Letter> letter = decode(text, ranks_);
  if (!letter || sender == rank_) return;
  const std::scoped_lock lock(mutex_);
  if (letter->kind == Letter::kPing) {
    pinged_ = true;
  } else if (letter->kind <= Letter::kVerdict) {
    inquest_.on_letter(sender, *letter);
  } else {
    assembly_.on_letter(sender, *letter, inquest_.verdict() ? inquest_.verdict()->ranks : RankSet());
  }
  switchboard_->wake();
}

Inquest::Verdict Council::verdict() {
  std::unique_lock lock(mutex_);
  if (!obstacle_.empty()) return {inquest_.accused()};
  switchboard_->wake();
  return await(
      lock, [] {}, [&] { return inquest_.verdict(); });
}

Assembly::Meeting Council::meet(Assembly::Request request, const std::function<void()>& on_wait) {
  std::unique_lock lock(mutex_);
  if (probes_) request.progress = probes_->progress();
  const uint64_t notice = HostMemory::observe(&report_.notice);
  if (notice != 0) request.progress.failed_epoch = report_.failed_epoch;
  assembly_.convene(request);
  meeting_ = true;
  try {
    const Assembly::Meeting meeting = await(lock, on_wait, [&] { return assembly_.poll_meeting(); });
    meeting_ = false;
    return meeting;
  } catch (...) {
    meeting_ = false;
    assembly_.withdraw();
    throw;
  }
}

Group Council::group(const std::function<void()>& on_wait) {
  return {rank_, ranks_, [this, on_wait](const std::string& mine) {
            std::unique_lock lock(mutex_);
            assembly_.contribute(mine);
            return await(lock, on_wait, [&] { return assembly_.poll_gathered(); });
          }};
}

void Council::open(const Assembly::Meeting& meeting) {
  const std::scoped_lock lock(mutex_);
  inquest_.dismiss(meeting.absent);
  inquest_.open(meeting.name, meeting.absent);
  const uint64_t running_ticks = report_.running_ticks;
  report_ = {};
  report_.running_ticks = running_ticks;
}

void Council::watch(std::optional<Probes> probes) {
  const std::scoped_lock lock(mutex_);
  probes_ = std::move(probes);
}

}  // namespace ferry
