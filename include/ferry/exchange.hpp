// Dispatch and combine between the ranks of a group.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ferry/balancing.hpp"
#include "ferry/error.hpp"
#include "ferry/group.hpp"
#include "ferry/types.hpp"

namespace ferry {

/// FERRY_TIMEOUT in seconds, or `otherwise` if it is not set. Set-up reports a bad value.
FERRY_API double default_timeout(double otherwise = 300);

/// The batch that a window should dispatch in one round, in a 2-byte type.
struct Sizing {
  std::int64_t ranks = 0;
  std::int64_t num_experts = 0;
  std::int64_t hidden = 0;
  std::int64_t topk = 0;
  std::int64_t max_tokens = 0;
};

struct Config {
  std::string device = "cuda";  ///< "cuda" (the current device), "cuda:N" or "cpu".
  /// The size of each rank's window, equal on all ranks: see `window_bytes_for`. Any batch fits any
  /// window that holds seven tokens; a larger batch takes more rounds. A local pass adds up to as much again,
  /// and at most 128 MB: see FERRY_LOCAL_PASS in docs/settings.md.
  std::int64_t window_bytes = std::int64_t{128} << 20;
  std::int64_t direct_bytes = 0;  ///< The pool behind `Exchange::allocate`, on top of the window.
  int num_sms = 0;                ///< The most SMs that a call occupies; 0 asks the bandwidth model.
  /// The longest single wait for a peer, without the time in which this process is stopped.
  double timeout_seconds = default_timeout();

  /// Between nodes: "libfabric[:PROVIDER]", "nixl[:BACKEND]", "nvshmem", "gin", or "auto" for FERRY_TRANSPORT
  /// or else the best.
  std::string transport = "auto";
  /// Cuts each discovered node into nodes of this size, so that one machine can stand for a cluster.
  /// FERRY_RANKS_PER_NODE replaces the default.
  int ranks_per_node = kMaxNodeRanks;
  /// The most that goes to another node at once; 0 for the default. See `message_bytes_for`.
  std::int64_t message_bytes = 0;

  /// The call that throws a `PeerError` has excluded its ranks first. Equal on all ranks.
  bool auto_exclude = false;
  /// Runs every 50 ms or so in a thread that waits for peers. If it throws, as on Ctrl-C, the wait ends with
  /// that exception, and the open calls fail on all ranks.
  std::function<void()> on_wait{};

  /// If a call's rows or routing are too wide for the window, all ranks open a larger one, and the call goes
  /// ahead. Routes, pending calls and graphs stay valid, since the older windows stay open. The exchange
  /// keeps its `Group` for this. Growth is an `Error` in a graph capture, and while ranks are excluded. Equal
  /// on all ranks.
  bool grow = false;

  /// If it has at most 1,024 tokens, the window and the messages are made large enough for the rows of such a
  /// batch to travel between the halves of its calls, whatever the routing. Equal on all ranks, like the
  /// next.
  std::optional<Sizing> low_latency{};
  bool low_latency_round_once = false;  ///< Also if its combine has `Summation::kOnce`.

  /// The number of ranks that the exchange can have, or 0 for the group's size. The places after the group's
  /// start out excluded, for `Exchange::invite`. They count wherever ranks do: they own experts, and are
  /// among a `Sizing`'s ranks. Equal on all ranks.
  int max_ranks = 0;

