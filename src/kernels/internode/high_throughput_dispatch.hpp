// A high-throughput dispatch across nodes. It does the work of high_throughput/dispatch.hpp in rounds: see
// primitives/rounds.hpp, and the timeline in common/cluster.hpp. A round covers one chunk of every source's
// tokens. In each round a rank
//
//   packs a later chunk of its own tokens into a message for each other node, and sends it;
//   publishes its own chunk of `kRoundLag` rounds ahead in its ring, and writes those tokens' rows here;
//   runs this chunk's tasks, which read a token from its rank's ring, or from its relay's window;
//   as a relay, unpacks its remote sources' chunk of `kRoundLag` rounds ahead: it notes where each row is,
//   after copying it into the window if it arrived outside.
//
// No row needs a flag. Each wait is for an earlier round, here or on another node, so the earliest round can
// always end.
#pragma once

#include "kernels/internode/channels.hpp"
#include "kernels/internode/task_cursor.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

template <class Warp, class Scatter>
class DispatchRelay {
 public:
  FERRY_WORK DispatchRelay(WarpContext<Warp>& ctx, Scatter& scatter, const DispatchCall& call, Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        scatter_(scatter),
        call_(call),
        route_(call.plan.route),
        message_(call.message_for(route_.totals->max_tokens)),
        batch_(tuning.batch),
        channels_(ctx, call.plan.route, message_.chunks),
        rounds_(ctx) {}

  FERRY_WORK void run() {
    TaskCursor<Warp> cursor(ctx_, route_.totals->tasks, batch_);
    const auto task_at = [&](int64_t item) { return warp_.load(route_.tasks + item); };

    for (int32_t round = 0; round < chunks() + kPackAhead; ++round) {
      const int32_t chunk = round - kPackAhead;
      if ((round > 0 && !wait_for_headers(ctx_)) || !rounds_.open(round) || !pack(round)) return;
      publish(chunk + kRoundLag);
      // The first chunk is on its way before any other work.
      if (round > 0 && !cursor.advance(max(chunk + 1, 0) * message_.chunks.tokens, task_at,
                                       [&](const Task& task, bool due) { return gather(task, due); })) {
        return;
      }
      if (!unpack(chunk + kRoundLag)) return;
      scatter_.drain();
      rounds_.close(round, [&] {
        // The credit goes first, so that it does not queue behind the message.
        channels_.credit(channels_.remote_sources(), chunk - kRoundLag);
        channels_.put_rows(channels_.relays(), round, message_);
      });
    }
    pad_rows(ctx_, call_, route_.extents, route_.totals->used_rows);
  }

  /// For the last warp, once the whole node is done.
  FERRY_WORK static void complete(WarpContext<Warp>& ctx, const DispatchCall& call) {
    const int32_t max_tokens = call.plan.route.totals->max_tokens;
    const RowMessage message = call.message_for(max_tokens);
    Channels<Warp> channels(ctx, call.plan.route, message.chunks);
    const int32_t chunks = message.chunks.count(max_tokens);
    for (int32_t back = kRoundLag; back > 0; --back) {
      channels.credit(channels.remote_sources(), chunks - back);
    }
    channels.end_step();
    channels.await_delivery(channels.relays());
  }

 private:
  struct Copy {
    const std::byte* record = nullptr;
    std::byte* record_out = nullptr;
    int32_t token = 0;
    int32_t with_rows = 0;  ///< Whether it also writes the rows that a token of this rank has here.

    FERRY_WORK bool any() const { return record_out != nullptr || with_rows != 0; }
  };

  FERRY_WORK int32_t chunks() const { return message_.chunks.count(route_.totals->max_tokens); }
  FERRY_WORK int32_t ring_slot_of(int32_t token) const {
    return token % (kRoundsHeld * message_.chunks.tokens);
  }

  /// Gives each token of the chunk, for each peer, to a lane. `plan(index, at)` returns any copy to make.
  template <class Plan>
  FERRY_WORK void copy_chunk(int32_t peers, int32_t length, Plan plan) {
    const int32_t work_items = peers * length;
    for (int32_t base = rounds_.first_work_item(); base < work_items;
         base += warp_.num_warps() * Warp::kLanes) {
      const int32_t work_item = base + warp_.lane() * warp_.num_warps();
      const Copy mine = work_item < work_items ? plan(work_item % peers, work_item / peers) : Copy{};
      // Only the first `batch_` lanes have a buffer in the scatter.
      for (uint32_t left = warp_.ballot(mine.any()); left != 0;) {
        const int first = lowest_bit(left);
        const Copy copy = warp_.shuffle(mine, (first + warp_.lane()) % Warp::kLanes);
        const bool active = warp_.lane() < batch_ && first + warp_.lane() < Warp::kLanes && copy.any();
        Task task{copy.token, 0, 0, 0, 0, 0, 0};
        if (active && copy.with_rows != 0) task = warp_.load(route_.own + copy.token);
        scatter_.scatter_rows({active, task, copy.record, copy.record_out});
        left = first + batch_ < 32 ? left & ~bits_below(first + batch_) : 0;
      }
    }
  }

  FERRY_WORK bool pack(int32_t chunk) {
    const PeerSet relays = channels_.relays();
    const int32_t length = message_.chunks.length(route_.tokens, chunk);
    if (!channels_.has(relays, 0, chunk)) return true;
    if (!channels_.await_outboxes(relays, chunk)) return false;
    copy_chunk(relays.count, length, [&](int32_t index, int32_t at) {
      const Peer relay = relays.peers[index];
      const int32_t token = chunk * message_.chunks.tokens + at;
      uint16_t& index_of_token = channels_.head_out(relay, chunk).indices[at];
      if (!route_.goes_to(token, relay.node_first, relay.node_ranks)) {
        index_of_token = RowMessage::kNoRecord;
        return Copy{};
      }
      const int32_t record = channels_.reserve(relay, chunk, 1);
      index_of_token = static_cast<uint16_t>(record);
      return Copy{nullptr, channels_.outbox(relay, chunk) + message_.offset_of(length, record), token};
    });
    return true;
  }

  FERRY_WORK std::byte* in_ring(int32_t source, int32_t token) const {
    return ctx_.slot(source).data + call_.ring.record_offset(call_.ring.position_of(token), 0);
  }

  FERRY_WORK void publish(int32_t chunk) {
    if (chunk < 0) return;
    copy_chunk(1, message_.chunks.length(route_.tokens, chunk), [&](int32_t /*index*/, int32_t at) {
      const int32_t token = chunk * message_.chunks.tokens + at;
      const Task own = warp_.load(route_.own + token);
      return Copy{nullptr, own.shared ? in_ring(ctx_.node.rank, token) : nullptr, token, own.count};
    });
  }

  FERRY_WORK bool unpack(int32_t chunk) {
    if (chunk < 0 || chunk >= chunks()) return true;
    const PeerSet remote_sources = channels_.remote_sources();
    if (!channels_.await_inboxes(remote_sources, chunk)) return false;
    const std::byte* memory = ctx_.connections().message_memory[ctx_.node.rank];
    copy_chunk(remote_sources.count, message_.chunks.length(route_.totals->max_tokens, chunk),
               [&](int32_t index, int32_t at) {
                 const int32_t length = message_.chunks.length(remote_sources.batch(index), chunk);
                 if (at >= length) return Copy{};
                 const RecvStaging staging = ctx_.staging(remote_sources.peers[index].position);
                 std::byte* message = channels_.inbox(remote_sources.peers[index], chunk);
                 const int32_t ring_slot = ring_slot_of(chunk * message_.chunks.tokens + at);
                 const int32_t record = channels_.head_in(remote_sources.peers[index], chunk).indices[at];
                 staging.record_offsets[ring_slot] = 0;
                 if (record >= length) return Copy{};
                 const std::byte* from = message + message_.offset_of(length, record);
                 std::byte* to = ctx_.connections().host_staged
                                     ? staging.data + ring_slot * message_.record_bytes
                                     : nullptr;
                 staging.record_offsets[ring_slot] = (to != nullptr ? to : from) - memory;
                 return Copy{from, to, 0};
               });
    return true;
  }

  FERRY_WORK bool gather(const Task& task, bool due) {
    const bool is_remote = due && task.source >= ctx_.node.ranks;
    const bool reads = due && task.source != ctx_.node.rank && task.source != Task::kHole;
    const int32_t owner = is_remote ? ctx_.cluster().remote_ranks[task.source].relay : task.source;
    const int64_t record_offset =
        is_remote ? ctx_.staging(task.source).record_offsets[ring_slot_of(task.token)] : 0;
    if (!fail_if_any(ctx_, is_remote && record_offset == 0 ? task.source : kNobody)) return false;
    const std::byte* record = nullptr;
    if (reads) {
      record =
          is_remote ? ctx_.connections().message_memory[owner] + record_offset : in_ring(owner, task.token);
      count_link(ctx_, owner, call_.fields[0].bytes + call_.fields[1].bytes + (is_remote ? 8 : 0));
    }
    scatter_.scatter_rows({reads, task, record, nullptr});
    return true;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  const DispatchCall& call_;
  const RouteView& route_;
  const RowMessage message_;
  const int32_t batch_;
  Channels<Warp> channels_;
  Rounds<Warp> rounds_;
};

}  // namespace ferry
