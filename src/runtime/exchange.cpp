// What an exchange's calls share: their order, their halves, and their failures.
#include "backend/cpu/host_memory.hpp"
#include "common/abort_word.hpp"
#include "common/text.hpp"
#include "fault/error_messages.hpp"
#include "runtime/impl.hpp"

namespace ferry {
namespace {

uint64_t interrupted_abort_word(const Node& node) {
  return make_abort_word(make_error_word(Failure::kInterrupted, node.group_rank), -1);
}

}  // namespace

Exchange::Impl::Lock::Lock(Impl& exchange) : exchange_(exchange) {
  if (exchange.fork_guard_.inherited()) {
    throw Error("this process was forked from the exchange's; call it there, or make a new one here");
  }
  if (exchange.holder_ == std::this_thread::get_id()) {
    throw Error(
        "the exchange was called from within its own call, as by a signal handler; raise an exception there");
  }
  exchange.mutex_.lock();
  exchange.holder_ = std::this_thread::get_id();
}

Exchange::Impl::Lock::~Lock() {
  exchange_.holder_ = std::thread::id();
  exchange_.mutex_.unlock();
}

Halves Exchange::Impl::next_halves(bool split, int sms, Stream stream) {
  if (sms < 0) reject("num_sms is ", sms, "; use a positive count, or 0 for the exchange's");
  device_->check_sms(sms, split);
  const uint64_t call = calls_ + 1;
  if (sent_[call % kSlots].receive) {
    reject("this call needs the slot of the one ", kSlots,
           " calls back, which has been sent and not received; ", "receive that one first, since at most ",
           kSlots, " calls can be open");
  }
  if (!split) return {.skips = skips_};
  const uint64_t epoch_index = call % kSlots + (device_->capture_of(stream) != 0 ? kSlots : 0);
  return {Halves::kSend, static_cast<uint8_t>(epoch_index), skips_};
}

uint64_t Exchange::Impl::remember(Stream stream, std::function<Dispatched(Stream)> receive) {
  sent_[calls_ % kSlots] = {calls_, device_->capture_of(stream), std::move(receive)};
  return calls_;
}

Dispatched Exchange::Impl::receive(uint64_t exchange, uint64_t call, Moment moment, Stream stream) {
  const Lock lock(*this);
  if (exchange != id_) reject("pending is not from this exchange; pass what its send returned");
  Sent& sent = sent_[call % kSlots];
  check_open();
  if (sent.call != call || !sent.receive) {
    reject("pending has been received already, or is from before an exclusion; receive each call once");
  }
  if (sent.capture != device_->capture_of(stream)) {
    reject("pending was sent ", sent.capture != 0 ? "in a graph capture" : "outside this graph capture",
           "; put both halves in one capture, or neither");
  }
  check_failure(moment, stream);
  Dispatched got = std::exchange(sent, {}).receive(stream);
  split_call_unawaited_ = true;
  end_call(moment);
  return got;
}

Dispatched Exchange::Impl::receive(const Pending<Dispatched>& pending, Stream stream) {
  return receive(pending.exchange_, pending.call_, Moment::kDispatch, stream);
}

void Exchange::Impl::receive(const Pending<void>& pending, Stream stream) {
  receive(pending.exchange_, pending.call_, Moment::kCombine, stream);
}

Buffer Exchange::Impl::allocate(int64_t bytes, Stream stream) {
  const Lock lock(*this);
  check_open();
  Buffer buffer = window_manager_.pool().allocate(bytes);
  if (window_manager_.pool().lent(buffer.get(), bytes)) {
    wait_for_peers(stream);
    // A capture only records the wait.
    if (device_->capture_of(stream) == 0) window_manager_.pool().take_back();
    if (device_->synchronous()) check_failure(Moment::kSynchronize);
  }
  return buffer;
}

void Exchange::Impl::wait_for_peers(Stream stream) {
  PlanCall call;
  call.step = PlanStep::kWaitForPeers;
  device_->call(stream, [&] { device_->plan(node_, call, stream); });
}

void Exchange::Impl::outlast_readers() {
  if (!std::exchange(split_call_unawaited_, false) || !node_.await_readers || lifecycle_ != Lifecycle::kOpen)
    return;
  device_->drain(false);
  if (HostMemory::load_flag(&node_.report->error_word) == 0) wait_for_peers(device_->own_stream());
}

const Route::Plan& Exchange::Impl::plan_of(const Route& route) const {
  if (route.plan_ == nullptr) reject("route is empty; pass the one that dispatch returned");
  if (route.plan_->exchange != id_) {
    reject("route belongs to another exchange; pass one that this exchange returned");
  }
  if (route.plan_->route_generation != route_generation_) {
    reject("route is from before the last exclude or include; dispatch again");
  }
  return *route.plan_;
}

void Exchange::Impl::abandon() {
  if (!fork_guard_.inherited()) raise_abort(*node_.report, interrupted_abort_word(node_));
}

void Exchange::Impl::poll_caller() {
  try {
    if (!interruption_) config_.on_wait();
  } catch (...) {
    interruption_ = std::current_exception();
    abandon();
  }
}

void Exchange::Impl::rethrow_interruption() {
  if (!interruption_) return;
  if (HostMemory::load_flag(&node_.report->error_word) != 0) {
    note_failure(Moment::kDispatch);
  } else {
    // The calls ended in time, so later ones are not to fail for it.
    clear_abort(*node_.report, interrupted_abort_word(node_));
  }
  std::rethrow_exception(std::exchange(interruption_, nullptr));
}

void Exchange::Impl::note_failure(Moment moment) {
  failure_thrown_ = true;
  step_.note_failure(moment >= Moment::kSynchronize, device_->captured());
}

void Exchange::Impl::check_failure(Moment moment, Stream stream) {
  rethrow_interruption();
  if (HostMemory::load_flag(&node_.report->error_word) != 0) {
    note_failure(moment);
    const FailureDetector::Diagnosis diagnosis = fault_manager_.diagnosis();
    const bool excludes =
        config_.auto_exclude && moment != Moment::kClose && device_->capture_of(stream) == 0;
    const std::string cause =
        diagnosis.cause.empty() && net_context() != nullptr ? net_context()->cause() : diagnosis.cause;
    try {
      throw_failure(node_, ranks_in(diagnosis.ranks), cause, excludes);
    } catch (const PeerError& error) {
      if (excludes) leave_out(check_ranks(error.ranks()));
      throw;
    }
  }
  if (mid_call_) {
    throw Error(concat("rank ", node_.group_rank,
                       ": a dispatch was cut short after it had begun to communicate. ", kRecovery));
  }
}

void Exchange::Impl::check_earlier_calls(Moment moment, Stream stream) {
  check_failure(moment, stream);
  const char* sequel =
      moment < Moment::kSynchronize ? ". The present call did nothing, and can be made again" : "";
  const uint64_t bad_calls = HostMemory::load_flag(&node_.report->bad_calls);
  if (std::exchange(bad_calls_seen_, bad_calls) != bad_calls) {
    throw Error(concat("rank ", node_.group_rank, ": in an earlier dispatch, ",
                       describe(node_.report->bad_id), ". That id selected nothing", sequel));
  }
  // Only a combine tells the other ranks of an overflow. So it must go ahead, and all then raise together.
  // After this many dispatches, none is expected.
  constexpr int kMaxUncombined = 4;
  if (moment == Moment::kCombine) return;
  check_combines(sequel, moment != Moment::kDispatch || uncombined_ >= kMaxUncombined);
}

void Exchange::Impl::check_combines(const char* sequel, bool dispatches_too) {
  Report& report = *node_.report;
  const auto take = [](uint64_t& word) {
    return HostMemory::load_flag(&word) != 0 ? HostMemory::swap(&word, 0) : 0;
  };
  const uint64_t mark = take(report.lost_rows);
  const uint64_t own = mark != 0 || dispatches_too ? take(report.overflow) : 0;
  if (mark != 0 || own != 0) {
    throw Error(concat("rank ", node_.group_rank, ": ", describe_overflow(own, mark), sequel));
  }
  if (const uint64_t cell = take(report.unsent_id); cell != 0) {
    throw Error(concat("rank ", node_.group_rank, ": ", describe_unsent_id(cell), sequel));
  }
}

void Exchange::Impl::end_call(Moment moment) {
  if (device_->synchronous()) {
    check_failure(moment);
    if (moment == Moment::kCombine) check_combines("", false);
  }
  step_.count_call();
}

void Exchange::Impl::synchronize() {
  const Lock lock(*this);
  device_->synchronize();
  if (lifecycle_ != Lifecycle::kReleased) check_open();
  check_earlier_calls(Moment::kSynchronize);
}

bool Exchange::Impl::flag_heard() {
  const uint64_t last = next_epoch() - 1;
  const Lock lock(*this);
  return last != 0 && window_manager_.read_state(&State::flagged) == last;
}

uint64_t Exchange::Impl::next_epoch() {
  synchronize();
  const Lock lock(*this);
  check_open();
  return window_manager_.read_state(&State::epoch) + 1;
}

void Exchange::Impl::finish() {
  if (fork_guard_.inherited()) return;
  const Lock lock(*this);
  outlast_readers();
  device_->drain(false);
  rethrow_interruption();
  if (lifecycle_ == Lifecycle::kOpen && !failure_thrown_ && !mid_call_) check_earlier_calls(Moment::kClose);
}

Stats Exchange::Impl::stats() {
  const Lock lock(*this);
  device_->synchronize();
  rethrow_interruption();
  Stats stats = stats_;
  window_manager_.read_totals(stats);
  stats.expert_rows.resize(max_local_experts_);
  return stats;
}

std::vector<int> Exchange::Impl::nodes() const {
  std::vector<int> nodes(node_.group_ranks);
  for (int rank = 0; rank < node_.group_ranks; ++rank) nodes[rank] = window_manager_.nodes().node_of(rank);
  return nodes;
}

Exchange::Exchange(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Exchange::Exchange(Exchange&&) noexcept = default;
Exchange::~Exchange() { Impl::dispose(impl_.release()); }

Exchange& Exchange::operator=(Exchange&& other) noexcept {
  Exchange former(std::move(other));
  impl_.swap(former.impl_);
  return *this;
}

Dispatched Exchange::dispatch(const DispatchArgs& args) { return impl_->dispatch(args); }
void Exchange::combine(const CombineArgs& args) { impl_->combine(args); }
Pending<Dispatched> Exchange::send(const DispatchArgs& args) { return impl_->send(args); }
Pending<void> Exchange::send(const CombineArgs& args) { return impl_->send(args); }
Dispatched Exchange::receive(const Pending<Dispatched>& pending, Stream stream) {
  return impl_->receive(pending, stream);
}
void Exchange::receive(const Pending<void>& pending, Stream stream) { impl_->receive(pending, stream); }
Buffer Exchange::allocate(int64_t bytes, Stream stream) { return impl_->allocate(bytes, stream); }
void Exchange::synchronize() { impl_->synchronize(); }
void Exchange::finish() { impl_->finish(); }
bool Exchange::flag_heard() { return impl_->flag_heard(); }
Stats Exchange::stats() { return impl_->stats(); }
const int32_t* Exchange::status() const { return static_cast<const int32_t*>(impl_->status().get()); }
void Exchange::abandon() { impl_->abandon(); }
int64_t Exchange::window_bytes() const { return impl_->window_bytes(); }
int Exchange::num_sms() const { return impl_->num_sms(); }
std::vector<int> Exchange::nodes() const { return impl_->nodes(); }

}  // namespace ferry
