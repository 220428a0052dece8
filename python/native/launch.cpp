// All calls into the library release the GIL, because the thread that holds the exchange's lock may need it
// to allocate.
#include "launch.hpp"

#include <algorithm>

namespace ferry {
namespace {

constexpr size_t kMaxOpenCalls = 4;
constexpr auto kArena = static_cast<size_t>(Output::kRoute);

/// Constructs a bound class inside its Python object, which saves an allocation and a move.
template <class T, class... Arguments>
nb::object make_instance(Arguments&&... arguments) {
  static const nb::handle kType = nb::type<T>();
  nb::object instance = nb::inst_alloc(kType);
  new (nb::inst_ptr<T>(instance)) T(std::forward<Arguments>(arguments)...);
  nb::inst_mark_ready(instance);
  return instance;
}

nb::object imported(const char* module, const char* name) { return nb::module_::import_(module).attr(name); }

bool is_started_call(nb::handle value) {
  static const nb::handle kStartedCall = nb::type<StartedCall>();
  return value.is_valid() && value.type().is(kStartedCall);
}

/// It raises for a handle that was copied.
[[gnu::cold, gnu::noinline]] nb::object ask_for_plan(nb::handle route) {
  nb::object plan = imported("ferry_ep._results", "plan_of")(route);
  if (is_started_call(plan)) return plan;
  throw std::invalid_argument("route is not from a dispatch of this exchange; pass one that it returned");
}

/// The `StartedCall` that made the route of `call`, or null if the call makes a new route.
nb::object dispatch_of(const Launcher& launcher, nb::handle call) {
  nb::object plan = launcher.route_type.get(item(call, 0), kRoutePlan);
  if (plan.is_none()) return {};
  if (is_tensor(plan)) plan = Handle::value_of(plan);
  return is_started_call(plan) ? plan : ask_for_plan(item(call, 0));
}

const StartedCall* started_call_in(const nb::object& object) {
  return object.is_valid() ? nb::inst_ptr<StartedCall>(object) : nullptr;
}

void complete(DispatchArgs& args, nb::handle call, const StartedCall* repeated, Stream stream) {
  add_inputs(args, call);
  if (repeated != nullptr) args.route = route_of(repeated);
  args.stream = stream;
}

void complete(CombineArgs& args, nb::handle call, const StartedCall* dispatch, Stream stream) {
  args.route = route_of(dispatch);
  add_inputs(args, call);
  args.stream = stream;
}

void note_route(StartedCall& call, Dispatched got) {
  call.route = std::move(got.route);
  call.flagged = got.flagged;
}

void queue_receive_half(const Launcher& launcher, StartedCall& call, Stream stream) {
  const nb::object held = launcher.exchange();
  Exchange& exchange = *nb::inst_ptr<Exchange>(held);
  const nb::gil_scoped_release released;
  if (const auto* dispatch = std::get_if<Pending<Dispatched>>(&call.pending)) {
    note_route(call, exchange.receive(*dispatch, stream));
  } else {
    exchange.receive(std::get<Pending<void>>(call.pending), stream);
  }
}

/// Whether a field of `Dispatched` in Python holds it.
bool is_returned(Output what) {
  return what >= Output::kX || what == Output::kCounts || what == Output::kOverflow ||
         what == Output::kWeights || what == Output::kTopkIdx;
}

}  // namespace

const Route& route_of(const StartedCall* dispatch) {
  if (dispatch == nullptr || !dispatch->route) {
    throw std::invalid_argument("route is from a dispatch that has not been received; call its hook first");
  }
  return *dispatch->route;
}

nb::list StartedCall::memory() const {
  nb::list tensors;
  for (const auto& [what, tensor] : beside_arena) tensors.append(nb::make_tuple(what, tensor));
  if (arena.is_valid()) tensors.append(nb::make_tuple(nb::none(), arena));
  return tensors;
}

Launcher::Launcher(nb::handle_t<Exchange> exchange, int cuda_index)
    : device(cuda_index),
      route_type(imported("ferry_ep._results", "Route")),
      dispatched_type(imported("ferry_ep._results", "Dispatched")),
      pending_type(imported("ferry_ep._pending", "Pending")),
      exchange_(nb::borrow(exchange)) {}

nb::object Launcher::exchange() const {
  if (!exchange_.is_valid()) throw Error("the exchange is closed; make a new one");
  return exchange_;
}

void Launcher::add_open(nb::handle pending) {
  open_.push_back(nb::borrow(pending));
  // An exclusion has voided the oldest.
  if (open_.size() > kMaxOpenCalls) remove_open(open_.front());
}

void Launcher::remove_open(nb::handle pending) {
  // Its destructor can run any Python code, so that must wait until the list is whole again.
  const nb::object kept = nb::borrow(pending);
  std::erase_if(open_, [&](const nb::object& each) { return each.is(kept); });
}

nb::object Launcher::receive(nb::handle_t<StartedCall> started) {
  const auto found = std::ranges::find_if(
      open_, [&](const nb::object& each) { return nb::inst_ptr<PendingCall>(each)->started().is(started); });
  if (found == open_.end()) {
    // It throws, and says why the call is void.
    queue_receive_half(*this, *nb::inst_ptr<StartedCall>(started), nullptr);
    throw std::logic_error("the library had an open call that Python had dropped");
  }
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): receiving erases the original.
  const nb::object pending = *found;
  return nb::inst_ptr<PendingCall>(pending)->receive(pending);
}

