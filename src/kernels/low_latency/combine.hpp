// A combine of small batches. Every token has a place of its own in its rank's ring, so the send half writes
// all partials at once, and the greeting after them stands for all their flags.
//
// Across nodes each rank mails its partials for another node in one parcel, and the token's rank sums those
// of each node as a group, which gives the bits of a node's sum. A rank whose partials outgrow a message
// declines.
#pragma once

#include "kernels/reduce/saved_inputs.hpp"
#include "kernels/low_latency/mode.hpp"
#include "kernels/low_latency/work_split.hpp"
#include "kernels/reduce/operands.hpp"

namespace ferry {

template <class Team, class Mover, bool kAcross>
class QuickCombiner {
 public:
  FERRY_WORK QuickCombiner(Worker<Team>& worker, Mover& mover, const CombineCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        terms_(worker, call, stages_own()),
        post_(worker, call.route),
        me_(worker.node.rank),
        part_bytes_(pace.part_bytes),
        most_tokens_(call.route.totals->most_tokens),
        jobs_(call.route.totals->jobs),
        overflow_mark_(overflow_mark(worker, call.route)) {}

  /// All ranks know this from the route.
  FERRY_WORK bool applies() const { return most_tokens_ <= call_.quick_tokens; }

  /// Returns false if this worker knows that the call has failed.
  FERRY_WORK bool send() {
    const Lot lot = own_lot();
    const Job first = job_at(lot.first, lot);
    const bool copies = call_.input_copy != nullptr && (call_.copies_always || kAcross || !applies());
    if (worker_.hasty && copies) return false;
    bool sound = team_.rally(team_.mate() != team_.mates() - 1 || worker_.begin());
    if (sound && call_.matches_weights()) CombineInputs<Team>(worker_, call_).match_weights();
    sound = sound && (!applies() || send_partials(lot, first)) && (!copies || copy_input());
    if (worker_.hasty && !sound) return false;
    mover_.settle();
    end_sending(worker_, [&] {
      int32_t offer = applies() ? 0 : Greeting::kDeclined;
      if constexpr (kAcross) {
        if (applies()) offer = mail();
      }
      worker_.greet(signature(), offer);
    });
    return sound;
  }

  /// For all workers, whether or not they are `sound` so far.
  FERRY_WORK Outcome receive(bool sound) {
    const Shares shares(route_.tokens, most_parts(call_.row_bytes, part_bytes_), team_.worker(),
                        team_.workers());
    Item item = shares.item(0);
    if (item.row >= 0 && item.part.index == 0 && team_.lane() == 0) {
      team_.prefetch_line(route_.chosen + item.row);
      team_.prefetch_line(route_.choices_of(item.row));
    }
    if (team_.worker() == team_.workers() - 1) terms_.placements.prefetch();
    const Outcome outcome = collect_offers<kAcross>(
        worker_, route_, call_.wait_ns, sound,
        [&](int32_t /*source*/, int32_t offer) { return !kAcross || offer == length(); });
    if (outcome != Outcome::kQuick) return outcome;
    FERRY_ROLLED
    for (int32_t turn = 0; shares.has(turn); item = shares.item(++turn)) {
      if (item.row >= 0) finish(item.row, item.part);
    }
    return !kAcross || worker_.trust(suspect_) ? outcome : Outcome::kFailed;
  }

 private:
  /// The same part of some jobs. Their rows move together, and long and short jobs even out.
  struct Lot {
    int32_t first;
    int32_t end;
    Part part;
  };

  FERRY_WORK uint64_t signature() const { return call_.signature | overflow_mark_; }

  /// Whether this rank's own tokens get partials too, so that the receive half reads nothing of the input.
  FERRY_WORK bool stages_own() const { return kAcross || call_.turn.half != Turn::kWhole; }

  FERRY_WORK bool copy_input() {
    if (!terms_.await_all_experts()) return false;
    CombineInputs<Team>(worker_, call_).copy_rows();
    return true;
  }

  FERRY_WORK Lot own_lot() const {
    if (!applies() || call_.direct_offset != Placement::kStaged) return {0, 0, {}};
    // Across nodes, a job's parts would have to share a record's index.
    const int32_t parts = kAcross ? 1 : lesser(most_parts(call_.row_bytes, part_bytes_), team_.workers());
    const int32_t each = small_quotient(jobs_, small_quotient(team_.workers(), parts)) + 1;
    const int32_t index = small_quotient(team_.worker(), parts);
    return {index * each, lesser(jobs_, (index + 1) * each), {team_.worker() - index * parts, parts}};
  }
  FERRY_WORK Job job_at(int32_t base, const Lot& lot) const {
    return base + team_.lane() < lot.end ? team_.load(route_.jobs + base + team_.lane()) : Job{};
  }

  /// Of a parcel's index: [rank of the node][token].
  FERRY_WORK int32_t length() const { return worker_.node.net.most_node_ranks * most_tokens_; }
  FERRY_WORK bool fits(int32_t records) const {
    return records < RowMessage::kAbsent &&
           call_.message.offset_of(length(), records) <= worker_.node.net.berths.parcel_bytes;
  }

  FERRY_WORK bool send_partials(const Lot& lot, const Job& first) {
    if constexpr (kAcross) {
      if (!open_parcels()) return false;
    }
    terms_.send_placements(false);
    if (call_.direct_offset != Placement::kStaged) {
      if (call_.weights != nullptr) terms_.publish_factors();
    } else if (!sum_jobs(lot, first)) {
      return false;
    }
    // For the rows that are read in place, by this rank or by others.
    return team_.worker() != 0 || terms_.await_all_experts();
  }

  FERRY_WORK bool open_parcels() {
    if (!post_.await_outboxes()) return false;
    const Side relays = post_.channels.relays();
    for (int32_t i = team_.worker(); i < relays.count; i += team_.workers()) {
      static_assert(RowMessage::kAbsent == 0xffff);
      team_.fill(reinterpret_cast<std::byte*>(post_.channels.head_out(relays.peers[i], 0).indices), 0xff,
                 length() * int64_t{2});
    }
    return worker_.barrier();
  }

  /// Each lane holds a job, and the worker takes whichever the experts have finished.
  FERRY_WORK bool sum_jobs(const Lot& lot, Job mine) {
    FERRY_ROLLED
    for (int32_t base = lot.first; base < lot.end; mine = job_at(base += Team::kLanes, lot)) {
      const Records records = records_for(mine, lot.part);
      for (uint32_t left = team_.ballot(records.first != nullptr), ready = 0; left != 0; left &= ~ready) {
        if (!await_any(mine, left, ready)) return false;
        // The wait may have been long enough for the others to skip this rank, and use their slots again.
        const uint32_t wanted = worker_.skips ? ready & team_.ballot(!worker_.to_skip(mine.source)) : ready;
        terms_.write_partials(mover_, wanted, mine, records, lot.part);
      }
    }
    return true;
  }

  FERRY_WORK bool await_any(const Job& mine, uint32_t left, uint32_t& ready) {
    ready = left;
    return call_.signals == nullptr || worker_.await_experts([&] {
      ready = team_.ballot(terms_.written(mine)) & left;
      return ready != 0;
    });
  }

  /// Null if the job sends nothing, or its parcel is full.
  FERRY_WORK Records records_for(const Job& job, Part part) {
    if (job.count == 0 || (job.source == me_ && !stages_own())) return {};
    const int32_t count = terms_.partials_of(job);
    if (!kAcross || job.source < shape_.node_ranks) {
      if (part.index == 0) worker_.count_link(job.source, count * call_.row_bytes);
      return {worker_.slot(job.source).data + call_.ring.record_offset({job.token, 0}, 0),
              static_cast<int32_t>(call_.ring.record_bytes), 0};
    }
    const Peer relay = worker_.cluster().relays[worker_.cluster().strangers[job.source].node];
    const int32_t first = post_.channels.reserve(relay, 0, count);
    if (!fits(first + count)) return {};
    std::byte* records = post_.channels.outbox(relay, 0) + call_.message.offset_of(length(), first);
    post_.channels.head_out(relay, 0).indices[(job.source - relay.node_first) * most_tokens_ + job.token] =
        static_cast<uint16_t>(first);
    if (call_.passes_on()) {
      ColumnSet columns{};
      FERRY_ROLLED
      for (int32_t i = 0; i < count; ++i) columns.add(terms_.column_of(job, i));
      team_.store(at_offset<ColumnSet>(records, call_.scalars_offset), columns);
    }
    return {records, static_cast<int32_t>(call_.message.record_bytes), 1};
  }

  /// Returns the offer.
  FERRY_WORK int32_t mail() {
    const Side relays = post_.channels.relays();
    bool full = false;
    for_each(team_, relays.count,
             [&](int32_t i) { full = full || !fits(post_.channels.records_for(relays.peers[i], 0)); });
    const int32_t offer = team_.ballot(full) != 0 ? Greeting::kDeclined : length();
    post_.mail(signature(), offer,
               [&](int32_t records) { return call_.message.offset_of(length(), records); });
    return offer;
  }

  FERRY_WORK void finish(int32_t index, Part part) {
    const Token token = terms_.token(index, {index, 0});
    const bool by_node = kAcross && !call_.passes_on();
    const int32_t early = by_node ? choices_on_earlier_nodes(index) : 0;
    mover_.template fan_in<Sum::kFinal>(
        call_.biases + (by_node ? route_.chosen_anywhere[index] : terms_.count(token)),
        [&](int32_t i) {
          if (i < call_.biases) return terms_.bias(index, i);
          i -= call_.biases;
          // This node's choices are listed first, and summed in their turn.
          const int32_t local = token.chosen;
          if (by_node) return partial_of(token, i < early ? local + i : (i < early + local ? i - early : i));
          const Awaited awaited =
              terms_.at(token, i, [&](Choice choice) { return kAcross ? mailed(index, choice) : nullptr; });
          if (part.index == 0) terms_.count_read(awaited);
          return awaited.term;
        },
        call_.output + index * call_.row_bytes, part);
  }

  FERRY_WORK Stranger stranger_of(Choice choice) const {
    return worker_.cluster().strangers[shape_.rank_of(choice.expert)];
  }

  FERRY_WORK int32_t choices_on_earlier_nodes(int32_t token) {
    const int32_t local = route_.chosen[token];
    int32_t early = 0;
    for_each(team_, route_.chosen_anywhere[token] - local, [&](int32_t i) {
      early += stranger_of(route_.choices_of(token)[local + i]).node < worker_.node.net.nodes_before;
    });
    return total(team_, early);
  }

  /// In the group of its node.
  FERRY_WORK Term partial_of(const Token& token, int32_t index) {
    if (index < token.chosen) {
      Term term = terms_.partial(token, index).term;
      term.group = worker_.node.net.relays;
      return term;
    }
    if (!terms_.placements.leads(token.choices, index)) return {};
    return {mailed(token.index, token.choices[index]), 1.0F, stranger_of(token.choices[index]).node};
  }

  /// What a rank of another node sent for a choice, or null.
  FERRY_WORK const std::byte* mailed(int32_t token, Choice choice) {
    const int32_t rank = shape_.rank_of(choice.expert);
    const std::byte* parcel = worker_.parcel_of(rank, worker_.slot_index());
    int32_t record = RowMessage::indices_in(parcel)[me_ * most_tokens_ + token];
    if (call_.passes_on() && record != RowMessage::kAbsent && fits(record + 1)) {
      record = terms_.record_of_column(parcel, length(), record, choice.column);
    }
    if (record == RowMessage::kAbsent) return nullptr;
    if (fits(record + 1)) return parcel + call_.message.offset_of(length(), record);
    suspect_ = rank;
    return nullptr;
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  Terms<Team> terms_;
  Post<Team> post_;
  const int32_t me_;
  const int32_t part_bytes_;
  const int32_t most_tokens_;
  const int32_t jobs_;
  const int32_t overflow_mark_;
  int32_t suspect_ = kNobody;
};

}  // namespace ferry