  /// Says that batches beyond `low_latency` will come too, so that by default they take a local pass.
  bool large_batches = false;
};

/// What a ticket of `Exchange::invite` tells its holder.
struct Invitation {
  int rank = 0;
  /// The inviter's, with `max_ranks` set, and with "cpu" or "cuda" as its device.
  Config config{};
  std::string note{};
};

/// Local, and leaves the ticket valid. Throws `std::invalid_argument` if it is damaged, or of another
/// version.
FERRY_API Invitation read_ticket(const std::string& ticket);

struct JoinOptions {
  std::string device{};  ///< As in `Config`, and of the group's kind. By default the CPU, or the current GPU.
  /// Whether to wait until the members include this rank. If not, the exchange is returned as an excluded
  /// rank's, and waits in its own `include`.
  bool wait = true;
  std::optional<double>
      wait_seconds{};               ///< The limit of that wait. By default three of the group's timeouts.
  std::function<void()> on_wait{};  ///< As in `Config`.
};

/// A `Config::window_bytes` for this batch. It also fits FP32 rows and a routing map.
FERRY_API std::int64_t window_bytes_for(const Sizing& sizing);
/// A `Config::message_bytes` for the same. It is 0 unless the rows or the routing are very wide.
FERRY_API std::int64_t message_bytes_for(const Sizing& sizing);

/// Whether this build has CUDA kernels. Loads nothing.
FERRY_API bool built_with_cuda();

/// Where one dispatch put its rows. It can be copied and used any number of times, and must outlive
/// the work queued with it unless its memory is freed in stream order, as the default allocator's is.
class Route {
 public:
  struct Plan;

  Route() = default;

 private:
  std::shared_ptr<const Plan> plan_;
};

/// A route that is apart from its exchange: see `Exchange::copy_route`.
struct RouteDescription {
  std::vector<std::int64_t> numbers;  ///< The first identifies the exchange.
  std::int64_t bytes = 0;             ///< Of its memory, a multiple of 16.
};

struct DispatchArgs {
  /// Where a new dispatch with a `capacity` marks the top-k entries that it drops on this rank.
  struct Dropped {
    void* table = nullptr;    ///< [ranks, tokens, local experts] bytes, or null. It only writes ones.
    std::int64_t tokens = 0;  ///< A rank's later tokens are not marked.
  };

  Rows x{};
  std::optional<Rows> scales{};         ///< A second matrix that travels with `x`, row for row.
  Quantize quantize = Quantize::kNone;  ///< Makes the scales, in place of `scales`.
  const float* global_scale = nullptr;  ///< For NVFP4: one factor of all scales, on the device. Null is 1.
                                        ///< Its value must be equal on all ranks.
  ScaleLayout scale_layout = ScaleLayout::kRow;

  Routing routing{};
  /// FP32, dense, shaped like the routing. Given on all ranks or on none.
  std::optional<const float*> weights{};
  Layout layout = Layout::kExpert;
  std::int64_t align = 1;  ///< Each expert starts at a multiple of this row; the padding is zero.
  /// Fixes the number of output rows and removes the host wait. The masked layout needs it, and gives that
  /// many to each local expert. If more rows come, the combine gives NaN, and an `Error` follows once on all
  /// ranks.
  std::optional<std::int64_t> capacity{};
  /// Repeats an earlier dispatch with no host wait. It replaces the routing, layout, align and capacity.
  std::optional<Route> route{};
  bool zero_unused = false;  ///< Also zero the rows of `x` and `scales` that `capacity` leaves unused.
  bool sources = false;      ///< Also return `Dispatched::sources`. A repeated dispatch leaves them empty.
  /// int64 [ranks], or null. A call of one round adds the nanoseconds that it waited for each rank's batch.
  /// All of other nodes count as late as the last of them.
  std::int64_t* wait_ns = nullptr;

  int num_sms = 0;  ///< In place of the exchange's, for this call.
  Stream stream = nullptr;
  Allocator allocator{};  ///< By default the heap, or `cudaMallocAsync` on `stream`.

