#include "fault/fault_manager.hpp"

#include "backend/cpu/host_memory.hpp"
#include "bootstrap/agree.hpp"
#include "bootstrap/windows.hpp"
#include "common/abort_word.hpp"
#include "common/log.hpp"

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
  return address.length != 0 ? address
                             : SocketAddress::on_interface(outward_interface(settings.interface_list));
}

}  // namespace

FaultManager::FaultManager(const Group& group, const Config& config, const Settings& settings,
                           const std::string& interface, Report& report)
    : rank_(group.rank),
      ranks_(group.size),
      auto_exclude_(config.auto_exclude),
      timeout_(duration_of(config.timeout_seconds)),
      report_(report),
      growth_requests_(group.size),
      failure_detector_(
          rank_, ranks_, timeout_, report, std::bind_front(&FaultManager::send, this),
          [this] {
            return probes_ && !regrouping_ ? probes_->progress()
                                           : Progress{.regrouping = regrouping_, .idle = 1};
          },
          [this](uint64_t epoch) { return probes_ ? probes_->describe_call(epoch) : ""; }),
      membership_(rank_, ranks_, duration_of(3 * config.timeout_seconds), config.auto_exclude,
                  std::bind_front(&FaultManager::send, this)) {
  const bool one_host = find_hosts(group).count() == 1;
  const SocketAddress address = agree(group, [&] {
    return one_host ? SocketAddress::on_host(random_word()) : control_address(settings, interface);
  })[rank_];
  try {
    control_socket_.emplace(group, address, duration_of(3 * config.timeout_seconds));
    control_socket_->start({[this] { tick(); }, std::bind_front(&FaultManager::on_message, this),
                            [this](int rank) {
                              const std::scoped_lock lock(mutex_);
                              failure_detector_.on_refusal(rank);
                              membership_.on_refusal(rank);
                              refused_.set(rank);
                              control_socket_->wake();
                            }});
    if (!one_host) check_reachable(group, config.timeout_seconds);
  } catch (const SetupError& error) {
    // This is only a warning, because calls work without the control socket.
    unavailable_reason_ = error.what();
    if (rank_ == 0) {
      log(settings, LogLevel::kWarn, 0,
          "ranks cannot be excluded, and an error may name a healthy one, because ", unavailable_reason_);
    }
  }
}

template <class Poll>
auto FaultManager::await(std::unique_lock<std::mutex>& lock, const std::function<void()>& on_wait,
                         Poll poll) {
  for (;;) {
    if (auto result = poll()) return *std::move(result);
    changed_.wait(lock);  // Each tick of the control socket ends this wait.
    lock.unlock();
    on_wait();
    lock.lock();
  }
}

void FaultManager::tick() {
  const std::scoped_lock lock(mutex_);
  HostMemory::signal(&report_.running_ticks,
                     Report::ticks_in(RunningClock::now().time_since_epoch().count()));
  if (auto_exclude_ && probes_) abort_unanswerable_calls();
  failure_detector_.tick();
  changed_.notify_all();
}

/// A member that is waiting to regroup makes no further call. So a call of this rank that is ahead of that
/// member can never finish, and is aborted.
void FaultManager::abort_unanswerable_calls() {
  for (const auto& [rank, theirs] : membership_.waiting_members()) {
    if (theirs.failed_epoch != 0 || HostMemory::load_flag(&report_.abort_word) != 0) continue;
    const Progress own = probes_->progress();
    for (size_t i = 0; i < own.headers_sent.size(); ++i) {
      if (own.headers_sent[i] == 0 || !is_of_later_call(own.headers_sent[i], theirs.headers_sent[i])) {
        continue;
      }
      raise_abort(report_, make_abort_word(make_error_word(Failure::kRegrouping, rank), -1));
    }
  }
}

bool FaultManager::awaited() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(membership_.waiting_members(),
                             [](const auto& member) { return member.second.failed_epoch != 0; });
}

void FaultManager::set_masked(const RankSet& masked) {
  const std::scoped_lock lock(mutex_);
  failure_detector_.set_masked(masked);
}

void FaultManager::leave() {
  const std::scoped_lock lock(mutex_);
  membership_.leave();
}

/// Each rank pings the next at set-up, because a firewall or a wrong interface would make every rank look
/// dead later.
void FaultManager::check_reachable(const Group& group, double timeout_seconds) {
  agree(group, [&] {
    std::unique_lock lock(mutex_);
    send(RankSet().set((rank_ + 1) % ranks_), {});
    if (changed_.wait_for(lock, duration_of(std::min(timeout_seconds, 10.0)), [&] { return pinged_; })) {
      return;
    }
    throw Error(concat("rank ", (rank_ + ranks_ - 1) % ranks_,
                       " cannot reach its control socket; set FERRY_CONTROL_INTERFACE",
                       " to an interface on which the hosts can reach each other over TCP"));
  });
}

uint64_t FaultManager::send(const RankSet& to, ControlMessage message) {
  message.serial = ++serial_;
  const std::string text = encode(message);
  for (const int rank : ranks_in(to)) {
    if (rank != rank_) control_socket_->send(rank, text);
  }
  return message.serial;
}

