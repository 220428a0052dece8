// The last part of planning a high-throughput dispatch: each rank learns which tokens come to it, and builds
// its list of tasks.
//
// A source publishes its top-k entries: it writes them to its own slot, a bounded round of tokens at a time,
// and sends each rank a bit per token. That rank reads the entries of only the tokens that come to it. It
// orders its tasks by token across all sources, which keeps all ranks in step and free of deadlock.
#pragma once

#include "kernels/plan/output_layout.hpp"
#include "kernels/plan/sort.hpp"

namespace ferry {

template <class Warp, class Relay>
class TaskBuilder {
 public:
  FERRY_WORK TaskBuilder(WarpContext<Warp>& ctx, Relay& relay, const PlanCall& call)
      : ctx_(ctx),
        warp_(ctx.warp),
        relay_(relay),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(ctx.node.rank) {}

  FERRY_WORK void run() {
    limit_ = route_.limit();
    dropped_ = route_.totals->dropped != 0;
    if (call_.step != PlanStep::kAll) clear_outputs();
    const int32_t max_tiles = ceil_div(route_.totals->max_tokens, kTileTokens);
    const int32_t rounds = ceil_div(max_tiles, call_.lists.tiles);
    int32_t tasks = 0;
    for (int32_t round = 0; round < rounds; ++round) {
      if ((round > 0 || repeat()) && !publish(round)) return;
      if (!read(round, min(call_.lists.tiles, max_tiles - round * call_.lists.tiles), tasks)) return;
      if (round + 1 == rounds) break;
      if (!grid_barrier(ctx_)) return;
      announce(&SlotHead::lists_read, round);
    }
    if (!repeat() && warp_.index() == 0 && warp_.lane() == 0) route_.totals->tasks = tasks;
  }

  FERRY_WORK bool publish(int32_t round) {
    // Until its header has arrived, a peer may be writing a packet where the lists go.
    if (!wait_for_headers(ctx_)) return false;
    if (round > 0 && !await_all(&SlotHead::lists_read, round - 1)) return false;
    if constexpr (kAcross) {
      // The counts of a new dispatch are in the first round's messages already.
      if ((round > 0 || repeat()) && !relay_.await_outboxes(round)) return false;
    }
    const int32_t first_tile = round * call_.lists.tiles;
    const int32_t tiles = min(call_.lists.tiles, route_.tiles() - first_tile);
    for (int32_t tile = warp_.index(); tile < tiles; tile += warp_.num_warps()) {
      publish_tile(first_tile + tile, first_tile * kTileTokens);
      if constexpr (kAcross) relay_.pack(round, tile);
    }
    for (int32_t rank = warp_.num_warps() - 1 - warp_.index(); rank < shape_.node_ranks;
         rank += warp_.num_warps()) {
      if (ctx_.excluded(rank)) continue;
      for (int32_t tile = warp_.lane(); tile < tiles; tile += Warp::kLanes) {
        mask(rank, me_, tile) = route_.masks[route_.mask_index(rank, first_tile + tile)];
        count_link(ctx_, rank, sizeof(uint32_t));
      }
    }
    if (!grid_barrier(ctx_)) return false;
    if constexpr (kAcross) {
      if (!relay_.exchange(round)) return false;
    }
    announce(&SlotHead::lists_written, round);
    return true;
  }

  FERRY_WORK bool await_published(int32_t round) { return await_all(&SlotHead::lists_written, round); }

  /// A barrier must follow before the lists are read. Filling whole cache lines here is much cheaper than the
  /// scattered stores that would fill the gaps later.
  FERRY_WORK void clear_outputs() {
    if (call_.out_ids != nullptr) {
      call_.for_both_ids([&](std::byte* ids) { fill_share(warp_, ids, 0xff, ids_bytes()); });
    }
    if (call_.weighted) fill_share(warp_, call_.out_weights, 0, cells() * 4);
  }

 private:
  static constexpr bool kAcross = Relay::kAcross;
  using RoundFlags = uint64_t (SlotHead::*)[kMaxNodeRanks];

  /// The top-k entries of one token of a source that name experts on this rank.
  struct TopkRange {
    const TopkEntry* topk_entries;
    const float* weights;
    int32_t begin;
    int32_t end;
  };