  bool drop = false;     ///< Rows beyond `capacity` are no error: they are dropped, and left out of combine.
  bool counted = false;  ///< With `route`: also return `topk_idx`, `counts` and `overflow`.
  /// More that must be equal on all ranks, as "name=value;name=value". A mismatch is an error that names it.
  std::string agreed{};
  /// For a whole call with a host wait: [tokens, ranks] bytes on the device, non-zero where the caller
  /// expects a token to go. If the routing differs, the call raises `flag`.
  const void* expected_ranks = nullptr;
  bool flag = false;  ///< The ranks with a host wait learn of it from `Dispatched::flagged`.
  Dropped dropped{};
  /// The rows are no batch, but such as counts or weights, and always fit `capacity`. No combine is expected,
  /// and the call leaves an earlier dispatch's overflow for its combine to report.
  bool auxiliary = false;
  /// One word on the device that must be equal on all ranks, or null. In `agreed`, the value "#" stands for
  /// it. Not with `global_scale`.
  const std::uint32_t* checksum = nullptr;
};

/// Valid in stream order. The matrices are dense, but for scales in another `ScaleLayout`.
struct Dispatched {
  /// Where the rows came from, in int32. Nothing is written for a row that no token fills.
  struct Sources {
    Buffer counts;   ///< [ranks]: the tokens that each rank sent here, dropped or not.
    Buffer tokens;   ///< [rows]: the token's index on its rank.
    Buffer columns;  ///< Not by rank. [rows]: the column of the ids, or for a map the local expert.
    /// Not by rank. [local experts, ranks, 2]: how many rows each rank gave the expert, and the first of
    /// them. In the masked layout that counts from the expert's first row.
    Buffer ranges;
  };

  std::int64_t rows = 0;
  Buffer x;
  Buffer scales;
  /// FP32: [rows] by expert; shaped like `topk_idx` by rank, and 0 where that is -1.
  Buffer weights;
  /// By rank only: local expert ids or -1, as [rows, topk] of the ids' type, or for a map as int32
  /// [rows, local experts]. A repeated dispatch leaves this and the next two empty, unless it is `counted`.
  Buffer topk_idx;
  Buffer counts;    ///< int32 [local experts]: unpadded rows.
  Buffer overflow;  ///< int32 [1]: rows beyond the capacity.
  Sources sources;
  Route route;
  bool flagged = false;  ///< After a host wait: whether any rank raised `DispatchArgs::flag`.
};

struct CombineArgs {
  /// Values that go back to the tokens' ranks beside the rows, such as the weights' gradients.
  struct Scalars {
    const float* in = nullptr;  ///< Shaped like `Dispatched::weights`.
    float* out = nullptr;       ///< Shaped like the routing; 0 where nothing was selected or kept.
    /// By rank, with ids: each column is the sum over the token's ranks, and not its own rank's value.
    bool summed = false;
  };

  /// Lets the call start on an expert's rows while other experts still run, on another stream.
  struct Ready {
    const std::int32_t* signals = nullptr;  ///< [local experts], on the device.
    std::int32_t value = 1;                 ///< What a signal holds once the expert's rows are written.
    /// In the masked layout: if not 0, each block of this many rows has a signal, as [local experts, blocks].
    std::int64_t block_rows = 0;
  };

  /// The ids that `topk_weights` belong to, if they may differ from the dispatch's. A token's row counts only
  /// if its expert is among them, in any column. An id that the dispatch lacked is a later `Error`.
  struct GivenIds {
    Routing ids{};             ///< Its `num_experts` is ignored.
    float* scratch = nullptr;  ///< Shaped like the dispatch's routing, and in use until the call has run.
  };

  /// Memory into which the send half copies the rows of `y` that the receive half would read.
  struct Copy {
    void* rows = nullptr;  ///< Dense, shaped like `y`, and aligned to 16.
    bool always = false;   ///< Copy all that hold a token, even if the receive half reads none.
  };

  Rows y{};  ///< In the dispatch's row order. Memory from `Exchange::allocate` is read in place.
  Route route{};
  void* out = nullptr;               ///< Dense [tokens, y.columns], of `y`'s type.
  const float* weights = nullptr;    ///< One factor per row of `y`, or null for a plain sum.
  std::optional<Scalars> scalars{};  ///< Given on all ranks or on none, and not with `kOnce` or `kFlat`.
  Stream stream = nullptr;
  std::optional<Ready> ready{};
  /// Across nodes, a small batch sends each rank's partial sums at once, and not their sum over the node.
  /// That takes more bytes and fewer steps. A call in halves does so anyway, and so does a batch of up to 8
  /// tokens. Equal on all ranks.
  bool rank_partials = false;
  int num_sms = 0;  ///< In place of the exchange's, for this call.

