// Follows the steps of src/protocol, and adds up what each passes to `count_link` and to `Channels::put`. A
// method is named after its step. tests/python/test_plan.py holds the totals to those of real runs.
#include "runtime/estimate_traffic.hpp"

namespace ferry {
namespace {

constexpr int64_t kFlagBytes = sizeof(uint64_t);
constexpr int64_t kCountBytes = sizeof(int32_t);
constexpr int64_t kMaskBytes = sizeof(uint32_t);
constexpr int64_t kHeaderBytes =
    sizeof(CallHeader::sequence) + sizeof(CallHeader::signature) + sizeof(CallHeader::tokens);

/// One rank's steps in one call.
class CountedSteps {
 public:
  CountedSteps(const Estimate& estimate, int rank, CallTraffic& traffic)
      : estimate_(estimate),
        nodes_(estimate.nodes()),
        me_(rank),
        home_(nodes_.node_of(rank)),
        node_(estimate.rank(rank).node),
        remote_sources_(estimate.rank(rank).remote_sources),
        dispatch_(estimate.rank(rank).dispatch),
        combine_(estimate.rank(rank).combine),
        shape_(combine_.route.shape),
        tokens_(combine_.route.tokens),
        traffic_(traffic.ranks) {}

  void send_header() { tell_node(kHeaderBytes); }
  void land_offers() {
    tell_node(std::ssize(remote_sources_) *
              int64_t{sizeof(CallHeader::sequence) + sizeof(CallHeader::signature)});
  }
  void free_slot() { tell_node(kFlagBytes); }

  /// Within one node, a dispatch that is known to stream makes no offer.
  void offer_dispatch() {
    if (!dispatch_.has_packet && !node_.across()) return;
    const Packet packet(shape_, dispatch_.has_packet ? tokens_ : 0);
    if (dispatch_.has_packet && dispatch_.pushes()) {
      for (const int peer : nodes_.members(home_)) {
        write(peer, packet.records_at - packet.counts_at + estimate_.to_rank(me_, peer).tokens * row_bytes());
      }
    }
    ready_tokens(dispatch_.has_packet, [&](int node) {
      return packet.record_at(estimate_.to_node(me_, node).tokens, dispatch_.record_bytes);
    });
  }

  void receive_packets() {
    const int64_t per_token = shape_.num_topk * int64_t{sizeof(Packet::Entry)} + kMaskBytes + row_bytes();
    for_each_source([&](int host, bool remote_rank, const Estimate::Load& load) {
      if (remote_rank || !dispatch_.pushes()) {
        read(host, counts_per_rank() * kCountBytes + load.tokens * per_token);
      }
    });
  }

  void plan() {
    for (const int peer : nodes_.members(home_)) {
      // Across nodes the counts are by position, where every rank has a full share of experts.
      write(peer, (node_.across() ? counts_per_rank() : shape_.experts_on(peer) + 1) * kCountBytes);
    }
    send_header();
    const Chunks rounds{dispatch_.plan.lists.tokens()};
    const int64_t mask_bytes = ceil_div(tokens_, kTileTokens) * kMaskBytes;
    // The lists of each round are announced as written, and all but the last as read.
    tell_node(mask_bytes + (2 * rounds.count(tokens_) - 1) * kFlagBytes);
    tell_node(std::ssize(remote_sources_) * (counts_per_rank() * kCountBytes + mask_bytes));
    for_each_other_node([&](int node) {
      stream(nodes_.relay(me_, node), rounds, estimate_.to_node(me_, node).topk_entries,
             [&](int32_t length, int32_t entries) {
               return ListMessage{nodes_.size(node) * counts_per_rank(), length}.bytes(entries);
             });
    });
    for_each_source([&](int host, bool /*remote_rank*/, const Estimate::Load& load) {
      read(host, load.tokens * int64_t{sizeof(Span)} +
                     load.topk_entries * int64_t{sizeof(TopkEntry) + sizeof(float)});
    });
  }

  void stream_dispatch() {
    if (tokens_ > dispatch_.ring.depth) send_row_offsets();
    for_each_source([&](int host, bool remote_rank, const Estimate::Load& load) {
      read(host, load.tokens * (row_bytes() + kFlagBytes));
      if (!remote_rank) write(host, load.handed_on * kFlagBytes);
    });
    if (!node_.across()) return;
    tell_node((dispatch_.message.chunks.count(tokens_) + kPackAhead) * kFlagBytes);
    for_each_other_node([&](int node) {
      stream_rows(nodes_.relay(me_, node), dispatch_.message, estimate_.to_node(me_, node).tokens);
    });
  }

