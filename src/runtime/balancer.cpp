#include "runtime/balancer.hpp"

#include <limits>

#include "runtime/sizing.hpp"

namespace ferry {
namespace {

// The rates of an H100. They are fixed, so that the plan is the same on any machine.
constexpr int64_t kNvlinkGigabytes = 450;
constexpr int64_t kNicGigabytes = 50;
constexpr int64_t kGemmGigaflops = 600'000;
constexpr int64_t kMaxExpertBytes = int64_t{1} << 40;

/// The rows that take as long as one copy of an expert, on a path of this many GB/s. A row of BF16 takes one
/// operation for each byte of the expert, and two trips over NVLink.
int32_t rows_for_copy(int64_t expert_bytes, int64_t hidden, int64_t gigabytes) {
  const int64_t row_operations = expert_bytes + 4 * hidden * kGemmGigaflops / kNvlinkGigabytes;
  return static_cast<int32_t>(
      std::max<int64_t>(expert_bytes * kGemmGigaflops / gigabytes / row_operations, 1));
}

/// The routing by which one token reaches every rank. The fast paths take up to 32 ids, and no map.
Routing to_all_ranks(int ranks) {
  return {nullptr, ranks <= 32 ? Routing::Kind::kInt32 : Routing::Kind::kMap, ranks, ranks};
}

/// At least what a dispatch of that token allocates, by rank and with a row for each rank.
int64_t bytes_to_gather(int ranks, int64_t row_bytes) {
  RouteView route;
  route.shape = check_shape(to_all_ranks(ranks), ranks, Layout::kRank);
  route.shape.node_ranks = 1;
  route.tokens = 1;
  const int64_t ids_bytes = round_up(int64_t{4} * ranks * route.shape.max_columns(), 16);
  const int64_t packet_tokens = max_packet_tokens(route.shape, kMaxSizedTokens);
  constexpr int64_t kCountsAndOverflow = 32;
  return route.place_tokens(nullptr) + route.place_rows(nullptr, ranks, packet_tokens, ids_bytes) +
         ids_bytes + kCountsAndOverflow + ranks * row_bytes;
}

}  // namespace

int64_t balanced_slots(const Balancing& balancing, int64_t ranks) {
  require_range("ranks", ranks, 1, kMaxRanks);
  require_range("num_experts", balancing.num_experts, 1, kMaxExperts);
  require_range("spare_experts", balancing.spare_experts, 1, kMaxExperts);
  require_range("expert_bytes", balancing.expert_bytes, 0, kMaxExpertBytes);
  const int64_t slots = ranks * (ceil_div(balancing.num_experts, ranks) + balancing.spare_experts);
  if (slots > kMaxExperts) {
    reject("spare_experts is ", balancing.spare_experts, ", which gives ", balancing.num_experts,
           " experts on ", ranks, " ranks ", slots, " slots; use at most ", kMaxExperts, " slots");
  }
  return slots;
}

BalanceCall make_balance_call(const Balancing& balancing, int ranks, const Routing& routing, int64_t tokens,
                              int64_t hidden) {
  // A block of 16 warps then has all its loads of a part in flight at once.
  constexpr int64_t kPartCells = 4096;
  BalanceCall call;
  call.slots_per_rank = static_cast<int32_t>(balanced_slots(balancing, ranks) / ranks);
  call.shape = check_shape(routing, ranks, Layout::kExpert);
  call.tokens = static_cast<int32_t>(tokens);
  call.parts = static_cast<int32_t>(
      std::clamp<int64_t>(ceil_div(tokens * call.shape.num_topk, kPartCells), 1, BalanceCall::kMaxParts));
  call.node_cost = rows_for_copy(balancing.expert_bytes, hidden, kNvlinkGigabytes);
  call.net_cost = rows_for_copy(balancing.expert_bytes, hidden, kNicGigabytes);
  call.routing = routing.data;
  call.wide_ids = routing.kind == Routing::Kind::kInt64;
  return call;
}

HostBalancer::HostBalancer(RankContext& context, ErrorReporter& errors, CallOrder& order,
                           HostDispatcher& dispatcher, const Balancing& balancing)
    : context_(context),
      device_(*context.device),
      order_(order),
      dispatcher_(dispatcher),
      balancing_(balancing),
      node_of_(context.ranks) {
  const int ranks = context.ranks;
  const BalanceCall blank =
      make_balance_call(balancing, ranks, {nullptr, Routing::Kind::kMap, 0, balancing.num_experts}, 0, 1);
  local_experts_ = blank.shape.experts_on(context.rank);
  const int64_t row_bytes = blank.row_words() * int64_t{4};
  const int64_t parts_bytes = int64_t{4} * BalanceCall::kMaxParts * blank.shape.experts;
  int64_t bytes = 0;
  const auto place = [&](int64_t size) { return std::exchange(bytes, bytes + round_up(size, kLineBytes)); };
  place(ranks * int64_t{4});  // The nodes come first.
  const int64_t routing_at = place(ranks * int64_t{4});
  const int64_t arrivals_at = place(8);
  const int64_t totals_at = place(blank.shape.experts_per_rank * int64_t{8});
  std::vector<int32_t> initial(bytes / 4);
  const int64_t counts_at = place(parts_bytes);
  const int64_t row_at = place(row_bytes);
  const int64_t gather_at = place(bytes_to_gather(ranks, row_bytes));

  gather_.routing = to_all_ranks(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    initial[routing_at / 4 + rank] = gather_.routing.kind == Routing::Kind::kMap ? -1 : rank;
  }
  Stream stream = device_.own_stream();
  device_.call(stream, [&] {
    buffer_ = device_.allocate(bytes, stream);
    device_.copy(buffer_.get(), initial.data(), std::ssize(initial) * 4, stream);
  });
  device_.synchronize();

  auto* base = static_cast<std::byte*>(buffer_.get());
  memory_.node_of = at_offset<int32_t>(base, 0);
  memory_.arrivals = at_offset<uint64_t>(base, arrivals_at);
  memory_.total_rows = at_offset<uint64_t>(base, totals_at);
  memory_.part_counts = at_offset<int32_t>(base, counts_at);
  memory_.own_counts = at_offset<int32_t>(base, row_at);
  gather_memory_ = {base + gather_at, base + bytes};
  gather_.x = {memory_.own_counts, 1, row_bytes, Type::kByte};
  gather_.routing.data = base + routing_at;
  gather_.layout = Layout::kRank;
  gather_.capacity = ranks;
  gather_.auxiliary = true;
  gather_.agreed =
      concat("the experts to balance=", balancing.num_experts, ";spare_experts=", balancing.spare_experts,
             ";expert_bytes=", balancing.expert_bytes);
  errors.set_balancing(blank.shape.experts, blank.slots());
  update_nodes();
}

/// A new process can change the nodes. No kernel reads them then, since the ranks have just regrouped.
void HostBalancer::update_nodes() {
  const Nodes& nodes = context_.windows.front().nodes();
  bool changed = false;
  for (int rank = 0; rank < context_.ranks; ++rank) {
    changed |= std::exchange(node_of_[rank], nodes.node_of(rank)) != nodes.node_of(rank);
  }
  if (changed) device_.write(buffer_.get(), node_of_.data(), std::ssize(node_of_) * 4);
}

HostBalancer::Position HostBalancer::position(Stream stream) const {
  return {order_.calls(), context_.routes.generation(), device_.capture_of(stream)};
}

/// Rejects now what the dispatch would, since the counts are sent before it.
BalanceCall HostBalancer::check(const DispatchArgs& args, const BalanceOutputs& outputs) {
  if (args.route) reject("route is set, but a repeated dispatch keeps its slots; make it without balance");
  if (args.routing.num_experts != balancing_.num_experts) {
    reject("num_experts is ", args.routing.num_experts, "; pass the ", balancing_.num_experts,
           " that enable_balancing was given");
  }
  if (order_.skipping()) {
    reject("calls skip silent ranks, so the ranks could make different plans; end that, or do not balance");
  }
  dispatcher_.receive_reads_input(args, 0);
  require_range("num_sms", args.num_sms, 0, std::numeric_limits<int>::max());
  device_.check_sms(args.num_sms, true);

  BalanceCall call =
      make_balance_call(balancing_, context_.ranks, args.routing, args.x.count, args.x.columns);
  const Shape& shape = call.shape;
  const int64_t cells = args.x.count * shape.num_topk;
  check_pointer("outputs.routing", outputs.routing, cells, shape.is_map ? 1 : call.wide_ids ? 8 : 4);
  check_pointer("outputs.slot_experts", outputs.slot_experts, call.slots(), sizeof(int32_t));
  if (cells > 0 && outputs.routing == args.routing.data) {
    reject("outputs.routing is the routing itself; pass other memory");
  }
  if (outputs.expert_rows != nullptr) check_pointer("outputs.expert_rows", outputs.expert_rows, 1, 4);
  if (outputs.weights != nullptr) {
    if (!shape.is_map || !args.weights) {
      reject("outputs.weights is set, but the routing is not a map with weights; leave it out");
    }
    check_pointer("weights", *args.weights, cells, sizeof(float));
    check_pointer("outputs.weights", outputs.weights, cells, sizeof(float));
    call.weights = *args.weights;
  }
  call.rank = context_.rank;
  const int usual_sms = context_.windows.front().connection().num_sms;
  call.sms = args.num_sms > 0 ? std::min(args.num_sms, usual_sms) : usual_sms;
  call.out = outputs;
  return call;
}

Routing HostBalancer::run(const DispatchArgs& args, const BalanceOutputs& outputs) {
  BalanceCall call = check(args, outputs);
  // If the last dispatch was refused, the peers have this rank's counts already, and wait in that dispatch.
  // Any plan serves any routing, since it only says where an expert's rows are cut.
  const bool gathers = gathered_at_ != position(args.stream);
  order_.require_free(order_.calls() + 1);
  if (gathers) order_.require_free(order_.calls() + 2);

  update_nodes();
  const Node& node = context_.windows.front().node();
  call.memory = memory_;
  device_.call(args.stream, [&] { device_.balance(node, call, args.stream); });
  if (gathers) gather_counts(call, args.stream);
  call.step = BalanceCall::Step::kAssign;
  call.memory = memory_;
  if (!gathers) call.memory.total_rows = nullptr;
  device_.call(args.stream, [&] { device_.balance(node, call, args.stream); });
  return {outputs.routing, args.routing.kind, args.routing.topk, call.slots()};
}

void HostBalancer::gather_counts(const BalanceCall& call, Stream stream) {
  std::span<std::byte> free = gather_memory_;
  DispatchArgs args = gather_;
  args.stream = stream;
  args.num_sms = call.sms;
  args.allocator = [&free](Output /*what*/, int64_t /*rows*/, int64_t bytes) {
    const auto size = static_cast<size_t>(round_up(bytes, 16));
    if (size > free.size()) throw std::logic_error("gathering the counts takes more memory than it has");
    return Buffer(Buffer(), std::exchange(free, free.subspan(size)).data());
  };
  const Dispatched got = dispatcher_.run(args);
  memory_.all_counts = static_cast<const int32_t*>(got.x.get());
  memory_.num_sources = static_cast<const int32_t*>(got.counts.get());
  gathered_at_ = position(stream);
}

std::vector<int64_t> HostBalancer::expert_rows() const {
  std::vector<int64_t> rows(local_experts_);
  if (!rows.empty()) device_.read(rows.data(), memory_.total_rows, std::ssize(rows) * 8);
  return rows;
}

}  // namespace ferry