  Summation summation = Summation::kByRank;  ///< Equal on all ranks.
  /// With `kOnce`, in place of `weights`, and not by rank: this rank's factors, shaped like its routing.
  const float* topk_weights = nullptr;
  /// Each null, or shaped like `out`. A token's sum starts with them. Within one node, `out` can be one.
  std::array<const void*, 2> biases{};
  std::int64_t* wait_ns = nullptr;  ///< As in a dispatch.

  std::optional<GivenIds> given_ids{};  ///< With `topk_weights`, which are then shaped like these ids.
  std::optional<Copy> copy{};           ///< For `send`. With it, `y` is free to change after the send half.
  bool flag = false;                    ///< All ranks can learn of it from `Exchange::flag_heard`.

  /// With `kFp8`, each rank's share of a token's sum is quantised, and across nodes each node's too. That
  /// halves the bytes of a 2-byte type. It needs `kByRank`, and takes no biases or scalars. Equal on all
  /// ranks.
  Quantize quantize = Quantize::kNone;

  /// If not 0, the last level of each token's sum is left to the caller, and `out` is [tokens, terms,
  /// y.columns]. It gets the token's *terms* in the order of `summation`, and zeros in its other rows. A term
  /// is a row for `kOnce`, a node's sum for `kByColumn` across nodes, and otherwise a rank's. Top-k terms are
  /// always enough. Not with `kByRank`, `topk_weights` or biases. The ranks may differ in this.
  int terms = 0;
};

/// For `Exchange::replicate`. The type, the columns and `hidden` are equal on all ranks.
struct ReplicateArgs {
  Rows weights{};  ///< Dense, with a row for each local expert.
  /// What `Exchange::balance` wrote to `BalanceOutputs::slot_experts`. The ranks compare it.
  const std::int32_t* slot_experts = nullptr;
  /// Of the window's `Sizing`. An expert travels in equal pieces of at most so many columns.
  std::int64_t hidden = 0;
  int num_sms = 0;  ///< In place of the exchange's, for this call.
  Stream stream = nullptr;
  Allocator allocator{};  ///< As in a dispatch.
};

/// Valid in stream order.
struct Replicated {
  Buffer weights;  ///< Dense [spare slots, columns]. The row of an empty slot is undefined.
  Rows pieces;     ///< The same memory, as the rows of `route`.
  /// Its combine takes the replicas' gradients, shaped like `pieces`, and gives [local experts, columns].
  Route route;
};

/// For `Exchange::dispatch_layout`, which counts where a routing would send its tokens.
struct DispatchLayoutArgs {
  Routing routing{};  ///< Ids, and not a map. An id out of range counts nowhere.
  std::int64_t tokens = 0;
  int ranks = 1;       ///< Of any group, which need not be the exchange's.
  int node_ranks = 1;  ///< Each run of this many ranks is also counted as one node.
  /// [experts + ranks + nodes]: the top-k entries of each expert, then the tokens for each rank and each
  /// node.
  std::int32_t* counts = nullptr;
  void* in_rank = nullptr;  ///< [tokens, ranks] bytes: 1 where the token goes to the rank, and else 0.
  Stream stream = nullptr;
};

/// A call whose send half is queued. Its arguments' memory must stay as it is until the receive half has run.
template <class Result>
class Pending {
 public:
  Pending() = default;

 private:
  friend class Exchange;
  Pending(std::uint64_t exchange, std::uint64_t call) : exchange_(exchange), call_(call) {}