  /// Returns whether its partials fit its packets.
  bool offer_combine() {
    send_row_offsets();
    for (const int peer : nodes_.members(home_)) {
      write(peer, estimate_.to_rank(peer, me_).tokens * combine_.row_bytes);
    }
    const auto bytes_for = [&](int node) {
      int32_t records = 0;
      for (const int source : nodes_.members(node)) records += estimate_.to_rank(source, me_).tokens;
      return combine_.message.offset_of(node_.net.max_node_ranks * tokens_, records);
    };
    bool fits = true;
    for_each_other_node(
        [&](int node) { fits = fits && bytes_for(node) <= node_.net.staging_layout.packet_bytes; });
    ready_tokens(fits, bytes_for);
    return fits;
  }

  void stream_combine() {
    send_row_offsets();
    for_each_source([&](int host, bool remote_rank, const Estimate::Load& load) {
      write(host, load.tokens * (combine_.row_bytes + kFlagBytes));
      if (!remote_rank) read(host, load.lapped * kFlagBytes);
    });
    if (!node_.across()) return;
    const int32_t chunk = combine_.message.chunks.tokens;
    const int32_t last = tokens_ - 1;
    const int32_t last_slice =
        last / chunk * ceil_div(chunk, combine_.slice_tokens) + last % chunk / combine_.slice_tokens;
    tell_node((last_slice + 1 + kRoundLag) * kFlagBytes);
    for (const int remote_source : remote_sources_) {
      stream_rows(remote_source, combine_.message, estimate_.to_node(remote_source, home_).tokens);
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
    traffic_[me_].messages += bytes > int64_t{sizeof(MessageHeader)} ? 1 : 0;
    traffic_[peer].net_bytes_received += bytes;
    traffic_[peer].credit_bytes += NetBufferLayout::kSignalBytes;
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

  /// Mails a packet of `bytes_for(node)` to each relay, or declines.
  template <class BytesFor>
  void ready_tokens(bool sends_packet, BytesFor bytes_for) {
    send_header();
    for_each_other_node([&](int node) {
      put(nodes_.relay(me_, node), sends_packet ? bytes_for(node) : int64_t{sizeof(MessageHeader)});
    });
  }

  void send_row_offsets() {
    tell_node((shape_.by_expert ? shape_.experts_on(me_) : 1) * kCountBytes + int64_t{sizeof(RowOffsets)});
  }

  template <class Visit>
  void for_each_other_node(Visit visit) const {
    for (int node = 0; node < nodes_.count(); ++node) {
      if (node != home_) visit(node);
    }
  }

  /// `visit(host, remote_rank, load)`: the host is the rank of this node whose window has the source's rows.
  template <class Visit>
  void for_each_source(Visit visit) const {
    for (int source = 0; source < nodes_.ranks(); ++source) {
      const bool remote_rank = nodes_.node_of(source) != home_;
      visit(remote_rank ? nodes_.relay(source, home_) : source, remote_rank, estimate_.to_rank(source, me_));
    }
  }

  const Estimate& estimate_;
  const Nodes& nodes_;
  const int me_;
  const int home_;
  const Node& node_;
  const std::vector<int>& remote_sources_;
  const DispatchCall& dispatch_;
  const CombineCall& combine_;
  const Shape& shape_;
  const int32_t tokens_;
  std::vector<RankTraffic>& traffic_;
};

}  // namespace

CallTraffic dispatch_traffic(const Estimate& estimate) {
  const int ranks = estimate.nodes().ranks();
  CallTraffic traffic{true, std::vector<RankTraffic>(ranks)};
  for (int rank = 0; rank < ranks; ++rank) {
    traffic.low_latency = traffic.low_latency && estimate.rank(rank).dispatch.has_packet;
  }
  for (int rank = 0; rank < ranks; ++rank) {
    CountedSteps steps(estimate, rank, traffic);
    steps.offer_dispatch();
    steps.land_offers();
    if (traffic.low_latency) {
      steps.receive_packets();
    } else {
      steps.plan();
      steps.stream_dispatch();
    }
    steps.free_slot();
  }
  return traffic;
}

CallTraffic combine_traffic(const Estimate& estimate) {
  const int ranks = estimate.nodes().ranks();
  CallTraffic traffic{estimate.rank(0).combine.may_be_low_latency(), std::vector<RankTraffic>(ranks)};
  for (int rank = 0; rank < ranks; ++rank) {
    CountedSteps steps(estimate, rank, traffic);
    if (!estimate.rank(rank).combine.may_be_low_latency()) {
      steps.send_header();
    } else {
      traffic.low_latency = steps.offer_combine() && traffic.low_latency;
      steps.land_offers();
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    CountedSteps steps(estimate, rank, traffic);
    if (!traffic.low_latency) steps.stream_combine();
    steps.free_slot();
  }
  return traffic;
}

}  // namespace ferry