void Launcher::visit_references(const ReferenceVisitor& visit) const {
  for (const nb::object& pending : open_) visit(pending);
}

nb::object PreparedLaunch::start(nb::handle launch, nb::object call) {
  nb::object pending = queue(launch, std::move(call));
  const PreparedLaunch& form = *nb::inst_ptr<PreparedLaunch>(launch);
  if (form.has_result_after_send || !form.split) nb::inst_ptr<PendingCall>(pending)->make_result();
  return pending;
}

nb::object PreparedLaunch::queue(nb::handle launch, nb::object call) {
  if (nb::inst_ptr<PreparedLaunch>(launch)->copies_inputs) {
    call = call_method(launch, "with_copied_inputs", call);
  }
  nb::object pending = make_instance<PendingCall>(launch, std::move(call));
  nb::inst_ptr<PendingCall>(pending)->start(pending);
  return pending;
}

bool PreparedLaunch::receive_reads_input(nb::handle launch, nb::handle call, std::int64_t max_tokens) {
  const PreparedLaunch& form = *nb::inst_ptr<PreparedLaunch>(launch);
  const nb::object dispatch = dispatch_of(form.launcher(), call);
  const nb::object exchange = form.launcher().exchange();
  return std::visit(
      [&](auto args) {
        complete(args, call, started_call_in(dispatch), form.launcher().device.current_stream());
        const nb::gil_scoped_release released;
        return nb::inst_ptr<Exchange>(exchange)->receive_reads_input(args, max_tokens);
      },
      form.args);
}

PendingCall::PendingCall(nb::handle launch, nb::object call)
    : launch_(nb::borrow(launch)), call_(std::move(call)), started_(make_instance<StartedCall>()) {}

void PendingCall::start(nb::handle self) {
  const PreparedLaunch& launch = form();
  Launcher& launcher = launch.launcher();
  const nb::object exchange = launcher.exchange();
  started_call().stream = stream_ = launcher.device.current_stream();
  allocate_ahead();
  const nb::object dispatch_object = dispatch_of(launcher, call_);
  const StartedCall* dispatch = started_call_in(dispatch_object);
  makes_route_ = dispatch == nullptr;
  if (dispatch != nullptr && dispatch->stream != stream_) call_method(launch_, "keep_route", item(call_, 0));
  std::visit([&](const auto& args) { queue(*nb::inst_ptr<Exchange>(exchange), args, dispatch); },
             launch.args);
  if (launch.split) launcher.add_open(self);
}

void PendingCall::allocate_ahead() {
  const PreparedLaunch& launch = form();
  if (launch.allocations.empty()) return;
  const TorchDevice& device = launch.launcher().device;
  const nb::handle like = item(call_, kX);
  const bool plain = device.is_plain(like);
  for (const auto& [index, wanted] : launch.allocations) {
    outputs_[index] = item(wanted, 1).is_none()
                          ? call_method(launch_, "empty_rows", like, item(wanted, 0), item(wanted, 2))
                          : device.empty_strided(like, wanted, plain);
    addresses_[index] = data_of(outputs_[index]);
  }
}