  std::uint64_t exchange_ = 0;
  std::uint64_t call_ = 0;
};

/// Running totals for one rank.
struct Stats {
  std::int64_t dispatches = 0;
  std::int64_t combines = 0;
  std::int64_t host_waits = 0;
  /// Calls in halves that fell back to high-throughput mode, so that their rows moved in the receive half.
  std::int64_t fallbacks = 0;
  /// Rows, lists and flags that this rank read from or wrote to other ranks' windows.
  std::int64_t link_bytes = 0;
  std::int64_t net_bytes_sent = 0;  ///< In all writes to other nodes.
  std::int64_t net_writes = 0;      ///< Those that carried rows or lists.
  /// By rank: how long this rank's calls waited for it to begin them. A rank of another node counts only at
  /// its relay. Waits of a few microseconds are left out, and in a small batch on a GPU the first 0.1 ms or
  /// so.
  std::vector<std::int64_t> wait_ns{};
  /// By local expert: how often new dispatches chose it, dropped rows too. With balancing, those that were
  /// balanced, wherever the rows went.
  std::vector<std::int64_t> expert_rows{};
  /// From when each local pass of this rank was due until all ranks had ended theirs. Those that overlap the
  /// link do not count.
  std::int64_t local_pass_ns = 0;
};

/// What set-up found.
struct Info {
  int max_default_sms = 0;  ///< The most SMs that a call can take and leave room for other kernels; 0 on CPU.
  double cycles_per_ns = 1;  ///< Of the GPU's clock.
  std::string network{};     ///< The path to other nodes, in words. It is empty within one node.
};

/// What one SM, or a CPU rank's thread, pays to reach the memory of a rank of its node.
struct LinkCosts {
  int target = 0;
  double load_ns = 0;        ///< Of a load that waits for the one before it.
  double idle_fence_ns = 0;  ///< Of a system fence with no write outstanding. A CPU rank needs no fence.
  double fence_ns = 0;       ///< Of one that follows 14 KB of writes.
  double read_rate = 0;      ///< In bytes a second, like the next.
  double write_rate = 0;
  bool verified = false;  ///< Whether all that was written came back.
};

/// The direct pool, for a framework that hands out memory itself, as torch's caching allocator does.
struct DirectMemory {
  const void* begin = nullptr;
  std::int64_t bytes = 0;
  /// Gives a part that is aligned to 512, or null if there is no room. It leaves alone what
  /// `Exchange::allocate` has ever used. It works in any thread and during any call, and waits for no stream.
  std::function<Buffer(std::int64_t bytes)> allocate_segment;
};

/// Construction, `dispatch` and `combine` are collective: all ranks make the same calls in the same
/// order. On CUDA a call only queues work, so a failure of that work is thrown by a later call or by
/// `synchronize`, and the failed call's rows are filled with NaN.
class FERRY_API Exchange {
 public:
  class Impl;

  Exchange(const Group& group, const Config& config);
  /// In a new process, which needs no group: takes the place that a ticket of `invite` is for. It prepares
  /// while the members go on with their calls. If it fails before it has reached them, the ticket stays
  /// valid.
  static Exchange join(const std::string& ticket, const JoinOptions& options = {});
  explicit Exchange(std::unique_ptr<Impl> impl);
  Exchange(Exchange&&) noexcept;
  Exchange& operator=(Exchange&&) noexcept;
  /// Waits for this rank's queued work, and releases its windows.
  ~Exchange();

  // Calls.

  Dispatched dispatch(const DispatchArgs& args);
  void combine(const CombineArgs& args);

  /// The same calls in two halves, with no SM held between them. A call must be received before the fourth
  /// call after it starts. The allocator runs in `send` if there is a capacity or a route, else in `receive`.
  Pending<Dispatched> send(const DispatchArgs& args);
  Pending<void> send(const CombineArgs& args);
  Dispatched receive(const Pending<Dispatched>& pending, Stream stream = nullptr);
  void receive(const Pending<void>& pending, Stream stream = nullptr);
  /// Whether the receive half of this call may read its inputs, if no rank has more than `max_tokens`. If
  /// not, they are free to change after the send half. It sends nothing, but makes the window grow as the
  /// call would.
  bool receive_reads_input(const DispatchArgs& args, std::int64_t max_tokens);
  bool receive_reads_input(const CombineArgs& args, std::int64_t max_tokens);
  /// Local. It also works after a failure.
  void dispatch_layout(const DispatchLayoutArgs& args);

