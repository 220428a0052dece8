// Each rank learns which tokens come to it, and lists its jobs.
//
// A source publishes its choices in its own slot, a bounded round of tokens at a time, and sends each
// rank a bit per token. That rank reads the choices of only the tokens that come to it. It orders its
// jobs by token across all sources, which keeps the movers of all ranks in step and free of deadlock.
#pragma once

#include "kernels/plan/sort.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

template <class Team, class Relay>
class Lister {
 public:
  FERRY_WORK Lister(Worker<Team>& worker, Relay& relay, const PlanCall& call)
      : worker_(worker),
        team_(worker.team),
        relay_(relay),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(worker.node.rank) {}

  FERRY_WORK void run() {
    limit_ = route_.limit();
    dropped_ = route_.totals->dropped != 0;
    if (call_.step != PlanStep::kAll) clear_outputs();
    const int32_t most_blocks = ceil_div(route_.totals->most_tokens, kBlockTokens);
    const int32_t rounds = ceil_div(most_blocks, call_.lists.blocks);
    int32_t jobs = 0;
    for (int32_t round = 0; round < rounds; ++round) {
      if ((round > 0 || repeat()) && !publish(round)) return;
      if (!read(round, lesser(call_.lists.blocks, most_blocks - round * call_.lists.blocks), jobs)) return;
      if (round + 1 == rounds) break;
      if (!worker_.barrier()) return;
      announce(&SlotHead::lists_read, round);
    }
    if (!repeat() && team_.worker() == 0 && team_.lane() == 0) route_.totals->jobs = jobs;
  }

  FERRY_WORK bool publish(int32_t round) {
    // Until it has greeted, a peer may be writing a parcel where the lists go.
    if (!worker_.meet()) return false;
    if (round > 0 && !await_all(&SlotHead::lists_read, round - 1)) return false;
    if constexpr (kAcross) {
      // The counts of a new dispatch are in the first round's messages already.
      if ((round > 0 || repeat()) && !relay_.await_outboxes(round)) return false;
    }
    const int32_t first_block = round * call_.lists.blocks;
    const int32_t blocks = lesser(call_.lists.blocks, route_.blocks() - first_block);
    for (int32_t block = team_.worker(); block < blocks; block += team_.workers()) {
      publish_block(first_block + block, first_block * kBlockTokens);
      if constexpr (kAcross) relay_.pack(round, block);
    }
    for (int32_t rank = team_.workers() - 1 - team_.worker(); rank < shape_.node_ranks;
         rank += team_.workers()) {
      if (worker_.absent(rank)) continue;
      for (int32_t block = team_.lane(); block < blocks; block += Team::kLanes) {
        mask(rank, me_, block) = route_.masks[route_.mask_index(rank, first_block + block)];
        worker_.count_link(rank, sizeof(uint32_t));
      }
    }
    if (!worker_.barrier()) return false;
    if constexpr (kAcross) {
      if (!relay_.trade(round)) return false;
    }
    announce(&SlotHead::lists_written, round);
    return true;
  }

  FERRY_WORK bool await_published(int32_t round) { return await_all(&SlotHead::lists_written, round); }

  /// Must come a barrier before the lists are read. Whole lines here are much cheaper than the scattered
  /// stores that would fill the gaps later.
  FERRY_WORK void clear_outputs() {
    if (call_.out_ids != nullptr) {
      call_.for_both_ids([&](std::byte* ids) { fill_share(team_, ids, 0xff, ids_bytes()); });
    }
    if (call_.weighted) fill_share(team_, call_.out_weights, 0, cells() * 4);
  }

 private:
  static constexpr bool kAcross = Relay::kAcross;
  using RoundFlags = uint64_t (SlotHead::*)[kMaxNodeRanks];

  /// The choices that one token of a source made on this rank.
  struct Entry {
    const Choice* choices;
    const float* weights;
    int32_t begin;
    int32_t end;
  };

  FERRY_WORK bool stranger(int32_t source) const { return kAcross && source >= shape_.node_ranks; }
  FERRY_WORK Lists lists(int32_t rank) const {
    return call_.lists.in(stranger(rank) ? worker_.berth(rank).data : worker_.slot(rank).data, shape_);
  }
  FERRY_WORK uint32_t& mask(int32_t rank, int32_t source, int32_t block) const {
    return lists(rank).masks[source * call_.lists.blocks + block];
  }
  FERRY_WORK Span& span(int32_t source, int32_t rank, int32_t token) const {
    return lists(source).spans[rank * call_.lists.tokens() + token];
  }
  FERRY_WORK bool repeat() const { return call_.repeats(); }
  FERRY_WORK int64_t cells() const { return call_.room * shape_.cells_per_row(worker_.node.group_rank); }
  FERRY_WORK int64_t ids_bytes() const { return cells() * call_.id_bytes(); }

  FERRY_WORK void announce(RoundFlags flags, int32_t round) {
    if (team_.worker() != team_.workers() - 1) return;
    worker_.signal_all([&](int32_t rank) { return &(worker_.slot(rank).head->*flags)[me_]; },
                       stamp(worker_.epoch, round));
  }