[[gnu::noinline]] void PendingCall::use_given(Output what, nb::handle tensor) {
  void* address = data_of(tensor);
  if (reinterpret_cast<std::uintptr_t>(address) % 16 != 0 &&
      nb::cast<std::int64_t>(tensor.attr("nbytes")) > 0) {
    reject("out is at ", address, "; pass a tensor that starts at a multiple of 16 bytes");
  }
  outputs_[static_cast<size_t>(what)] = nb::borrow(tensor);
  addresses_[static_cast<size_t>(what)] = address;
}

void* PendingCall::take(Output what, std::int64_t rows, std::int64_t bytes) {
  const auto index = static_cast<size_t>(what);
  if (const std::optional<void*> address = addresses_[index]; address && index != kArena) return *address;
  if (!is_returned(what) || what == Output::kOverflow) {
    StartedCall& call = started_call();
    const std::int64_t start = call.arena_bytes_needed;
    call.arena_bytes_needed += (bytes + 15) / 16 * 16;
    const std::optional<void*> arena = addresses_[kArena];
    if (arena && call.arena_bytes_needed <= form().arena_bytes) {
      call.spans[index] = {start, start + bytes};
      return static_cast<std::byte*>(*arena) + start;
    }
  }
  const nb::gil_scoped_acquire held;
  return allocate(what, rows, bytes);
}

[[gnu::noinline]] void* PendingCall::allocate(Output what, std::int64_t rows, std::int64_t bytes) {
  const nb::object tensor = launch_.attr("allocate")(call_, what, rows, bytes);
  if (!is_returned(what)) started_call().beside_arena.emplace_back(what, tensor);
  if (what != Output::kRoute) outputs_[static_cast<size_t>(what)] = tensor;
  return data_of(tensor);
}

void PendingCall::queue(Exchange& exchange, DispatchArgs args, const StartedCall* repeated) {
  complete(args, call_, repeated, stream_);
  if (!item(call_, kOutRows).is_none()) {
    use_given(Output::kX, item(call_, kOutRows));
    if (!item(call_, kOutScales).is_none()) use_given(Output::kScales, item(call_, kOutScales));
  }
  // It holds no reference, because the library copies and drops it without the GIL.
  args.allocator = [this](Output what, std::int64_t rows, std::int64_t bytes) {
    return Buffer(Buffer(), take(what, rows, bytes));
  };
  StartedCall& call = started_call();
  call.arena = outputs_[kArena];
  const bool split = form().split;
  const nb::gil_scoped_release released;
  if (split) {
    call.pending = exchange.send(args);
  } else {
    note_route(call, exchange.dispatch(args));
  }
}

void PendingCall::queue(Exchange& exchange, CombineArgs args, const StartedCall* dispatch) {
  complete(args, call_, dispatch, stream_);
  if (const std::optional<void*> out = addresses_[kNewOut]) args.out = *out;
  if (args.scalars) args.scalars->out = static_cast<float*>(addresses_[kScalarsOut].value_or(nullptr));
  if (args.given_ids) args.given_ids->scratch = static_cast<float*>(addresses_[kScratch].value_or(nullptr));
  if (const std::optional<void*> copy = addresses_[kCopyOfY]) args.copy = {*copy, args.copy.has_value()};
  StartedCall& call = started_call();
  const bool split = form().split;
  const nb::gil_scoped_release released;
  if (split) {
    call.pending = exchange.send(args);
  } else {
    exchange.combine(args);
  }
}

nb::object PendingCall::hold(bool watch) {
  // With `ready`, the experts write their rows and their signals while the call is open.
  watch = watch && (is_dispatch() || item(call_, kReady).is_none());
  const size_t last = is_dispatch() ? size_t{kChecksum} : size_t{kCombineWaitNs};
  held_.reserve(last);
  for (size_t field = 1; field <= last; ++field) {
    if (!item(call_, field).is_none()) held_.emplace_back(field, item(call_, field), watch);
  }
  // Aliases keep their shapes for the allocator, which runs in the receive half.
  if (!result_.is_valid()) call_ = call_method(launch_, "with_aliased_inputs", call_);
  return started_;
}