  FERRY_WORK bool is_remote(int32_t source) const { return kAcross && source >= shape_.node_ranks; }
  FERRY_WORK Lists lists(int32_t rank) const {
    return call_.lists.in(is_remote(rank) ? ctx_.staging(rank).data : ctx_.slot(rank).data, shape_);
  }
  FERRY_WORK uint32_t& mask(int32_t rank, int32_t source, int32_t tile) const {
    return lists(rank).masks[source * call_.lists.tiles + tile];
  }
  FERRY_WORK Span& span(int32_t source, int32_t rank, int32_t token) const {
    return lists(source).spans[rank * call_.lists.tokens() + token];
  }
  FERRY_WORK bool repeat() const { return call_.repeats(); }
  FERRY_WORK int64_t cells() const { return call_.room * shape_.cells_per_row(ctx_.node.group_rank); }
  FERRY_WORK int64_t ids_bytes() const { return cells() * call_.id_bytes(); }

  FERRY_WORK void announce(RoundFlags flags, int32_t round) {
    if (warp_.index() != warp_.num_warps() - 1) return;
    signal_all(
        ctx_, [&](int32_t rank) { return &(ctx_.slot(rank).head->*flags)[me_]; },
        sequence(ctx_.epoch, round));
  }

  FERRY_WORK bool await_all(RoundFlags flags, int32_t round) {
    return await_ranks(ctx_, [&](int32_t rank) {
      return warp_.load_flag(&(ctx_.own_head().*flags)[rank]) == sequence(ctx_.epoch, round);
    });
  }

  FERRY_WORK void publish_tile(int32_t tile, int32_t first_token) {
    const Lists own = lists(me_);
    for_each_topk_entry(warp_, route_, route_.chosen, tile, [&](bool valid, int32_t token, int32_t index) {
      if (!valid) return;
      const TopkEntry* topk_entries = route_.topk_entries_of(token);
      const TopkEntry topk_entry = topk_entries[index];
      const int32_t rank = shape_.rank_of(topk_entry.expert);
      const auto bounds = [&](int32_t other) {
        return other < 0 || other == route_.chosen[token] ||
               shape_.rank_of(topk_entries[other].expert) != rank;
      };
      if (bounds(index - 1)) span(me_, rank, token - first_token).begin = static_cast<int16_t>(index);
      if (bounds(index + 1)) span(me_, rank, token - first_token).end = static_cast<int16_t>(index + 1);
      const int64_t at = int64_t{token - first_token} * shape_.num_topk + index;
      warp_.store(own.topk_entries + at, topk_entry);
      if (call_.weighted) {
        own.weights[at] = call_.weights[int64_t{token} * shape_.num_topk + topk_entry.column];
      }
    });
  }

  FERRY_WORK bool read(int32_t round, int32_t tiles, int32_t& tasks) {
    if (!await_published(round)) return false;
    const int32_t first_tile = round * call_.lists.tiles;
    for (int32_t tile = warp_.index(); tile < tiles; tile += warp_.num_warps()) {
      count_tasks(first_tile, tile);
    }
    if (!grid_barrier(ctx_)) return false;

    const int32_t end = repeat() && route_.totals->has_holes
                            ? min(route_.totals->tasks, (first_tile + tiles) * kTileTokens * shape_.ranks)
                            : tasks + tasks_before(tiles);
    // Only a remote rank's lists can disagree with the counts, or with those that made the route.
    if (kAcross && end > (repeat() ? route_.totals->tasks : call_.room + route_.tokens)) {
      return fail(ctx_, Failure::kCorrupt, kNobody);
    }
    if (!repeat()) {
      for (int32_t tile = warp_.index(); tile < tiles; tile += warp_.num_warps()) {
        order_tasks(first_tile, tile, tasks + tasks_before(tile));
      }
      if (!grid_barrier(ctx_)) return false;
    }

    for (int32_t base = tasks + warp_.index() * Warp::kLanes; base < end;
         base += warp_.num_warps() * Warp::kLanes) {
      const int32_t suspect =
          resolve_task(base + warp_.lane(), base + warp_.lane() < end, first_tile * kTileTokens);
      if (kAcross && !fail_if_any(ctx_, suspect)) return false;
    }
    tasks = end;
    return true;
  }

