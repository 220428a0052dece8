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

}  // namespace

FaultManager::FaultManager(int rank, const RankSet& absent, const Config& config, const Settings& settings,
                           Report& report)
    : rank_(rank),
      ranks_(config.max_ranks),
      auto_exclude_(config.auto_exclude),
      timeout_(duration_of(config.timeout_seconds)),
      report_(report),
      growth_requests_(ranks_),
      failure_detector_(
          rank_, ranks_, timeout_, report, std::bind_front(&FaultManager::send, this),
          [this] {
            return probes_ && !regrouping_ ? probes_->progress()
                                           : Progress{.regrouping = regrouping_, .idle = 1};
          },
          [this](uint64_t epoch) { return probes_ ? probes_->describe_call(epoch) : ""; }),
      membership_(rank_, ranks_, duration_of(3 * config.timeout_seconds), config.auto_exclude,
                  std::bind_front(&FaultManager::send, this), absent),
      network_(rank_, ranks_, settings, duration_of(3 * config.timeout_seconds), hooks()) {
  failure_detector_.open(0, absent);
}

FaultManager::FaultManager(const Ticket& ticket, const Config& config, const Settings& settings,
                           Report& report)
    : FaultManager(ticket.invitation.rank, first_ranks(config.max_ranks), config, settings, report) {
  network_.redeem(
      ticket, config.on_wait ? config.on_wait : [] {});
  start();
}

FaultManager::FaultManager(const Group& group, const Config& config, const Settings& settings,
                           const std::string& interface, Report& report)
    : FaultManager(group.rank, empty_places(group, config.max_ranks), config, settings, report) {
  const bool one_host = find_hosts(group).count() == 1;
  // A setting that names no interface is an error, and not a reason to do without the socket.
  agree(group, [&] {
    if (!one_host) network_.named_address();
  });
  try {
    network_.open(group, one_host, interface);
    start();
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

ControlNetwork::Hooks FaultManager::hooks() {
  return {.may_replace = std::bind_front(&Membership::may_replace, &membership_),
          .on_new_process = std::bind_front(&Membership::on_new_process, &membership_),
          .on_contact = std::bind_front(&Membership::on_contact, &membership_),
          .on_refusal =
              [this](int rank) {
                failure_detector_.on_refusal(rank);
                membership_.on_refusal(rank);
                refused_.set(rank);
              },
          .on_ended =
              [this](int rank) {
                failure_detector_.on_ended(rank);
                membership_.on_ended(rank);
              },
          .on_replaced = std::bind_front(&Membership::on_replaced, &membership_)};
}

void FaultManager::start() {
  network_.start({.on_tick = [this] { tick(); },
                  .on_message = std::bind_front(&FaultManager::on_message, this),
                  .on_request =
                      [this](const std::string& request) {
                        const std::scoped_lock lock(mutex_);
                        return network_.answer(request);
                      },
                  .on_refusal =
                      [this](int rank, const SocketAddress& address, bool has_ended) {
                        const std::scoped_lock lock(mutex_);
                        network_.note_refusal(rank, address, has_ended);
                        network_.wake();
                      }});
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
    if (probes_->progress().first_call_beyond(theirs) == 0) continue;
    raise_abort(report_, make_abort_word(make_error_word(Failure::kRegrouping, rank), -1));
  }
}

bool FaultManager::awaited() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(membership_.waiting_members(),
                             [](const auto& member) { return member.second.failed_epoch != 0; });
}

bool FaultManager::has_yielded() {
  const std::scoped_lock lock(mutex_);
  return membership_.has_yielded();
}

void FaultManager::set_masked(const RankSet& masked) {
  const std::scoped_lock lock(mutex_);
  failure_detector_.set_masked(masked);
}

void FaultManager::expect_skips() {
  const std::scoped_lock lock(mutex_);
  failure_detector_.expect_skips();
}

void FaultManager::announce(Stop stop) {
  const std::scoped_lock lock(mutex_);
  if (probes_ && unavailable_reason_.empty()) failure_detector_.stopped_ranks().announce(std::move(stop));
}

void FaultManager::announce_exit() {
  std::unique_lock lock(mutex_);
  if (!probes_ || !unavailable_reason_.empty()) return;
  failure_detector_.stopped_ranks().announce_exit();
  lock.unlock();
  network_.flush();
}

void FaultManager::leave() {
  const std::scoped_lock lock(mutex_);
  membership_.leave();
  network_.void_tickets(~RankSet());
}

void FaultManager::sign(Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  network_.sign(ticket);
}

RankSet FaultManager::waiting_to_return() {
  const std::scoped_lock lock(mutex_);
  return membership_.waiting_to_return();
}

void FaultManager::settle() {
  const std::scoped_lock lock(mutex_);
  membership_.settle();
}