  // Balancing: see ferry/balancing.hpp.

  /// Local, once, and outside a graph capture. Size the window for `balanced_slots` experts.
  void enable_balancing(const Balancing& balancing);
  /// Collective, with no host wait, and one of the four calls that can be open. Plans replicas for the new
  /// dispatch `args`, and returns the routing by slots that must take the place of its own. That dispatch
  /// must be the next call. If it is refused, the next `balance` sends nothing, and keeps this plan.
  Routing balance(const DispatchArgs& args, const BalanceOutputs& outputs);
  /// Collective, with no host wait. Copies the weights of the experts that a plan put into this rank's spare
  /// slots. It counts as a dispatch.
  Replicated replicate(const ReplicateArgs& args);
  /// Local, and needs no balancing. The first step of `replicate`, for a caller that makes the dispatch.
  void map_pieces(const PieceMapArgs& args);

  // Copies of routes, for a caller that moves them, as to the host and back. These calls are local.

  RouteDescription describe_route(const Route& route) const;
  /// `memory` is on the device, and has the bytes of the route's description.
  void copy_route(const Route& route, void* memory, Stream stream = nullptr);
  /// A route that uses `memory`, which is aligned to 16 and holds what `copy_route` wrote. The first route
  /// may be gone, and may be from another exchange of the same ranks and nodes.
  Route restore_route(const RouteDescription& description, const Buffer& memory) const;

  // Memory.

  /// Window memory for the experts' output, which combine then reads in place. Once freed it can be
  /// handed out again at once, so use it on one stream. If a receive half on another stream reads it,
  /// `stream` waits for that. What was allocated in a graph capture goes only to later captures, and if that
  /// leaves no room, the result is ordinary memory.
  Buffer allocate(std::int64_t bytes, Stream stream = nullptr);
  /// Ask again after a regrouping, which may move the pool.
  DirectMemory direct_memory();
  /// Memory from the default `Allocator`, which on CPU reuses large blocks. An `Allocator` may call this.
  Buffer allocate_output(std::int64_t bytes, Stream stream = nullptr);
  /// Waits for this rank's queued calls, and frees its windows. Calls need a `resume` first.
  void release();
  /// Collective, without the group. Routes stay valid.
  void resume();

  // The state of queued calls.

  /// Waits for this rank's queued calls, and throws if one failed.
  void synchronize();
  /// Like `synchronize`, but throws only a failure that no call has thrown yet. For the end of a job.
  /// If a call was ever captured in a graph, it waits for the whole GPU, as the destructor does.
  void finish();
  /// Waits for this rank's queued calls.
  Stats stats();
  /// Like `synchronize`. Returns whether any rank passed `flag` to the last call, a whole combine.
  bool flag_heard();
  /// Like `synchronize`. Returns the calls since the windows were made, with those that graphs have replayed.
  std::uint64_t call_count();
  /// Whether a call has failed since the last regrouping, or has met a bad id or lost rows and no call has
  /// thrown that yet. It does not wait for the queued calls.
  bool failed() const;
  /// Whether any call was ever captured in a graph.
  bool captured() const;
  /// On the device, at one address for good: 0, or 1 from the step that fails until `exclude` or `include`.
  const std::int32_t* status() const;
  /// The same memory, which this keeps alive beyond the exchange.
  Buffer status_buffer() const;
  /// In any thread: makes the calls that are waiting for peers fail, so that the exchange can close at once.
  void abandon();
  /// In any thread, for a process that is about to end and may not run the destructor. Once it has ended, the
  /// peers' calls that wait for it fail within seconds, as after the destructor.
  void announce_exit();

  // Excluding ranks.