void FaultManager::on_message(int sender, const std::string& text) {
  const std::optional<ControlMessage> message = decode(text, ranks_);
  if (!message || sender == rank_) return;
  const std::scoped_lock lock(mutex_);
  if (message->kind == ControlMessage::kPing) {
    pinged_ = true;
  } else if (message->kind == ControlMessage::kGrow) {
    const std::chrono::nanoseconds wait(std::min<uint64_t>(message->number, uint64_t{1} << 62));
    GrowthRequest& request = growth_requests_[sender];
    if (message->serial > request.serial) {
      request = {message->serial, RunningClock::now() + wait, message->bytes};
    }
  } else if (message->kind <= ControlMessage::kDiagnosis) {
    failure_detector_.on_message(sender, *message);
  } else {
    membership_.on_message(sender, *message,
                           failure_detector_.diagnosis() ? failure_detector_.diagnosis()->ranks : RankSet());
  }
  control_socket_->wake();
}

FailureDetector::Diagnosis FaultManager::diagnosis() {
  std::unique_lock lock(mutex_);
  if (!unavailable_reason_.empty()) return {failure_detector_.suspects()};
  control_socket_->wake();
  FailureDetector::Diagnosis found = await(
      lock, [] {}, [&] { return failure_detector_.diagnosis(); });
  for (const int rank : ranks_in(found.ranks)) {
    const std::string& call = growth_requests_[rank].call;
    if (!found.cause.empty() || call.empty()) continue;
    found.cause = concat("rank ", rank, " asked for a larger window for ", call, ", and this rank did not");
  }
  return found;
}

FaultManager::Absent FaultManager::meet_to_grow(const std::string& call,
                                                const std::function<void()>& on_wait) {
  if (!unavailable_reason_.empty()) return {};
  const RankSet others = (~RankSet() >> (kMaxRanks - ranks_)).reset(rank_);
  const auto ask = [&](std::chrono::nanoseconds wait) {
    send(others, {{.kind = ControlMessage::kGrow, .number = static_cast<uint64_t>(wait.count())}, call});
  };
  std::unique_lock lock(mutex_);
  refused_ = {};
  ask(timeout_);
  const RunningClock::time_point start = RunningClock::now();
  RunningClock::time_point last_ping = start;
  RankSet missing = others;
  const auto poll = [&]() -> std::optional<Absent> {
    const RunningClock::time_point now = RunningClock::now();
    RankSet waiting;
    for (const int rank : ranks_in(others)) waiting[rank] = growth_requests_[rank].deadline > now;
    if (waiting == others) return Absent{};
    // A rank that came and has given up is not named while another never came.
    missing &= ~waiting;
    if ((refused_ & ~waiting).any()) return Absent{refused_ & ~waiting, true};
    if (now > start + timeout_) return Absent{missing.any() ? missing : others & ~waiting};
    // A rank's death shows only when a message to it is refused.
    if (now > last_ping + std::min<std::chrono::nanoseconds>(timeout_ / 4, std::chrono::seconds(2))) {
      last_ping = now;
      send(others & ~waiting, {});
    }
    return std::nullopt;
  };
  Absent absent;
  try {
    absent = await(lock, on_wait, poll);
  } catch (...) {
    if (!lock) lock.lock();  // `on_wait` throws without it.
    ask({});
    throw;
  }
  if (absent.ranks.none()) forget_growth_requests();
  return absent;
}

void FaultManager::forget_growth_requests() {
  for (GrowthRequest& request : growth_requests_) request = {request.serial};
}

Membership::Rendezvous FaultManager::join_rendezvous(Membership::Request request,
                                                     const std::function<void()>& on_wait) {
  std::unique_lock lock(mutex_);
  if (probes_) request.progress = probes_->progress();
  const uint64_t error_word = HostMemory::load_flag(&report_.error_word);
  if (error_word != 0) request.progress.failed_epoch = report_.failed_epoch;
  membership_.start_rendezvous(request);
  regrouping_ = true;
  try {
    const Membership::Rendezvous rendezvous =
        await(lock, on_wait, [&] { return membership_.poll_rendezvous(); });
    regrouping_ = false;
    return rendezvous;
  } catch (...) {
    if (!lock) lock.lock();  // `on_wait` throws without it.
    regrouping_ = false;
    membership_.withdraw();
    throw;
  }
}

Group FaultManager::group(const std::function<void()>& on_wait) {
  return {rank_, ranks_, [this, on_wait](const std::string& mine) {
            std::unique_lock lock(mutex_);
            membership_.contribute(mine);
            return await(lock, on_wait, [&] { return membership_.poll_gathered(); });
          }};
}

void FaultManager::open(const Membership::Rendezvous& rendezvous) {
  const std::scoped_lock lock(mutex_);
  forget_growth_requests();
  failure_detector_.notify_excluded(rendezvous.excluded);
  failure_detector_.open(rendezvous.id, rendezvous.excluded);
  const uint64_t running_ticks = report_.running_ticks;
  report_ = {};
  report_.running_ticks = running_ticks;
}

void FaultManager::watch(std::optional<Probes> probes) {
  const std::scoped_lock lock(mutex_);
  probes_ = std::move(probes);
}

}  // namespace ferry
