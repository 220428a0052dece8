// The send half of a quick dispatch: each token is written once for this node, or once for each of its ranks
// if the link is slow, and once for each other node. It waits only for its slot and its outboxes.
//
// For this and parcel_receive.hpp a `Mover` has `spread(record, token, part, outlet)`, which is collective.
// It reads a part of the record, or if that is null of the input's token, and writes it to each lane's
// outlet.
#pragma once

#include "protocol/offers.hpp"
#include "protocol/parcel_lists.hpp"
#include "protocol/shares.hpp"

namespace ferry {

/// Where the parcel of one rank of the node lies for another.
template <class Team>
FERRY_WORK std::byte* parcel_between(const Worker<Team>& worker, const DispatchCall& call, int32_t source,
                                     int32_t reader) {
  return worker.slot(worker.node.push ? reader : source).data + source * call.parcel_pitch;
}

template <class Team, class Mover, bool kAcross>
class ParcelSender {
 public:
  FERRY_WORK ParcelSender(Worker<Team>& worker, Mover& mover, const DispatchCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.plan.route),
        shape_(route_.shape),
        layout_(shape_, call.offers ? route_.tokens : 0),
        post_(worker, route_, call.plan.signature),
        me_(worker.node.rank),
        // Its tokens' parts would have to share a record's index.
        part_bytes_(kAcross ? 1 << 30 : pace.part_bytes) {}

  /// Returns false if this worker knows that the call has failed.
  FERRY_WORK bool run() {
    const bool sound = call_.offers ? publish() : open();
    end_sending(worker_, [&] {
      const int32_t offer = call_.offers ? route_.tokens : Greeting::kDeclined;
      if constexpr (kAcross) {
        post_.mail(offer, [&](int32_t records) { return layout_.record_at(records, call_.record_bytes); });
      }
      worker_.greet(call_.plan.signature, offer);
    });
    return sound;
  }

 private:
  /// With this many crews, one only makes the lists.
  static constexpr int32_t kManyCrews = 32;

  FERRY_WORK bool open() {
    bool sound = true;
    if (team_.mate() == team_.mates() - 1) {
      sound = worker_.begin();
      if constexpr (kAcross) sound = sound && post_.await_outboxes();
    }
    return team_.rally(sound);
  }

  FERRY_WORK bool publish() {
    const bool lists = team_.crew() == team_.crews() - 1;
    const int32_t crews = team_.crews() - (team_.crews() >= kManyCrews ? 1 : 0);
    const Shares shares(team_.crew() < crews ? route_.tokens : 0, call_.input_bytes(), part_bytes_,
                        team_.mate() * crews + team_.crew(), team_.mates() * crews);
    Item item = shares.item(0);
    if (item.row >= 0) mover_.prefetch(nullptr, item.row, item.part);

    if (lists) {
      ParcelLister<Team, kAcross> lister(worker_, call_.plan);
      lister.count();
      if (!open()) return false;
      lister.write(parcel_for(me_));
      if (kAcross || worker_.node.push) copy_lists();
    } else if (!open()) {
      return false;
    }

    FERRY_ROLLED
    for (int32_t turn = 0; shares.has(turn); item = shares.item(++turn)) {
      if (item.row >= 0) publish(item.row, item.part);
    }
    return true;
  }

  FERRY_WORK std::byte* parcel_for(int32_t reader) const {
    return parcel_between(worker_, call_, me_, reader);
  }
  /// Parcels on this node, and then those for other nodes.
  FERRY_WORK int32_t local_parcels() const { return worker_.node.push ? shape_.node_ranks : 1; }
  FERRY_WORK int32_t parcels() const { return local_parcels() + (kAcross ? worker_.node.net.relays : 0); }
  FERRY_WORK Peer relay_for(int32_t parcel) const {
    return worker_.cluster().relays[parcel - local_parcels()];
  }

  FERRY_WORK void copy_lists() {
    team_.rally(true);
    const std::byte* own = parcel_for(me_);
    const int32_t bytes = layout_.records_at - layout_.counts_at;
    for (int32_t i = 0; i < parcels(); ++i) {
      const bool local = !kAcross || i < local_parcels();
      std::byte* to = local ? parcel_for(i) : post_.channels.outbox(relay_for(i), 0);
      if (to == own) continue;
      const Part::Stretch share = Part{team_.mate(), team_.mates()}.of(bytes, 512);
      const int32_t offset = layout_.counts_at + share.begin;
      team_.copy(to + offset, own + offset, share.end - share.begin);
      if (local && team_.lane() == 0) worker_.count_link(i, share.end - share.begin);
    }
  }

  /// Whether a token has a choice on these ranks, by position.
  FERRY_WORK bool goes_to(int32_t token, int32_t first_rank, int32_t ranks) const {
    const PlanCall& plan = call_.plan;
    const int32_t count = plan.repeats() ? route_.chosen_anywhere[token] : shape_.width;
    bool found = false;
    FERRY_ROLLED
    for (int32_t i = token * shape_.width; i < token * shape_.width + count; ++i) {
      const int64_t id = plan.repeats() ? route_.choices[i].expert : plan.id_at(i);
      if (!plan.repeats() && (id < 0 || id >= shape_.experts)) continue;
      const int32_t rank = shape_.rank_of(static_cast<int32_t>(id));
      const int32_t position = plan.repeats() ? rank : worker_.position_of(rank);
      found = found || (position >= first_rank && position < first_rank + ranks);
    }
    return found;
  }

  /// Null if the parcel does without the token.
  FERRY_WORK std::byte* record_in(int32_t parcel, int32_t token, Part part) {
    if (!kAcross || parcel < local_parcels()) {
      if (worker_.node.push) {
        if (!goes_to(token, parcel, 1)) return nullptr;
        if (part.index == 0) worker_.count_link(parcel, call_.fields[0].bytes + call_.fields[1].bytes);
      }
      return parcel_for(parcel) + layout_.record_at(token, call_.record_bytes);
    }
    const Peer relay = relay_for(parcel);
    const bool goes = goes_to(token, relay.node_first, relay.node_ranks);
    const int32_t index = goes ? post_.channels.reserve(relay, 0, 1) : RowMessage::kAbsent;
    post_.channels.head_out(relay, 0).indices[token] = static_cast<uint16_t>(index);
    return goes ? post_.channels.outbox(relay, 0) + layout_.record_at(index, call_.record_bytes) : nullptr;
  }

  FERRY_WORK void publish(int32_t token, Part part) {
    FERRY_ROLLED
    for (int32_t base = 0; base < parcels(); base += Team::kLanes) {
      const int32_t parcel = base + team_.lane();
      std::byte* record = parcel < parcels() ? record_in(parcel, token, part) : nullptr;
      mover_.spread(nullptr, token, part, record != nullptr ? call_.outlet_at(record) : Outlet{});
    }
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const DispatchCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Parcel layout_;
  Post<Team> post_;
  const int32_t me_;
  const int32_t part_bytes_;
};

}  // namespace ferry