  /// Carries on without these ranks as well: their experts drop out. Every rank that remains calls it, and
  /// waits up to three timeouts for the others, without the group. It clears any failure, so it also serves
  /// with no ranks. Routes and pending calls become void. A rank that names itself leaves at once.
  ///
  /// Throws a `PeerError` that names this rank if it cannot reach most of the ranks that may be running.
  /// Throws an `Error`, after regrouping, if the ranks may be in different steps and none has called
  /// `set_step`.
  void exclude(const std::vector<int>& ranks);
  /// Like `exclude`, but lets these ranks back in. They call it too, or `join`. If one does not come, or
  /// fails in set-up, the members carry on without it, and throw a `PeerError` that names it unless they
  /// `auto_exclude`.
  ///
  /// A new process on another host than its place's node changes the `nodes`, and so voids captured graphs.
  /// If a member has captured any, such a process is refused, unless that member passes `recapture`. Its
  /// graphs may then be void even if the process is dropped.
  void include(const std::vector<int>& ranks, bool recapture = false);
  /// Local. Returns a ticket for the place of an excluded rank: a secret, which is good for one `join` while
  /// this rank is a member. It carries the `note`, of up to 4,096 bytes.
  std::string invite(int rank, const std::string& note = "");
  /// In any thread: the excluded ranks that wait to be included. New processes among them have prepared.
  std::vector<int> joining() const;
  std::vector<int> excluded() const;
  /// The step that the program is in, as it has set it; at first 0. After any regrouping it is the lowest
  /// among the survivors, who must all go on from there: they can hear of a failure in different steps.
  std::int64_t step() const;
  void set_step(std::int64_t step);
  /// For a library whose users cannot call `exclude`: a failed call's error ends in this, in place of that
  /// advice.
  void set_remedy(const std::string& remedy);

  // Masks, for ranks that each decide alone, and at different times, whom to leave out. They need
  // `auto_exclude`. A mask does not change the routing: the caller replaces its ids on masked ranks with -1.

  /// Local. A regrouping excludes a rank at once if all who remain mask it, and lets one back in if none
  /// does. A rank that fails becomes masked.
  void set_masked(const std::vector<int>& ranks);
  std::vector<int> masked() const;
  /// Regroups now. The others join when their next call would wait for this rank, and throw a `PeerError`
  /// with no ranks. One that does not come within the timeout is excluded.
  void apply_masks();
  /// From now on, low-latency calls go on without a silent rank, and set its entry in `flags`, which is
  /// [ranks] on the device and outlives them. Null ends this for later calls, which fail while any rank is
  /// skipped. Without `auto_exclude`, all ranks must call it alike, and across nodes it has no effect. Nor
  /// has it over libfabric's shm.
  void skip_silent_ranks(bool* flags);
  /// The ranks skipped since the last regrouping, with this rank if the others skip it or have regrouped
  /// without it. Between calls.
  std::vector<int> skipped() const;
  /// Whether this rank is out because it could not reach the others, and not because they excluded it.
  bool in_minority() const;
  /// In any thread: whether a peer that has failed is waiting for this rank to regroup.
  bool awaited() const;

  // Properties.

  /// All the memory that the exchange holds on this rank.
  std::int64_t window_bytes() const;
  /// 0 on CPU.
  int num_sms() const;
  int rank() const;
  /// Each rank's node. Nodes are numbered in the order of their lowest ranks. A new process can change them.
  std::vector<int> nodes() const;
  Info info() const;
  /// Collective, for benchmarks. Writes about `bytes` from host memory to the other nodes with no protocol,
  /// and returns the bytes a second that this rank sent. It is 0 within one node, and if kernels post the
  /// writes.
  double plain_write_rate(const Group& group, std::int64_t bytes);
  /// Collective, with no rank excluded. The ranks of a node take turns. Returns the costs of this rank's own
  /// memory, and then of the next rank's if the node has another. It leaves the windows alone.
  std::vector<LinkCosts> measure_link(const Group& group);

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace ferry
