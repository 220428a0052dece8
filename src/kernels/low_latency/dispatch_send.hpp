// The send half of a quick dispatch: each token is written once for this node, or once for each of its ranks
// if the link is slow, and once for each other node. It waits only for its slot and its outboxes.
//
// For this and dispatch_receive.hpp a `Mover` has `spread(record, token, part, outlet)`, which is collective.
// It reads a part of the record, or if that is null of the input's token, and writes it to each lane's
// outlet.
#pragma once

#include "kernels/low_latency/mode.hpp"
#include "kernels/low_latency/dispatch_plan.hpp"
#include "kernels/low_latency/work_split.hpp"

namespace ferry {

/// Where the parcel of one rank of the node lies for another.
template <class Team>
FERRY_WORK std::byte* parcel_between(const Worker<Team>& worker, const DispatchCall& call, int32_t source,
                                     int32_t reader) {
  return worker.slot(call.pushes() ? reader : source).data + source * call.parcel_pitch;
}

template <class Team, class Mover, bool kAcross>
class ParcelSender {
 public:
  /// This worker's tokens. It starts to fetch its input, which needs no slot.
  FERRY_WORK static Shares start(Team& team, Mover& mover, const DispatchCall& call, Pace pace) {
    const PlanCall& plan = call.plan;
    const int32_t crews = team.crews() - (team.crews() >= kManyCrews ? listers(team, call, pace) : 0);
    // Across nodes, a token's parts would have to share a record's index.
    const int32_t parts =
        kAcross ? 1 : most_parts(greater<int64_t>(call.input_bytes(), call.record_bytes), pace.part_bytes);
    const Shares shares(call.offers && team.crew() < crews ? plan.route.tokens : 0, parts,
                        team.mate() * crews + team.crew(), team.mates() * crews);
    if (const Item item = shares.item(0); item.row >= 0) mover.prefetch(nullptr, item.row, item.part);
    if (call.offers && team.worker() == team.crews() - 1 && !plan.repeats()) {
      const int32_t cells = plan.route.tokens * plan.route.shape.width;
      team.prefetch(plan.routing, plan.route.shape.is_map ? cells : cells * plan.id_bytes());
      if (plan.weighted) team.prefetch(plan.weights, cells * 4);
    }
    return shares;
  }

  FERRY_WORK ParcelSender(Worker<Team>& worker, Mover& mover, const DispatchCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.plan.route),
        shape_(route_.shape),
        layout_(shape_, call.offers ? route_.tokens : 0),
        post_(worker, route_),
        me_(worker.node.rank),
        listers_(listers(team_, call, pace)) {}

  /// Returns false if this worker knows that the call has failed.
  FERRY_WORK bool run(const Shares& shares) {
    const bool sound = publish(shares);
    if (worker_.hasty && !sound) return false;
    end_sending(worker_, [&] {
      const int32_t offer = call_.offers ? route_.tokens : Greeting::kDeclined;
      const uint64_t signature = signature_of(worker_, call_.plan);
      if constexpr (kAcross) {
        post_.mail(signature, offer,
                   [&](int32_t records) { return layout_.record_at(records, call_.record_bytes); });
      }
      worker_.greet(signature, offer);
    });
    return sound;
  }

 private:
  static constexpr int32_t kManyCrews = 32;

  /// The last crews. If there are many crews, they do nothing else. Lists that are copied have one maker.
  FERRY_WORK static int32_t listers(Team& team, const DispatchCall& call, Pace pace) {
    return kAcross || call.pushes() ? 1 : greater(1, team.crews() >> pace.lister_shift);
  }

  FERRY_WORK bool open() {
    bool sound = true;
    if (team_.mate() == team_.mates() - 1) {
      sound = worker_.begin();
      if constexpr (kAcross) sound = sound && post_.await_outboxes();
    }
    return team_.rally(sound);
  }

  FERRY_WORK bool publish(const Shares& shares) {
    const Part share{team_.crew() - team_.crews() + listers_, listers_};
    const bool listing = call_.offers && share.index >= 0;
    ParcelLister<Team, kAcross> lister(worker_, call_.plan, share);
    if (listing && !lister.count()) return false;
    if (!open()) return false;
    if (listing) {
      lister.write(parcel_for(me_));
      if (kAcross || call_.pushes()) copy_lists();
    }
    FERRY_ROLLED
    for (int32_t turn = 0; shares.has(turn); ++turn) {
      if (const Item item = shares.item(turn); item.row >= 0) publish(item.row, item.part);
    }
    return true;
  }

  FERRY_WORK std::byte* parcel_for(int32_t reader) const {
    return parcel_between(worker_, call_, me_, reader);
  }
  /// Parcels on this node, and then those for other nodes.
  FERRY_WORK int32_t local_parcels() const { return call_.pushes() ? shape_.node_ranks : 1; }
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
      if (local && (worker_.absent(i) || (worker_.skips && team_.ballot(worker_.to_skip(i)) != 0))) continue;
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
      found = found || (position >= first_rank && position < first_rank + ranks && !worker_.absent(position));
    }
    return found;
  }

  /// Null if the parcel does without the token.
  FERRY_WORK std::byte* record_in(int32_t parcel, int32_t token, Part part) {
    if (!kAcross || parcel < local_parcels()) {
      if (call_.pushes()) {
        if (!goes_to(token, parcel, 1) || worker_.to_skip(parcel)) return nullptr;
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
  const int32_t listers_;
};

}  // namespace ferry
