// Follows the steps of src/protocol, and adds up what each passes to `count_link` and to `Channels::put`. A
// method is named after its step. tests/python/test_plan.py holds the totals to those of real runs.
#include "runtime/estimate_traffic.hpp"

namespace ferry {
namespace {

constexpr int64_t kFlagBytes = sizeof(uint64_t);
constexpr int64_t kCountBytes = sizeof(int32_t);
constexpr int64_t kMaskBytes = sizeof(uint32_t);
constexpr int64_t kGreetingBytes =
    sizeof(Greeting::stamp) + sizeof(Greeting::signature) + sizeof(Greeting::tokens);

/// One rank's steps in one call.
class CountedSteps {
 public:
  CountedSteps(const Forecast& forecast, int rank, CallTraffic& traffic)
      : forecast_(forecast),
        nodes_(forecast.nodes()),
        me_(rank),
        home_(nodes_.node_of(rank)),
        node_(forecast.rank(rank).node),
        guests_(forecast.rank(rank).guests),
        dispatch_(forecast.rank(rank).dispatch),
        combine_(forecast.rank(rank).combine),
        shape_(combine_.route.shape),
        tokens_(combine_.route.tokens),
        traffic_(traffic.ranks) {}

  void greet() { tell_node(kGreetingBytes); }
  void land_offers() {
    tell_node(std::ssize(guests_) * int64_t{sizeof(Greeting::stamp) + sizeof(Greeting::signature)});
  }
  void free_slot() { tell_node(kFlagBytes); }

  /// Within one node, a dispatch that is known to stream makes no offer.
  void offer_dispatch() {
    if (!dispatch_.offers && !node_.across()) return;
    const Parcel parcel(shape_, dispatch_.offers ? tokens_ : 0);
    if (dispatch_.offers && dispatch_.pushes()) {
      for (const int peer : nodes_.members(home_)) {
        write(peer, parcel.records_at - parcel.counts_at + forecast_.to_rank(me_, peer).tokens * row_bytes());
      }
    }
    offer(dispatch_.offers, [&](int node) {
      return parcel.record_at(forecast_.to_node(me_, node).tokens, dispatch_.record_bytes);
    });
  }

  void receive_parcels() {
    const int64_t per_token = shape_.width * int64_t{sizeof(Parcel::Entry)} + kMaskBytes + row_bytes();
    for_each_source([&](int host, bool stranger, const Forecast::Load& load) {
      if (stranger || !dispatch_.pushes()) {
        read(host, counts_per_rank() * kCountBytes + load.tokens * per_token);
      }
    });
  }

  void plan() {
    for (const int peer : nodes_.members(home_)) {
      // Across nodes the counts are by position, where every rank has a full share of experts.
      write(peer, (node_.across() ? counts_per_rank() : shape_.experts_on(peer) + 1) * kCountBytes);
    }
    greet();
    const Chunks rounds{dispatch_.plan.lists.tokens()};
    const int64_t mask_bytes = ceil_div(tokens_, kBlockTokens) * kMaskBytes;
    // The lists of each round are announced as written, and all but the last as read.
    tell_node(mask_bytes + (2 * rounds.count(tokens_) - 1) * kFlagBytes);
    tell_node(std::ssize(guests_) * (counts_per_rank() * kCountBytes + mask_bytes));
    for_each_other_node([&](int node) {
      stream(nodes_.relay(me_, node), rounds, forecast_.to_node(me_, node).choices,
             [&](int32_t length, int32_t entries) {
               return ListMessage{nodes_.size(node) * counts_per_rank(), length}.bytes(entries);
             });
    });
    for_each_source([&](int host, bool /*stranger*/, const Forecast::Load& load) {
      read(host,
           load.tokens * int64_t{sizeof(Span)} + load.choices * int64_t{sizeof(Choice) + sizeof(float)});
    });
  }

  void stream_dispatch() {
    if (tokens_ > dispatch_.ring.places) send_placements();
    for_each_source([&](int host, bool stranger, const Forecast::Load& load) {
      read(host, load.tokens * (row_bytes() + kFlagBytes));
      if (!stranger) write(host, load.handed_on * kFlagBytes);
    });
    if (!node_.across()) return;
    tell_node((dispatch_.message.chunks.count(tokens_) + kPackAhead) * kFlagBytes);
    for_each_other_node([&](int node) {
      stream_rows(nodes_.relay(me_, node), dispatch_.message, forecast_.to_node(me_, node).tokens);
    });
  }

  /// Returns whether its partials fit its parcels.
  bool offer_combine() {
    send_placements();
    for (const int peer : nodes_.members(home_)) {
      write(peer, forecast_.to_rank(peer, me_).tokens * combine_.row_bytes);
    }
    const auto bytes_for = [&](int node) {
      int32_t records = 0;
      for (const int source : nodes_.members(node)) records += forecast_.to_rank(source, me_).tokens;
      return combine_.message.offset_of(node_.net.most_node_ranks * tokens_, records);
    };
    bool fits = true;
    for_each_other_node([&](int node) { fits = fits && bytes_for(node) <= node_.net.berths.parcel_bytes; });
    offer(fits, bytes_for);
    return fits;
  }