  FERRY_WORK bool await_all(RoundFlags flags, int32_t round) {
    return worker_.await_ranks([&](int32_t rank) {
      return team_.observe(&(worker_.inbox().*flags)[rank]) == stamp(worker_.epoch, round);
    });
  }

  FERRY_WORK void publish_block(int32_t block, int32_t first_token) {
    const Lists own = lists(me_);
    for_each_choice(team_, route_, route_.chosen, block, [&](bool valid, int32_t token, int32_t index) {
      if (!valid) return;
      const Choice* choices = route_.choices_of(token);
      const Choice choice = choices[index];
      const int32_t rank = shape_.rank_of(choice.expert);
      const auto bounds = [&](int32_t other) {
        return other < 0 || other == route_.chosen[token] || shape_.rank_of(choices[other].expert) != rank;
      };
      if (bounds(index - 1)) span(me_, rank, token - first_token).begin = static_cast<int16_t>(index);
      if (bounds(index + 1)) span(me_, rank, token - first_token).end = static_cast<int16_t>(index + 1);
      const int64_t at = int64_t{token - first_token} * shape_.width + index;
      team_.store(own.choices + at, choice);
      if (call_.weighted) own.weights[at] = call_.weights[int64_t{token} * shape_.width + choice.column];
    });
  }

  FERRY_WORK bool read(int32_t round, int32_t blocks, int32_t& jobs) {
    if (!await_published(round)) return false;
    const int32_t first_block = round * call_.lists.blocks;
    for (int32_t block = team_.worker(); block < blocks; block += team_.workers()) {
      count_jobs(first_block, block);
    }
    if (!worker_.barrier()) return false;

    const int32_t end =
        repeat() && route_.totals->has_holes
            ? lesser(route_.totals->jobs, (first_block + blocks) * kBlockTokens * shape_.ranks)
            : jobs + jobs_before(blocks);
    // Only a stranger's lists can disagree with the counts, or with those that made the route.
    if (kAcross && end > (repeat() ? route_.totals->jobs : call_.room + route_.tokens)) {
      return worker_.fail_with(Failure::kCorrupt, kNobody);
    }
    if (!repeat()) {
      for (int32_t block = team_.worker(); block < blocks; block += team_.workers()) {
        order_jobs(first_block, block, jobs + jobs_before(block));
      }
      if (!worker_.barrier()) return false;
    }

    for (int32_t base = jobs + team_.worker() * Team::kLanes; base < end;
         base += team_.workers() * Team::kLanes) {
      const int32_t suspect =
          resolve_job(base + team_.lane(), base + team_.lane() < end, first_block * kBlockTokens);
      if (kAcross && !worker_.trust(suspect)) return false;
    }
    jobs = end;
    return true;
  }

  /// Makes each mask say which tokens get a job: all of this rank's, and none that was dropped whole.
  FERRY_WORK void count_jobs(int32_t first_block, int32_t block) {
    int32_t jobs = 0;
    for (int32_t source = team_.lane(); source < shape_.ranks; source += Team::kLanes) {
      const int32_t tokens = route_.source_tokens[source] - (first_block + block) * kBlockTokens;
      uint32_t bits = 0;
      if (tokens > 0 && source == me_) {
        bits = tokens < kBlockTokens ? bits_below(tokens) : ~0U;
      } else if (tokens > 0) {
        bits = mask(me_, source, block);
        for (uint32_t rest = dropped_ ? bits : 0; rest != 0; rest &= rest - 1) {
          const int bit = lowest_bit(rest);
          if (kept_rows(source, entry(source, block * kBlockTokens + bit)) == 0) bits &= ~(1U << bit);
        }
      }
      mask(me_, source, block) = bits;
      jobs += count_bits(bits);
    }
    jobs = total(team_, jobs);
    if (team_.lane() == 0) lists(me_).totals[block] = jobs;
  }

  FERRY_WORK int32_t jobs_before(int32_t block) {
    const int32_t* totals = lists(me_).totals;
    int32_t sum = 0;
    FERRY_UNROLL
    for (int32_t earlier = team_.lane(); earlier < block; earlier += Team::kLanes) sum += totals[earlier];
    return total(team_, sum);
  }

  /// Each rank starts a token's sources after itself, so that they do not all turn to one peer at once.
  FERRY_WORK void order_jobs(int32_t first_block, int32_t block, int32_t first_job) {
    const uint32_t* masks = &mask(me_, 0, block);
    const auto takes = [&](int32_t source, int32_t bit) {
      return static_cast<int32_t>(masks[int64_t{source} * call_.lists.blocks] >> bit & 1);
    };
    scan_range(
        team_, kBlockTokens,
        [&](int32_t bit) {
          int32_t sources = 0;
          FERRY_UNROLL
          for (int32_t source = 0; source < shape_.ranks; ++source) sources += takes(source, bit);
          return sources;
        },
        [&](int32_t bit, int32_t before) {
          Job* job = route_.jobs + first_job + before;
          const int32_t token = (first_block + block) * kBlockTokens + bit;
          for (int32_t i = me_ + 1; i <= me_ + shape_.ranks; ++i) {
            const int32_t source = i < shape_.ranks ? i : i - shape_.ranks;
            if (takes(source, bit)) team_.store(job++, {token, static_cast<int16_t>(source), 0, 0, 0, 0, 0});
          }
        });
  }