/// Each rank pings the next at set-up, because a firewall or a wrong interface would make every rank look
/// dead later. It also waits for its lifelines, since a rank may die at any moment after set-up.
void FaultManager::check_reachable(const Group& group, double timeout_seconds) {
  agree(group, [&] {
    std::unique_lock lock(mutex_);
    send(RankSet().set((rank_ + 1) % group.size), {});
    changed_.wait_for(lock, duration_of(std::min(timeout_seconds, 10.0)),
                      [&] { return pinged_ && network_.has_tried_lifelines(); });
    if (pinged_) return;
    throw Error(concat("rank ", (rank_ + group.size - 1) % group.size,
                       " cannot reach its control socket; set FERRY_CONTROL_INTERFACE",
                       " to an interface on which the hosts can reach each other over TCP"));
  });
}

uint64_t FaultManager::send(const RankSet& to, ControlMessage message) {
  if (message.kind == ControlMessage::kJoin) message.bytes = network_.entries_of(membership_.expected());
  if (message.kind == ControlMessage::kEnded) message.bytes = network_.entries_of(message.ranks);
  return network_.send(to, std::move(message));
}

void FaultManager::on_message(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  network_.wake();
  const std::optional<ControlMessage> message = network_.receive(text);
  if (!message) return;
  const int sender = message->from.rank;
  if (message->kind == ControlMessage::kPing) {
    pinged_ = true;
  } else if (message->kind == ControlMessage::kGrow) {
    const std::chrono::nanoseconds wait(std::min<uint64_t>(message->number, uint64_t{1} << 62));
    GrowthRequest& request = growth_requests_[sender];
    if (message->serial > request.serial) {
      request = {message->serial, RunningClock::now() + wait, message->bytes};
    }
  } else if (message->kind == ControlMessage::kGrowQuery) {
    answer_growth_query(sender, *message);
  } else if (message->kind == ControlMessage::kGrowReply) {
    if (message->topic == own_growth_request_) other_call_ = {RankSet().set(sender), false, message->bytes};
  } else if (message->kind <= ControlMessage::kDiagnosis) {
    failure_detector_.on_message(sender, *message);
  } else {
    membership_.on_message(sender, *message,
                           failure_detector_.diagnosis() ? failure_detector_.diagnosis()->ranks : RankSet());
  }
}

FailureDetector::Diagnosis FaultManager::diagnosis() {
  std::unique_lock lock(mutex_);
  if (!unavailable_reason_.empty()) return {failure_detector_.suspects()};
  network_.wake();
  FailureDetector::Diagnosis found = await(
      lock, [] {}, [&] { return failure_detector_.diagnosis(); });
  for (const int rank : ranks_in(found.ranks)) {
    const std::string& call = growth_requests_[rank].call;
    if (!found.cause.empty() || call.empty()) continue;
    found.cause = concat("rank ", rank, " asked for a larger window for ", call, ", and this rank did not");
  }
  return found;
}

/// The sender has no call queued, so a call of this rank that is ahead of it stands in place of its growth.
void FaultManager::answer_growth_query(int sender, const ControlMessage& query) {
  if (!probes_) return;
  const uint64_t epoch = probes_->progress().first_call_beyond(query.progress);
  if (epoch == 0) return;
  send(RankSet().set(sender),
       {{.kind = ControlMessage::kGrowReply, .topic = query.topic}, probes_->describe_call(epoch)});
}

void FaultManager::report_mismatch(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  failure_detector_.report_mismatch(cause);
}

FaultManager::Absent FaultManager::meet_to_grow(const std::string& call,
                                                const std::function<void()>& on_wait) {
  if (!unavailable_reason_.empty()) return {};
  const RankSet others = first_ranks(ranks_).reset(rank_);
  const auto ask = [&](std::chrono::nanoseconds wait) {
    own_growth_request_ =
        send(others, {{.kind = ControlMessage::kGrow, .number = static_cast<uint64_t>(wait.count())}, call});
  };
  std::unique_lock lock(mutex_);
  refused_ = {};
  other_call_.reset();
  ask(timeout_);
  const Progress progress = probes_ ? probes_->progress() : Progress{};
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
    if (other_call_) return other_call_;
    if (now > start + timeout_) return Absent{missing.any() ? missing : others & ~waiting};
    // A rank's death shows only when a message to it is refused.
    if (now > last_ping + std::min<std::chrono::nanoseconds>(timeout_ / 4, std::chrono::seconds(2))) {
      last_ping = now;
      send(others & ~waiting,
           {{.kind = ControlMessage::kGrowQuery, .topic = own_growth_request_, .progress = progress}});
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
  if (absent.other_call) ask({});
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
  request.invited = network_.invited();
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
  network_.void_tickets(~rendezvous.excluded);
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