  /// Makes each mask say which tokens get a task: all of this rank's, and none that was dropped whole.
  FERRY_WORK void count_tasks(int32_t first_tile, int32_t tile) {
    int32_t tasks = 0;
    for (int32_t source = warp_.lane(); source < shape_.ranks; source += Warp::kLanes) {
      const int32_t tokens = route_.source_tokens[source] - (first_tile + tile) * kTileTokens;
      if (dropped_ && tokens > 0 && call_.dropped.tokens > 0) mark_dropped(source, first_tile, tile);
      uint32_t bits = 0;
      if (tokens > 0 && source == me_) {
        bits = tokens < kTileTokens ? bits_below(tokens) : ~0U;
      } else if (tokens > 0) {
        bits = mask(me_, source, tile);
        for (uint32_t rest = dropped_ ? bits : 0; rest != 0; rest &= rest - 1) {
          const int bit = lowest_bit(rest);
          if (kept_rows(source, range(source, tile * kTileTokens + bit)) == 0) bits &= ~(1U << bit);
        }
      }
      mask(me_, source, tile) = bits;
      tasks += count_bits(bits);
    }
    tasks = total(warp_, tasks);
    if (warp_.lane() == 0) lists(me_).totals[tile] = tasks;
  }

  /// A token that was dropped whole gets no task, so this must see the mask that its source sent.
  FERRY_WORK void mark_dropped(int32_t source, int32_t first_tile, int32_t tile) {
    const int32_t rank = ctx_.group_rank(source);
    for (uint32_t bits = mask(me_, source, tile); bits != 0; bits &= bits - 1) {
      const int32_t token = tile * kTileTokens + lowest_bit(bits);
      const TopkRange found = range(source, token);
      FERRY_ROLLED
      for (int32_t i = found.begin; i < found.end; ++i) {
        if (keeps(source, found.topk_entries[i])) continue;
        call_.mark_dropped(ctx_.node.group_rank, rank, first_tile * kTileTokens + token,
                           shape_.local_expert(found.topk_entries[i].expert));
      }
    }
  }

  FERRY_WORK int32_t tasks_before(int32_t tile) {
    const int32_t* totals = lists(me_).totals;
    int32_t sum = 0;
    FERRY_UNROLL
    for (int32_t earlier = warp_.lane(); earlier < tile; earlier += Warp::kLanes) sum += totals[earlier];
    return total(warp_, sum);
  }

  /// For each token, a rank starts with the source after itself, so that not all ranks read one peer at once.
  FERRY_WORK void order_tasks(int32_t first_tile, int32_t tile, int32_t first_task) {
    const uint32_t* masks = &mask(me_, 0, tile);
    const auto takes = [&](int32_t source, int32_t bit) {
      return static_cast<int32_t>(masks[int64_t{source} * call_.lists.tiles] >> bit & 1);
    };
    scan_range(
        warp_, kTileTokens,
        [&](int32_t bit) {
          int32_t sources = 0;
          FERRY_UNROLL
          for (int32_t source = 0; source < shape_.ranks; ++source) sources += takes(source, bit);
          return sources;
        },
        [&](int32_t bit, int32_t before) {
          Task* task = route_.tasks + first_task + before;
          const int32_t token = (first_tile + tile) * kTileTokens + bit;
          for (int32_t i = me_ + 1; i <= me_ + shape_.ranks; ++i) {
            const int32_t source = i < shape_.ranks ? i : i - shape_.ranks;
            if (takes(source, bit)) warp_.store(task++, {token, static_cast<int16_t>(source), 0, 0, 0, 0, 0});
          }
        });
  }

  /// `token` counts from the start of the round.
  FERRY_WORK TopkRange range(int32_t source, int32_t token) {
    const Lists theirs = lists(source);
    const int64_t at = int64_t{token} * shape_.num_topk;
    delay_loads(warp_, source != me_);
    const Span here = span(source, me_, token);
    count_link(ctx_, is_remote(source) ? ctx_.cluster().remote_ranks[source].relay : source,
               int64_t{sizeof(Span)} + (here.end - here.begin) * (call_.weighted ? 12 : 8));
    return {theirs.topk_entries + at, theirs.weights + at, here.begin, here.end};
  }