  /// `token` counts from the start of the round.
  FERRY_WORK Entry entry(int32_t source, int32_t token) {
    const Lists theirs = lists(source);
    const int64_t at = int64_t{token} * shape_.width;
    const Span here = span(source, me_, token);
    worker_.count_link(stranger(source) ? worker_.cluster().strangers[source].host : source,
                       int64_t{sizeof(Span)} + (here.end - here.begin) * (call_.weighted ? 12 : 8));
    return {theirs.choices + at, theirs.weights + at, here.begin, here.end};
  }

  FERRY_WORK int64_t row_of(int32_t source, Choice choice) const {
    return int64_t{route_.first_rows_of(source)[shape_.local_bin_of(choice.expert)]} + choice.position;
  }

  FERRY_WORK bool keeps(int32_t source, Choice choice) const {
    return row_of(source, choice) < limit_.of(shape_.local_expert(choice.expert));
  }

  FERRY_WORK int32_t kept_rows(int32_t source, const Entry& entry) const {
    int32_t kept = entry.end - entry.begin;
    if (dropped_) {
      FERRY_ROLLED
      for (int32_t i = entry.begin; i < entry.end; ++i) kept -= !keeps(source, entry.choices[i]);
    }
    return shape_.by_expert ? kept : lesser(kept, 1);
  }

  /// Finds a job's rows, and writes their ids and weights. Returns its source, if they are out of range.
  FERRY_WORK int32_t resolve_job(int32_t index, bool valid, int32_t first_token) {
    Job job{};
    Entry found{};
    if (valid) job = team_.load(route_.jobs + index);
    valid = valid && job.source != Job::kHole;
    bool sound =
        !(kAcross && valid) || (job.token >= first_token && job.token - first_token < call_.lists.tokens());
    valid = valid && sound;
    const bool own = valid && job.source == me_;
    const int32_t chosen = own ? route_.chosen[job.token] : 0;
    if (own ? route_.masks[route_.mask_index(me_, job.token / kBlockTokens)] >> job.token % kBlockTokens & 1
            : valid) {
      found = entry(job.source, job.token - first_token);
    }
    if (!repeat()) {
      job.count = static_cast<int16_t>(kept_rows(job.source, found));
      job.seat = static_cast<uint8_t>(shape_.seat(me_, found.begin));
      job.shared = found.end - found.begin < chosen;
      if (shape_.by_expert) job.first = reserve_targets(job.count > 1 ? job.count : 0);
      if (kAcross && job.count > 1 && job.first + job.count > call_.room) {
        sound = false;
        found.end = found.begin;
      }
    }

    int32_t kept = 0;
    FERRY_ROLLED
    for (int32_t i = found.begin; i < found.end; ++i) {
      const Choice choice = team_.load(found.choices + i);
      const float weight = call_.weighted ? found.weights[i] : 0;
      const int64_t row = row_of(job.source, choice);
      if (row >= limit_.of(shape_.local_expert(choice.expert))) {
        sound = sound && (!kAcross || dropped_);
        continue;
      }
      const Target target{static_cast<int32_t>(row), shape_.local_column(choice)};
      const int64_t cell =
          shape_.by_expert ? row : row * shape_.columns_on(worker_.node.group_rank) + target.column;
      if (call_.weighted) call_.out_weights[cell] = weight;
      if (repeat()) continue;
      call_.write_source(target, job.token);
      if (!shape_.by_expert) write_id(cell, shape_.local_expert(choice.expert));
      if (job.count > 1) {
        team_.store(route_.targets + job.first + kept++, target);
      } else {
        job.first = target.row;
        job.column = static_cast<int16_t>(target.column);
      }
    }
    if (valid && !repeat()) {
      team_.store(route_.jobs + index, job);
      if (own) team_.store(route_.own + job.token, job);
    }
    return sound ? kNobody : job.source;
  }

  /// Where a job's targets lie depends on timing, but no result does.
  FERRY_WORK int32_t reserve_targets(int32_t count) {
    const Scanned<int32_t> sums = scan(team_, count);
    const int32_t first =
        team_.lane() == 0 && sums.total != 0 ? team_.add(&route_.totals->targets, sums.total) : 0;
    return team_.shuffle(first, 0) + sums.before;
  }

  FERRY_WORK void write_id(int64_t cell, int32_t expert) {
    call_.write_id(cell, expert);
    if (dropped_) count_row(team_, call_, expert);
  }

  Worker<Team>& worker_;
  Team& team_;
  Relay& relay_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  RowLimit limit_{};
  bool dropped_ = false;
};

}  // namespace ferry
