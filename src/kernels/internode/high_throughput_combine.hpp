// Moving the rows of a combine across nodes. A round is a slice of a chunk of every source's tokens, so that
// a berth needs room for only a few rounds of partials. In it a rank
//
//   finishes its own tokens of a lag back, which leaves its node's sum in the output;
//   sends this round's partials, a stranger's to its berth;
//   sums its guests' partials of a lag back into their messages;
//   merges the other nodes' sums into its output, a few chunks back.
//
// Nodes slice chunks differently, but a merge waits only for a chunk that every node sent earlier.
//
// Some summations have no level for nodes. A relay then passes its guests' partials on, and a token is
// finished when it would have been merged.
#pragma once

#include "kernels/internode/channels.hpp"
#include "kernels/high_throughput/combine.hpp"
#include "kernels/internode/rounds.hpp"

namespace ferry {

template <class Team, class Mover>
class CombineRelay {
 public:
  FERRY_WORK CombineRelay(Worker<Team>& worker, Mover& mover, const CombineCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        message_(call.message),
        slices_(ceil_div(call.message.chunks.tokens, call.slice_tokens)),
        batch_(pace.batch),
        local_(worker, mover, call, pace),
        channels_(worker, call.route, call.message.chunks),
        rounds_(worker) {}

  FERRY_WORK void run() {
    if (!local_.start() || !worker_.meet()) return;
    const int32_t last = last_slice();
    JobCursor<Team> cursor(worker_, route_.totals->jobs, batch_);
    const auto job_at = [&](int64_t item) { return team_.load(route_.jobs + item); };

    for (int32_t round = 0; round < rounds(); ++round) {
      const int32_t summed = round - kRoundLag;
      const int32_t merged = round - merge_lag();
      if (!rounds_.open(round) || !finish(call_.passes_on() ? merged : summed) ||
          !cursor.advance(start_of(round + 1), job_at,
                          [&](const Job& job, bool due) { return send_partials(job, due); }) ||
          !sum_for_guests(summed) ||
          (merged >= 0 && !merge(merged / slices_, start_of(merged), start_of(merged + 1)))) {
        return;
      }
      mover_.settle();
      rounds_.close(round, [&] {
        if (merged >= 0 && ends_chunk(merged)) channels_.credit(channels_.relays(), merged / slices_);
        if (summed == last || (summed >= 0 && summed < last && ends_chunk(summed))) {
          channels_.put_rows(channels_.guests(), summed / slices_, message_);
        }
      });
    }

    // What is left to merge fits the inboxes, so it needs no more rounds.
    if (!rounds_.open(rounds(), 1)) return;
    for (int32_t chunk = first_unmerged() / slices_; chunk <= last / slices_; ++chunk) {
      const int32_t begin = start_of(greater(first_unmerged(), chunk * slices_));
      if (!merge(chunk, begin, start_of((chunk + 1) * slices_))) return;
    }
  }

  /// For the last worker.
  FERRY_WORK void complete() {
    for (int32_t chunk = first_unmerged() / slices_; chunk <= last_slice() / slices_; ++chunk) {
      channels_.credit(channels_.relays(), chunk);
    }
    channels_.end_step();
    if (channels_.await_delivery(channels_.guests())) channels_.await_delivery(channels_.relays());
  }

 private:
  FERRY_WORK bool by_column() const { return call_.summation == Summation::kByColumn; }
  FERRY_WORK int32_t merge_lag() const { return kChunksBehind * slices_ + kRoundLag; }
  FERRY_WORK int32_t rounds() const {
    return last_slice() + 1 + (call_.passes_on() ? merge_lag() : kRoundLag);
  }
  FERRY_WORK int32_t first_unmerged() const { return greater(0, rounds() - merge_lag()); }
  FERRY_WORK bool ends_chunk(int32_t slice) const { return slice % slices_ == slices_ - 1; }
  FERRY_WORK int32_t start_of(int32_t slice) const {
    return slice / slices_ * message_.chunks.tokens + slice % slices_ * call_.slice_tokens;
  }
  FERRY_WORK int32_t slice_of(int32_t token) const {
    return token / message_.chunks.tokens * slices_ + token % message_.chunks.tokens / call_.slice_tokens;
  }
  FERRY_WORK int32_t last_slice() const { return slice_of(greater(route_.totals->most_tokens - 1, 0)); }

  /// A token's seats in its berth. The flag of a taken seat also says where its partial stands in the sum.
  struct Place {
    static constexpr uint64_t kStandings = kMaxTopk;

    uint64_t* flags;
    std::byte* records;
    uint64_t stamp;

    FERRY_WORK uint64_t flag_for(int32_t standing) const { return stamp * kStandings + standing; }
    FERRY_WORK bool taken(int32_t seat) const { return flags[seat] - flag_for(0) < kStandings; }
  };
  FERRY_WORK Place place_of(int32_t source, int32_t token) const {
    const int32_t slice = slice_of(token);
    const int64_t place = slice % kRoundsHeld * call_.slice_tokens + token - start_of(slice);
    const Berth berth = worker_.berth(source);
    return {berth.flags + place * call_.ring.seats, berth.data + place * call_.ring.place_bytes,
            stamp(worker_.epoch, slice)};
  }

  FERRY_WORK bool finish(int32_t slice) {
    if (slice < 0) return true;
    const int32_t chunk = slice / slices_;
    if (call_.passes_on() && slice % slices_ == 0 && !channels_.await_inboxes(channels_.relays(), chunk)) {
      return false;
    }
    const int32_t end = lesser(start_of(slice + 1), route_.tokens);
    // From the other end, so that the workers with no guest's token to sum get these.
    for (int32_t token = start_of(slice) + team_.workers() - 1 - rounds_.first_duty(); token < end;
         token += team_.workers()) {
      int32_t suspect = kNobody;
      const auto remote = [&](Choice choice) {
        return sum_from(node_of(choice), chunk, token, suspect, choice.column);
      };
      if (!local_.finish_alone(token, remote) || !worker_.trust(suspect)) return false;
    }
    return true;
  }

  FERRY_WORK bool send_partials(Job mine, bool due) {
    const bool stranger = due && mine.source >= shape_.node_ranks;
    if (const uint32_t lanes = team_.ballot(stranger); lanes != 0) {
      if (stranger && call_.passes_on()) mine.seat = static_cast<uint8_t>(route_.last_column(mine));
      const Place place = stranger ? place_of(mine.source, mine.token) : Place{};
      local_.write_partials(lanes, mine, place.records,
                            stranger ? worker_.cluster().strangers[mine.source].host : 0);
      // The close of the round publishes both the flags and the rows.
      FERRY_ROLLED
      for (int32_t i = 0; i < (stranger ? local_.terms.partials_of(mine) : 0); ++i) {
        const int32_t seat = call_.passes_on() ? local_.terms.column_of(mine, i) : mine.seat;
        place.flags[seat] = place.flag_for(by_column() ? route_.last_column(mine) : 0);
      }
      team_.sync();
    }
    if (!due || stranger || mine.source == Job::kHole || mine.source == worker_.node.rank ||
        local_.direct()) {
      mine.token = -1;
    }
    return team_.ballot(mine.token >= 0) == 0 || local_.template run_batch<false>(mine, batch_);
  }

  FERRY_WORK bool sum_for_guests(int32_t slice) {
    if (slice < 0) return true;
    const Side guests = channels_.guests();
    const int32_t chunk = slice / slices_;
    if (slice % slices_ == 0 && !channels_.await_outboxes(guests, chunk)) return false;
    const int32_t duties = guests.count * (start_of(slice + 1) - start_of(slice));
    for (int32_t duty = rounds_.first_duty(); duty < duties; duty += team_.workers()) {
      const int32_t token = start_of(slice) + duty / guests.count;
      const int32_t batch = guests.batch(duty % guests.count);
      if (token < batch) sum_for_guest(guests.peers[duty % guests.count], chunk, token, batch);
    }
    return true;
  }

  FERRY_WORK void sum_for_guest(Peer guest, int32_t chunk, int32_t token, int32_t batch) {
    const Place place = place_of(guest.position, token);
    const auto partial = [&](int32_t seat) {
      return seat >= 0 && place.taken(seat) ? place.records + seat * call_.ring.record_bytes : nullptr;
    };
    int32_t taken = 0;
    for_each(team_, call_.ring.seats, [&](int32_t seat) { taken += place.taken(seat) ? 1 : 0; });
    const int32_t records = lesser(total(team_, taken), call_.passes_on() ? shape_.width : 1);
    const int32_t first =
        team_.shuffle(records > 0 && team_.lane() == 0 ? channels_.reserve(guest, chunk, records) : 0, 0);
    if (team_.lane() == 0) {
      channels_.head_out(guest, chunk).indices[token - chunk * message_.chunks.tokens] =
          records > 0 ? static_cast<uint16_t>(first) : RowMessage::kAbsent;
    }
    if (records == 0) return;

    std::byte* sum =
        channels_.outbox(guest, chunk) + message_.offset_of(message_.chunks.length(batch, chunk), first);
    ColumnSet passed{};
    FERRY_ROLLED
    for (int32_t record = 0, next = 0; record < records; ++record, ++next) {
      while (call_.passes_on() && !place.taken(next)) ++next;
      passed.add(next);
      mover_.template fan_in<Sum::kFinal>(
          call_.passes_on() ? 1 : (by_column() ? shape_.width : call_.ring.seats),
          [&](int32_t i) {
            std::byte* row = partial(by_column() ? seat_of_column(place, i) : next + i);
            return Term{row, 1.0F, i, row != nullptr};
          },
          sum + record * message_.record_bytes, {});
    }
    if (call_.passes_on() && team_.lane() == 0) {
      team_.store(at_offset<ColumnSet>(sum, call_.scalars_offset), passed);
    }
    const int32_t columns = shape_.most_columns();
    for_each(team_, call_.has_scalars ? call_.ring.seats * columns : 0, [&](int32_t i) {
      std::byte* from = partial(i / columns);
      at_offset<float>(sum, call_.scalars_offset)[i] =
          from != nullptr ? at_offset<float>(from, call_.scalars_offset)[i % columns] : 0;
    });
  }

  /// Of the partial whose last column this is, or -1.
  FERRY_WORK int32_t seat_of_column(const Place& place, int32_t column) const {
    int32_t found = -1;
    FERRY_ROLLED
    for (int32_t seat = 0; seat < call_.ring.seats; ++seat) {
      if (place.flags[seat] == place.flag_for(column)) found = seat;
    }
    return found;
  }

  /// Among the other nodes, or -1 for this one.
  FERRY_WORK int32_t node_of(Choice choice) const {
    const int32_t rank = shape_.rank_of(choice.expert);
    return rank < shape_.node_ranks ? -1 : worker_.cluster().strangers[rank].node;
  }

  /// The sum that another node sent for a token, or the partial of a `column` that it passed on. Null if
  /// none.
  FERRY_WORK std::byte* sum_from(int32_t node, int32_t chunk, int32_t token, int32_t& suspect,
                                 int32_t column = -1) const {
    const Peer relay = worker_.cluster().relays[node];
    std::byte* message = channels_.inbox(relay, chunk);
    const int32_t length = message_.chunks.length(route_.tokens, chunk);
    const int32_t records = column >= 0 ? length * shape_.width : length;
    int32_t record = channels_.head_in(relay, chunk).indices[token - chunk * message_.chunks.tokens];
    if (column >= 0 && record < records) {
      record = local_.terms.record_of_column(message, length, record, column);
    }
    if (record >= records && record != RowMessage::kAbsent) suspect = relay.position;
    return record < records ? message + message_.offset_of(length, record) : nullptr;
  }

  static constexpr int32_t kNoNode = -2;

  /// The node whose sum has this position in a token's: see `node_of`.
  FERRY_WORK int32_t node_at(int32_t token, int32_t position) const {
    const int32_t before = worker_.node.net.nodes_before;
    if (!by_column()) return position == before ? -1 : position - (position > before ? 1 : 0);
    const Choice* choices = route_.choices_of(token);
    const int32_t chosen = route_.chosen_anywhere[token];
    const int32_t index = Terms<Team>::index_of_column(choices, chosen, position);
    if (index < 0) return kNoNode;
    bool last = true;
    FERRY_ROLLED
    for (int32_t i = 0; i < chosen; ++i) {
      last = last && (choices[i].column <= position || node_of(choices[i]) != node_of(choices[index]));
    }
    return last ? node_of(choices[index]) : kNoNode;
  }

  FERRY_WORK bool merge(int32_t chunk, int32_t begin, int32_t end) {
    const Side relays = channels_.relays();
    if (call_.passes_on() || !channels_.has(relays, 0, chunk)) return true;
    if (begin == chunk * message_.chunks.tokens && !channels_.await_inboxes(relays, chunk)) return false;
    const int32_t workers = team_.workers();
    for (int32_t token = begin + (rounds_.first_duty() + workers / 2) % workers;
         token < lesser(end, route_.tokens); token += workers) {
      if (call_.biases == 0 && route_.chosen[token] == route_.chosen_anywhere[token]) continue;
      int32_t suspect = kNobody;
      std::byte* output = call_.output + token * call_.row_bytes;
      // In place: a mover reads each piece of its terms before it writes that piece.
      mover_.template fan_in<Sum::kFinal>(
          call_.biases + (by_column() ? shape_.width : relays.count + 1),
          [&](int32_t i) {
            if (i < call_.biases) return local_.terms.bias(token, i);
            const int32_t node = node_at(token, i - call_.biases);
            if (node >= 0) return Term{sum_from(node, chunk, token, suspect), 1.0F, i - call_.biases};
            return Term{node != kNoNode && route_.chosen[token] > 0 ? output : nullptr, 1.0F,
                        i - call_.biases};
          },
          output, {});
      if (!worker_.trust(suspect)) return false;
      if (call_.has_scalars) call_.sums_scalars ? add_scalars(chunk, token) : merge_scalars(chunk, token);
    }
    return true;
  }

  FERRY_WORK void add_scalars(int32_t chunk, int32_t token) {
    for_each(team_, shape_.width, [&](int32_t column) {
      float& out = call_.scalars_out[int64_t{token} * shape_.width + column];
      FERRY_ROLLED
      for (int32_t node = 0; node < worker_.node.net.relays; ++node) {
        int32_t checked = kNobody;
        std::byte* sum = sum_from(node, chunk, token, checked);
        const int32_t seats =
            sum != nullptr ? lesser<int32_t>(worker_.cluster().relays[node].node_ranks, shape_.width) : 0;
        FERRY_ROLLED
        for (int32_t seat = 0; seat < seats; ++seat) {
          out += at_offset<float>(sum, call_.scalars_offset)[seat * shape_.width + column];
        }
      }
    });
  }

  FERRY_WORK void merge_scalars(int32_t chunk, int32_t token) {
    const Choice* choices = route_.choices_of(token);
    const int32_t local = route_.chosen[token];
    for_each(team_, route_.chosen_anywhere[token] - local, [&](int32_t i) {
      const Choice choice = choices[local + i];
      const int32_t rank = shape_.rank_of(choice.expert);
      const int32_t node = worker_.cluster().strangers[rank].node;
      const Peer relay = worker_.cluster().relays[node];
      int32_t checked = kNobody;
      std::byte* sum = sum_from(node, chunk, token, checked);
      if (sum == nullptr) return;
      int32_t lower = 0;  // Choices on that node's lower ranks.
      for (int32_t other = local; other < local + i; ++other) {
        const int32_t theirs = shape_.rank_of(choices[other].expert);
        lower += theirs >= relay.node_first && theirs < rank;
      }
      const int32_t seat = shape_.seat_among(relay.node_ranks, rank - relay.node_first, lower);
      call_.scalars_out[int64_t{token} * shape_.width + choice.column] = at_offset<float>(
          sum, call_.scalars_offset)[seat * shape_.most_columns() + shape_.local_column(choice)];
    });
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const RowMessage& message_;
  const int32_t slices_;  ///< In a chunk.
  const int32_t batch_;
  Combiner<Team, Mover> local_;
  Channels<Team> channels_;
  Rounds<Team> rounds_;
};

}  // namespace ferry
