// The public class. Each call takes the lock, and goes to the part in impl.hpp that does its job.
#include <limits>
#include <tuple>

#include "runtime/impl.hpp"
#include "runtime/link_costs.hpp"
#include "runtime/route_copies.hpp"

namespace ferry {
namespace {

/// Holds the exchange's lock. As a temporary, it holds it until the end of the statement.
struct Locked {
  explicit Locked(Exchange::Impl& impl) : impl(impl), lock(impl.context.lock) {}
  Locked(const Locked&) = delete;
  ~Locked() { impl.errors.announce_if_cut_short(); }
  Exchange::Impl* operator->() const { return &impl; }

  Exchange::Impl& impl;
  std::scoped_lock<CallLock> lock;
};

Config config_for(const Ticket& ticket, const JoinOptions& options) {
  if (options.wait_seconds) require_timeout("the timeout of join", *options.wait_seconds);
  Config config = ticket.invitation.config;
  if (!options.device.empty()) config.device = options.device;
  config.on_wait = options.on_wait;
  return config;
}

}  // namespace

Invitation read_ticket(const std::string& ticket) { return Ticket::decode(ticket).invitation; }

Exchange::Impl::Impl(const Group& group, const Config& config, const MakeDevice& make_device,
                     const FindProviders& find_providers)
    : context(group, config, make_device, find_providers),
      regrouper(context, errors, order, empty_places(group, context.ranks)),
      growth(context, errors, group) {
  context.open_windows(with_empty_places(group, context.ranks), empty_places(group, context.ranks));
}

Exchange::Impl::Impl(const Ticket& ticket, const JoinOptions& options, const MakeDevice& make_device,
                     const FindProviders& find_providers)
    : context(ticket, config_for(ticket, options), make_device, find_providers),
      regrouper(context, errors, order, RankSet().set(context.rank)),
      growth(context, errors, {}) {
  regrouper.join(options);
}

Exchange::Impl::~Impl() {
  try {
    order.drain();
  } catch (const Error&) {
    // A broken device runs no kernel, so the windows are safe to release.
  }
  errors.announce_final_stop(Stop::kClosed);
}

Exchange::Exchange(const Group& group, const Config& config)
    : impl_(std::make_unique<Impl>(group, config, device_named(config.device), providers_in_plugin)) {}
Exchange Exchange::join(const std::string& ticket, const JoinOptions& options) {
  const Ticket decoded = Ticket::decode(ticket);
  return Exchange(std::make_unique<Impl>(decoded, options, device_named(config_for(decoded, options).device),
                                         providers_in_plugin));
}
Exchange::Exchange(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Exchange::Exchange(Exchange&&) noexcept = default;

Exchange::~Exchange() {
  // A forked child's copy is left as it is. Ending it would join threads that the child lacks, and close
  // connections that the parent still uses.
  if (impl_ != nullptr && impl_->context.lock.forked()) std::ignore = impl_.release();
}

Exchange& Exchange::operator=(Exchange&& other) noexcept {
  Exchange former(std::move(other));
  impl_.swap(former.impl_);
  return *this;
}

// A decode call runs from cold caches. Flattened, its code lies in one piece, which the CPU fetches ahead.
[[gnu::flatten]] Dispatched Exchange::dispatch(const DispatchArgs& args) {
  return Locked(*impl_)->dispatcher.run(args);
}
[[gnu::flatten]] void Exchange::combine(const CombineArgs& args) { Locked(*impl_)->combiner.run(args); }
[[gnu::flatten]] Pending<Dispatched> Exchange::send(const DispatchArgs& args) {
  return {impl_->context.id, Locked(*impl_)->dispatcher.send(args)};
}
[[gnu::flatten]] Pending<void> Exchange::send(const CombineArgs& args) {
  return {impl_->context.id, Locked(*impl_)->combiner.send(args)};
}
[[gnu::flatten]] Dispatched Exchange::receive(const Pending<Dispatched>& pending, Stream stream) {
  return Locked(*impl_)->order.receive(pending.exchange_, pending.call_, Moment::kDispatch, stream);
}
[[gnu::flatten]] void Exchange::receive(const Pending<void>& pending, Stream stream) {
  Locked(*impl_)->order.receive(pending.exchange_, pending.call_, Moment::kCombine, stream);
}
bool Exchange::receive_reads_input(const DispatchArgs& args, int64_t max_tokens) {
  return Locked(*impl_)->dispatcher.receive_reads_input(args, max_tokens);
}
bool Exchange::receive_reads_input(const CombineArgs& args, int64_t max_tokens) {
  return Locked(*impl_)->combiner.receive_reads_input(args, max_tokens);
}
void Exchange::dispatch_layout(const DispatchLayoutArgs& args) {
  Locked(*impl_)->dispatcher.count_layout(args);
}

void Exchange::enable_balancing(const Balancing& balancing) {
  const Locked locked(*impl_);
  if (impl_->balancer != nullptr) reject("balancing is enabled already; make another exchange to change it");
  impl_->balancer = std::make_unique<HostBalancer>(impl_->context, impl_->errors, impl_->order,
                                                   impl_->dispatcher, balancing);
}
Routing Exchange::balance(const DispatchArgs& args, const BalanceOutputs& outputs) {
  return Locked(*impl_)->enabled_balancer().run(args, outputs);
}
Replicated Exchange::replicate(const ReplicateArgs& args) {
  const Locked locked(*impl_);
  return replicate_weights(impl_->context, impl_->dispatcher, impl_->enabled_balancer().balancing(), args);
}
void Exchange::map_pieces(const PieceMapArgs& args) { queue_piece_map(Locked(*impl_)->context, args); }

RouteDescription Exchange::describe_route(const Route& route) const {
  return description_of(Locked(*impl_)->context.routes.check(route));
}
void Exchange::copy_route(const Route& route, void* memory, Stream stream) {
  const Locked locked(*impl_);
  copy_memory(impl_->context.routes.check(route), *impl_->context.device, memory, stream);
}
Route Exchange::restore_route(const RouteDescription& description, const Buffer& memory) const {
  return route_from(Locked(*impl_)->context, description, memory);
}

Buffer Exchange::allocate(int64_t bytes, Stream stream) {
  RankContext& context = impl_->context;
  const std::scoped_lock lock(context.lock);
  context.check_open();
  DirectPool& pool = context.windows.front().pool();
  const bool for_graph = context.device->capture_of(stream) != 0;
  Buffer buffer = pool.allocate(bytes, for_graph);
  if (buffer == nullptr) {
    context.device->call(stream, [&] { buffer = context.device->allocate(bytes, stream); });
  } else if (pool.may_have_readers(buffer.get(), bytes)) {
    // An empty call makes the stream wait for those before it.
    context.device->call(stream, [] {});
    // A capture only records the wait.
    if (!for_graph) pool.clear_readers();
  }
  return buffer;
}

DirectMemory Exchange::direct_memory() {
  const Locked locked(*impl_);
  impl_->context.check_open();
  const std::shared_ptr<DirectPool> pool = impl_->context.windows.front().pool().shared_from_this();
  return {pool->begin(), pool->bytes(), [pool](int64_t bytes) { return pool->allocate_segment(bytes); }};
}

Buffer Exchange::allocate_output(int64_t bytes, Stream stream) {
  require_range("bytes", bytes, 1, std::numeric_limits<int64_t>::max());
  return impl_->context.device->allocate(bytes, stream);
}

void Exchange::synchronize() {
  const Locked locked(*impl_);
  impl_->context.device->synchronize();
  if (impl_->context.lifecycle != Lifecycle::kReleased) impl_->context.check_open();
  impl_->errors.check_earlier_calls(Moment::kSynchronize);
}

void Exchange::finish() {
  if (impl_->context.lock.forked()) return;
  const Locked locked(*impl_);
  impl_->order.drain();
  impl_->errors.rethrow_interruption();
  if (impl_->context.lifecycle == Lifecycle::kOpen && !impl_->errors.failure_known()) {
    impl_->errors.check_earlier_calls(Moment::kClose);
  }
}

Stats Exchange::stats() {
  const Locked locked(*impl_);
  impl_->context.device->synchronize();
  impl_->errors.rethrow_interruption();
  Stats stats = impl_->context.stats;
  for (const WindowManager& windows : impl_->context.windows) windows.add_totals(stats);
  stats.expert_rows.resize(impl_->dispatcher.max_local_experts());
  if (impl_->balancer != nullptr) stats.expert_rows = impl_->balancer->expert_rows();
  return stats;
}

bool Exchange::flag_heard() {
  synchronize();
  const Locked locked(*impl_);
  impl_->context.check_open();
  const WindowManager& windows = *impl_->context.current_windows;
  const uint64_t last = windows.read_state(&State::epoch);
  return last != 0 && windows.read_state(&State::flagged) == last;
}

uint64_t Exchange::call_count() {
  synchronize();
  const Locked locked(*impl_);
  impl_->context.check_open();
  uint64_t count = 0;
  for (const WindowManager& windows : impl_->context.windows) {
    count += windows.read_state(&State::epoch) - windows.first_epoch();
  }
  return count;
}

const int32_t* Exchange::status() const { return static_cast<const int32_t*>(status_buffer().get()); }
Buffer Exchange::status_buffer() const { return impl_->context.current_windows.load()->status(); }
bool Exchange::captured() const { return impl_->context.device->captured(); }
void Exchange::abandon() { impl_->errors.abandon(); }
void Exchange::announce_exit() {
  if (!impl_->context.lock.forked()) impl_->context.fault_manager.announce_exit();
}

void Exchange::exclude(const std::vector<int>& ranks) { Locked(*impl_)->regrouper.exclude(ranks); }
void Exchange::include(const std::vector<int>& ranks, bool recapture) {
  Locked(*impl_)->regrouper.include(ranks, recapture);
}
std::string Exchange::invite(int rank, const std::string& note) {
  return Locked(*impl_)->regrouper.invite(rank, note);
}
std::vector<int> Exchange::joining() const {
  // A forked child has no control thread, and may have inherited its lock.
  if (impl_->context.lock.forked()) return {};
  return ranks_in(impl_->context.fault_manager.waiting_to_return());
}
std::vector<int> Exchange::excluded() const { return Locked(*impl_)->regrouper.excluded(); }
int64_t Exchange::step() const { return impl_->context.step.get(); }
void Exchange::set_step(int64_t step) { impl_->context.step.set(step); }

void Exchange::release() { Locked(*impl_)->regrouper.release(); }
void Exchange::resume() { Locked(*impl_)->regrouper.resume(); }
void Exchange::set_remedy(const std::string& remedy) { Locked(*impl_)->context.remedy = remedy; }
void Exchange::set_masked(const std::vector<int>& ranks) { Locked(*impl_)->regrouper.set_masked(ranks); }
std::vector<int> Exchange::masked() const { return Locked(*impl_)->regrouper.masked(); }
void Exchange::apply_masks() { Locked(*impl_)->regrouper.apply_masks(); }

void Exchange::skip_silent_ranks(bool* flags) {
  const Locked locked(*impl_);
  const Node& node = impl_->context.windows.front().node();
  const bool skips = flags != nullptr && (!node.across() || node.net.layout.keeps_packets());
  impl_->order.set_skipping(skips);
  if (!skips) return;
  impl_->context.fault_manager.expect_skips();
  for (WindowManager& windows : impl_->context.windows) windows.report_skips_in(flags);
}

std::vector<int> Exchange::skipped() const {
  const Locked locked(*impl_);
  if (impl_->context.lifecycle != Lifecycle::kOpen) return {};
  RankSet ranks;
  for (const WindowManager& windows : impl_->context.windows) ranks |= windows.skipped();
  if (impl_->context.fault_manager.has_yielded()) ranks.set(impl_->context.rank);
  return ranks_in(ranks);
}

bool Exchange::in_minority() const { return impl_->regrouper.in_minority(); }
bool Exchange::failed() const { return impl_->errors.failed() || impl_->errors.has_mistake(); }
bool Exchange::awaited() const { return impl_->context.fault_manager.awaited(); }

int64_t Exchange::window_bytes() const {
  int64_t bytes = 0;
  const std::scoped_lock lock(impl_->context.windows_mutex);
  for (const WindowManager& windows : impl_->context.windows) bytes += windows.held_bytes();
  return bytes;
}

int Exchange::num_sms() const { return impl_->context.current_windows.load()->connection().num_sms; }

int Exchange::rank() const { return impl_->context.rank; }

std::vector<int> Exchange::nodes() const {
  const std::scoped_lock lock(impl_->context.windows_mutex);
  const Nodes& layout = impl_->context.current_windows.load()->nodes();
  std::vector<int> nodes(impl_->context.ranks);
  for (int rank = 0; rank < std::ssize(nodes); ++rank) nodes[rank] = layout.node_of(rank);
  return nodes;
}

Info Exchange::info() const {
  const std::scoped_lock lock(impl_->context.windows_mutex);
  const WindowManager& windows = *impl_->context.current_windows;
  return {windows.connection().max_default_sms, windows.connection().cycles_per_ns,
          windows.net_context() != nullptr ? windows.net_context()->describe() : ""};
}

double Exchange::plain_write_rate(const Group& group, int64_t bytes) {
  const Locked locked(*impl_);
  NetworkContext* net_context = impl_->context.windows.front().net_context();
  return net_context != nullptr ? net_context->plain_write_rate(group, bytes) : 0;
}

std::vector<LinkCosts> Exchange::measure_link(const Group& group) {
  const Locked locked(*impl_);
  impl_->context.check_open();
  return measure_link_costs(impl_->context, group);
}

}  // namespace ferry
