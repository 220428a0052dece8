// A combine of small batches. Every token has a place of its own in its rank's ring, so the send half writes
// all partials at once, and the greeting after them stands for all their flags.
//
// Across nodes each rank mails its partials for another node in one parcel, and the token's rank sums those
// of each node as a group, which gives the bits of a node's sum. A rank whose partials outgrow a message
// declines.
#pragma once

#include "protocol/offers.hpp"
#include "protocol/shares.hpp"
#include "protocol/terms.hpp"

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
        terms_(worker, call),
        post_(worker, call.route, call.signature),
        me_(worker.node.rank),
        part_bytes_(pace.part_bytes),
        most_tokens_(call.route.totals->most_tokens),
        jobs_(call.route.totals->jobs) {}

  /// All ranks know this from the route.
  FERRY_WORK bool applies() const { return most_tokens_ <= call_.quick_tokens; }

  /// Returns false if this worker knows that the call has failed.
  FERRY_WORK bool send() {
    const bool sound = worker_.begin() && (!applies() || send_partials());
    mover_.settle();
    end_sending(worker_, [&] {
      int32_t offer = applies() ? 0 : Greeting::kDeclined;
      if constexpr (kAcross) {
        if (applies()) offer = mail();
      }
      worker_.greet(call_.signature, offer);
    });
    return sound;
  }

  /// For all workers, whether or not they are `sound` so far.
  FERRY_WORK Outcome receive(bool sound) {
    const Shares shares(route_.tokens, row_bytes(), part_bytes_, team_.worker(), team_.workers());
    Item item = shares.item(0);
    if (item.row >= 0) {
      team_.prefetch(route_.chosen_anywhere + item.row, 4);
      team_.prefetch(route_.choices_of(item.row), int32_t{sizeof(Choice)} * shape_.width);
    }
    const Outcome outcome = collect_offers<kAcross>(
        worker_, route_, call_.signature, sound,
        [&](int32_t /*source*/, int32_t offer) { return !kAcross || offer == length(); });
    if (outcome != Outcome::kQuick) return outcome;
    FERRY_ROLLED
    for (int32_t turn = 0; shares.has(turn); item = shares.item(++turn)) {
      if (item.row >= 0) finish(item.row, item.part);
    }
    return !kAcross || worker_.trust(suspect_) ? outcome : Outcome::kFailed;
  }

 private:
  FERRY_WORK int32_t row_bytes() const { return static_cast<int32_t>(call_.row_bytes); }
  /// Of a parcel's index: [rank of the node][token].
  FERRY_WORK int32_t length() const { return worker_.node.net.most_node_ranks * most_tokens_; }
  FERRY_WORK bool fits(int32_t records) const {
    return records < RowMessage::kAbsent &&
           call_.message.offset_of(length(), records) <= worker_.node.net.berths.parcel_bytes;
  }

  FERRY_WORK bool send_partials() {
    if constexpr (kAcross) {
      if (!open_parcels()) return false;
    }
    terms_.send_placements(false);
    if (call_.direct_offset != Placement::kStaged) {
      if (call_.weights != nullptr) terms_.publish_factors();
    } else if (!sum_jobs()) {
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
  FERRY_WORK bool sum_jobs() {
    // Across nodes, a job's parts would have to share a record's index.
    const Shares shares(jobs_, row_bytes(), kAcross ? 1 << 30 : part_bytes_, team_.worker(), team_.workers());
    FERRY_ROLLED
    for (int32_t turn = 0; shares.has(turn); turn += Team::kLanes) {
      const Item item = shares.item(turn + team_.lane());
      const Job mine = item.row >= 0 ? team_.load(route_.jobs + item.row) : Job{};
      uint32_t left = team_.ballot(mine.count > 0 && (kAcross || mine.source != me_));
      for (uint32_t ready = 0; left != 0; ready &= ready - 1) {
        if (ready == 0 && !await_any(mine, left, ready)) return false;
        const int lane = lowest_bit(ready);
        write_partial(team_.shuffle(mine, lane), team_.shuffle(item.part, lane));
        left &= ~(1U << lane);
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

  /// The job's first record, or null if the parcel is full.
  FERRY_WORK std::byte* records_in_parcel(const Job& job) {
    const Peer relay = worker_.cluster().relays[worker_.cluster().strangers[job.source].node];
    const int32_t count = terms_.partials_of(job);
    const int32_t first = team_.shuffle(team_.lane() == 0 ? post_.channels.reserve(relay, 0, count) : 0, 0);
    if (!fits(first + count)) return nullptr;
    std::byte* records = post_.channels.outbox(relay, 0) + call_.message.offset_of(length(), first);
    if (team_.lane() != 0) return records;
    post_.channels.head_out(relay, 0).indices[(job.source - relay.node_first) * most_tokens_ + job.token] =
        static_cast<uint16_t>(first);
    if (call_.rows_apart()) {
      ColumnSet columns{};
      FERRY_ROLLED
      for (int32_t i = 0; i < count; ++i) columns.add(route_.target(job, i).column);
      team_.store(at_offset<ColumnSet>(records, call_.scalars_offset), columns);
    }
    return records;
  }

  FERRY_WORK void write_partial(const Job& job, Part part) {
    const bool mailed = kAcross && job.source >= shape_.node_ranks;
    std::byte* records = nullptr;
    if (mailed) {
      records = records_in_parcel(job);
      if (records == nullptr) return;
    } else {
      records = worker_.slot(job.source).data + call_.ring.record_offset({job.token, 0}, 0);
      if (team_.lane() == 0 && part.index == 0) {
        worker_.count_link(job.source, terms_.partials_of(job) * call_.row_bytes);
      }
    }
    terms_.write_partials(mover_, job, part, [&](int32_t i, int32_t seat) {
      return records + (mailed ? i * call_.message.record_bytes : seat * call_.ring.record_bytes);
    });
  }

  /// Returns the offer.
  FERRY_WORK int32_t mail() {
    const Side relays = post_.channels.relays();
    bool full = false;
    for_each(team_, relays.count,
             [&](int32_t i) { full = full || !fits(post_.channels.records_for(relays.peers[i], 0)); });
    const int32_t offer = team_.ballot(full) != 0 ? Greeting::kDeclined : length();
    post_.mail(offer, [&](int32_t records) { return call_.message.offset_of(length(), records); });
    return offer;
  }

  FERRY_WORK void finish(int32_t index, Part part) {
    const Token token = terms_.token(index, {index, 0});
    const bool by_node = kAcross && !call_.rows_apart();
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
    if (call_.rows_apart() && record != RowMessage::kAbsent && fits(record + 1)) {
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
  int32_t suspect_ = kNobody;
};

}  // namespace ferry