  void stream_combine() {
    send_placements();
    for_each_source([&](int host, bool stranger, const Forecast::Load& load) {
      write(host, load.tokens * (combine_.row_bytes + kFlagBytes));
      if (!stranger) read(host, load.lapped * kFlagBytes);
    });
    if (!node_.across()) return;
    const int32_t chunk = combine_.message.chunks.tokens;
    const int32_t last = tokens_ - 1;
    const int32_t last_slice =
        last / chunk * ceil_div(chunk, combine_.slice_tokens) + last % chunk / combine_.slice_tokens;
    tell_node((last_slice + 1 + kRoundLag) * kFlagBytes);
    for (const int guest : guests_) {
      stream_rows(guest, combine_.message, forecast_.to_node(guest, home_).tokens);
    }
  }

 private:
  int32_t counts_per_rank() const { return shape_.experts_per_rank + 1; }
  int64_t row_bytes() const { return dispatch_.fields[0].bytes + dispatch_.fields[1].bytes; }

  void cross_link(int from, int to, int64_t bytes) {
    if (from == to) return;
    traffic_[me_].link_bytes += bytes;
    traffic_[from].link_out += bytes;
    traffic_[to].link_in += bytes;
  }
  void read(int peer, int64_t bytes) { cross_link(peer, me_, bytes); }
  void write(int peer, int64_t bytes) { cross_link(me_, peer, bytes); }
  void tell_node(int64_t bytes) {
    for (const int peer : nodes_.members(home_)) write(peer, bytes);
  }

  void put(int peer, int64_t bytes) {
    traffic_[me_].net_bytes_sent += bytes;
    traffic_[me_].messages += bytes > int64_t{sizeof(Envelope)} ? 1 : 0;
    traffic_[peer].net_bytes_received += bytes;
    traffic_[peer].credit_bytes += WireLayout::kSignalBytes;
  }

  /// All records have one size, so the first message can stand for those that hold them.
  template <class BytesOf>
  void stream(int peer, Chunks chunks, int32_t records, BytesOf bytes_of) {
    for (int32_t chunk = 0; chunk < chunks.count(tokens_); ++chunk) {
      put(peer, bytes_of(chunks.length(tokens_, chunk), chunk == 0 ? records : 0));
    }
  }
  void stream_rows(int peer, const RowMessage& message, int32_t records) {
    stream(peer, message.chunks, records,
           [&](int32_t length, int32_t rows) { return message.offset_of(length, rows); });
  }

  /// Mails a parcel of `bytes_for(node)` to each relay, or declines.
  template <class BytesFor>
  void offer(bool has_parcel, BytesFor bytes_for) {
    greet();
    for_each_other_node([&](int node) {
      put(nodes_.relay(me_, node), has_parcel ? bytes_for(node) : int64_t{sizeof(Envelope)});
    });
  }

  void send_placements() {
    tell_node((shape_.by_expert ? shape_.experts_on(me_) : 1) * kCountBytes + int64_t{sizeof(Placement)});
  }

  template <class Visit>
  void for_each_other_node(Visit visit) const {
    for (int node = 0; node < nodes_.count(); ++node) {
      if (node != home_) visit(node);
    }
  }

  /// `visit(host, stranger, load)`: the host is the rank of this node whose window has the source's rows.
  template <class Visit>
  void for_each_source(Visit visit) const {
    for (int source = 0; source < nodes_.ranks(); ++source) {
      const bool stranger = nodes_.node_of(source) != home_;
      visit(stranger ? nodes_.relay(source, home_) : source, stranger, forecast_.to_rank(source, me_));
    }
  }

  const Forecast& forecast_;
  const Nodes& nodes_;
  const int me_;
  const int home_;
  const Node& node_;
  const std::vector<int>& guests_;
  const DispatchCall& dispatch_;
  const CombineCall& combine_;
  const Shape& shape_;
  const int32_t tokens_;
  std::vector<RankTraffic>& traffic_;
};

}  // namespace

CallTraffic dispatch_traffic(const Forecast& forecast) {
  const int ranks = forecast.nodes().ranks();
  CallTraffic traffic{true, std::vector<RankTraffic>(ranks)};
  for (int rank = 0; rank < ranks; ++rank) {
    traffic.quick = traffic.quick && forecast.rank(rank).dispatch.offers;
  }
  for (int rank = 0; rank < ranks; ++rank) {
    CountedSteps steps(forecast, rank, traffic);
    steps.offer_dispatch();
    steps.land_offers();
    if (traffic.quick) {
      steps.receive_parcels();
    } else {
      steps.plan();
      steps.stream_dispatch();
    }
    steps.free_slot();
  }
  return traffic;
}

CallTraffic combine_traffic(const Forecast& forecast) {
  const int ranks = forecast.nodes().ranks();
  CallTraffic traffic{forecast.rank(0).combine.may_be_quick(), std::vector<RankTraffic>(ranks)};
  for (int rank = 0; rank < ranks; ++rank) {
    CountedSteps steps(forecast, rank, traffic);
    if (!forecast.rank(rank).combine.may_be_quick()) {
      steps.greet();
    } else {
      traffic.quick = steps.offer_combine() && traffic.quick;
      steps.land_offers();
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    CountedSteps steps(forecast, rank, traffic);
    if (!traffic.quick) steps.stream_combine();
    steps.free_slot();
  }
  return traffic;
}

}  // namespace ferry