nb::object PendingCall::make_public(nb::handle self, nb::handle backend, nb::handle traced) {
  Launcher& launcher = form().launcher();
  const nb::object given = call_;  // Holding may replace it.
  handle_ = launcher.handles.wrap(hold(true));
  const nb::handle grad_enabled = launcher.device.grad_enabled() ? Py_True : Py_False;
  return launcher.pending_type.make({backend, given, grad_enabled, self, handle_.tensor, traced});
}

nb::object PendingCall::receive_without_gradients(nb::handle self, nb::handle public_pending) {
  Launcher& launcher = form().launcher();
  if (launcher.pending_type.get(public_pending, kPendingGradEnabled).is(Py_True) ||
      launcher.device.grad_enabled() || launcher.device.in_dispatch_mode()) {
    return nb::none();
  }
  receive_on(self, launcher.device.current_stream());
  for (const PendingSlot slot : {kPendingCall, kPendingNative, kPendingSent}) {
    launcher.pending_type.set(public_pending, slot, Py_None);
  }
  if (makes_route_) {
    // Only as a tensor can the route enter a compiled function.
    launcher.route_type.set(launcher.dispatched_type.get(result_, kRouteOfDispatched), kRoutePlan,
                            handle_.tensor);
  } else {
    launcher.handles.give_back(std::move(handle_));
  }
  return is_dispatch() ? result_ : nb::borrow(item(result_, 0));
}

nb::object PendingCall::receive(nb::handle self) {
  receive_on(self, form().launcher().device.current_stream());
  return result_;
}

void PendingCall::receive_on_send_stream(nb::handle self) { receive_on(self, stream_); }

void PendingCall::receive_on(nb::handle self, Stream stream) {
  for (const HeldInput& input : held_) input.check_unchanged(call_);
  Launcher& launcher = form().launcher();
  queue_receive_half(launcher, started_call(), stream);
  launcher.remove_open(self);
  if (stream != stream_) keep_for_other_stream(self);
  if (!result_.is_valid()) make_result();
}

[[gnu::noinline]] void PendingCall::keep_for_other_stream(nb::handle self) {
  nb::list storages;
  for (const HeldInput& input : held_) storages.append(input.storage());
  call_method(launch_, "keep_call", self, storages);
  started_call().stream.reset();
}

void PendingCall::make_result() {
  if (!is_dispatch()) {
    result_ = tuple_of(sums(), output(kScalarsOut));
    return;
  }
  nb::object route = nb::borrow(item(call_, 0));
  if (makes_route_) {
    const auto& route_type = form().launcher().route_type;
    nb::object shape = route_type.get(route, kRouteShape);
    if (form().waits_on_host) shape = call_method(launch_, "fit_to_rows", shape, outputs());
    route = route_type.make(
        {started_, shape, route_type.get(route, kRouteBackend), route_type.get(route, kRouteReplicas)});
  }
  result_ = dispatched(route);
}

void PendingCall::fill_route(nb::handle blank) const {
  const auto& route_type = form().launcher().route_type;
  route_type.set(blank, kRoutePlan, started_);
  for (const RouteSlot slot : {kRouteShape, kRouteBackend}) {
    route_type.set(blank, slot, route_type.get(item(call_, 0), slot));
  }
}

nb::object PendingCall::dispatched(nb::handle route) const {
  return form().launcher().dispatched_type.make({output(Output::kX), output(Output::kScales),
                                                 output(Output::kWeights), output(Output::kTopkIdx),
                                                 output(Output::kCounts), output(Output::kOverflow), route});
}

[[gnu::noinline]] nb::list PendingCall::outputs() const {
  nb::list tensors;
  for (size_t index = 0; index < kNumOutputs; ++index) tensors.append(output(index));
  return tensors;
}

void PendingCall::visit_references(const ReferenceVisitor& visit) const {
  for (const nb::object* each : {&launch_, &call_, &result_, &handle_.tensor}) visit(*each);
  for (const nb::object& tensor : outputs_) visit(tensor);
  for (const HeldInput& input : held_) visit(input.tensor());
}

}  // namespace ferry