  FERRY_WORK int64_t row_of(int32_t source, TopkEntry topk_entry) const {
    return int64_t{route_.first_rows_of(source)[shape_.local_bin_of(topk_entry.expert)]} +
           topk_entry.position;
  }

  FERRY_WORK bool keeps(int32_t source, TopkEntry topk_entry) const {
    return row_of(source, topk_entry) < limit_.of(shape_.local_expert(topk_entry.expert));
  }

  FERRY_WORK int32_t kept_rows(int32_t source, const TopkRange& range) const {
    int32_t kept = range.end - range.begin;
    if (dropped_) {
      FERRY_ROLLED
      for (int32_t i = range.begin; i < range.end; ++i) kept -= !keeps(source, range.topk_entries[i]);
    }
    return shape_.by_expert ? kept : min(kept, 1);
  }

  /// Finds a task's rows, and writes their ids and weights. Returns its source, if they are out of range.
  FERRY_WORK int32_t resolve_task(int32_t index, bool valid, int32_t first_token) {
    Task task{};
    TopkRange found{};
    if (valid) task = warp_.load(route_.tasks + index);
    valid = valid && task.source != Task::kHole;
    bool ok =
        !(kAcross && valid) || (task.token >= first_token && task.token - first_token < call_.lists.tokens());
    valid = valid && ok;
    const bool own = valid && task.source == me_;
    const int32_t chosen = own ? route_.chosen[task.token] : 0;
    if (own ? route_.masks[route_.mask_index(me_, task.token / kTileTokens)] >> task.token % kTileTokens & 1
            : valid) {
      found = range(task.source, task.token - first_token);
    }
    if (!repeat()) {
      task.count = static_cast<int16_t>(kept_rows(task.source, found));
      task.peer_index = static_cast<uint8_t>(shape_.peer_index(me_, found.begin));
      task.shared = found.end - found.begin < chosen;
      if (shape_.by_expert) task.first = reserve_targets(task.count > 1 ? task.count : 0);
      if (kAcross && task.count > 1 && task.first + task.count > call_.room) {
        ok = false;
        found.end = found.begin;
      }
    }

    int32_t kept = 0;
    FERRY_ROLLED
    for (int32_t i = found.begin; i < found.end; ++i) {
      delay_loads(warp_, task.source != me_);
      const TopkEntry topk_entry = warp_.load(found.topk_entries + i);
      const float weight = call_.weighted ? found.weights[i] : 0;
      const int64_t row = row_of(task.source, topk_entry);
      if (row >= limit_.of(shape_.local_expert(topk_entry.expert))) {
        ok = ok && (!kAcross || dropped_);
        continue;
      }
      const Target target{static_cast<int32_t>(row), shape_.local_column(topk_entry)};
      const int64_t cell =
          shape_.by_expert ? row : row * shape_.columns_on(ctx_.node.group_rank) + target.column;
      if (call_.weighted) call_.out_weights[cell] = weight;
      if (repeat()) continue;
      call_.write_source(target, task.token);
      if (!shape_.by_expert) write_id(cell, shape_.local_expert(topk_entry.expert));
      if (task.count > 1) {
        warp_.store(route_.targets + task.first + kept++, target);
      } else {
        task.first = target.row;
        task.column = static_cast<int16_t>(target.column);
      }
    }
    if (valid && !repeat()) {
      warp_.store(route_.tasks + index, task);
      if (own) warp_.store(route_.own + task.token, task);
    }
    return ok ? kNobody : task.source;
  }

  /// Where a task's targets lie depends on timing, but no result does.
  FERRY_WORK int32_t reserve_targets(int32_t count) {
    const Scanned<int32_t> sums = scan(warp_, count);
    const int32_t first =
        warp_.lane() == 0 && sums.total != 0 ? warp_.add(&route_.totals->targets, sums.total) : 0;
    return warp_.shuffle(first, 0) + sums.before;
  }

  FERRY_WORK void write_id(int64_t cell, int32_t expert) {
    call_.write_id(cell, expert);
    if (dropped_) count_row(warp_, call_, expert);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Relay& relay_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  RowLimit limit_{};
  bool dropped_ = false;
};

}  // namespace ferry
