// The channels, as the protocol sees them. Whatever posts the writes is behind an `End`: see proxy_endpoint.hpp.
//
// Messages are numbered from the start of the step. All that arrives is untrusted: this file checks the
// envelope, and its callers each index.
#pragma once

#include "kernels/internode/proxy_endpoint.hpp"

namespace ferry {

/// The peers that a step sends to, or those that it hears from.
struct Side {
  const Peer* peers;
  int32_t count;
  const int32_t* batches;  ///< By position, if the messages are about the peers' tokens.
  int32_t own_batch;       ///< Otherwise.

  FERRY_WORK int32_t batch(int32_t index) const {
    return batches != nullptr ? batches[peers[index].position] : own_batch;
  }
};

/// Methods that take a `Side` are collective, and leave out a peer whose batch has no such chunk.
template <class Team>
class Channels {
 public:
  /// `first_chunk` is that of the step's first message.
  FERRY_WORK Channels(Worker<Team>& worker, const RouteView& route, Chunks chunks, int32_t first_chunk = 0)
      : worker_(worker),
        team_(worker.team),
        net_(worker.node.net),
        end_(worker),
        route_(route),
        chunks_(chunks),
        first_chunk_(first_chunk) {}

  FERRY_WORK Side relays() const {
    return {net_.harbour->cluster.relays, net_.relays, nullptr, route_.tokens};
  }
  FERRY_WORK Side guests() const {
    return {net_.harbour->cluster.guests, net_.guests, route_.source_tokens, 0};
  }

  FERRY_WORK bool has(const Side& side, int32_t index, int32_t chunk) const {
    return chunk == 0 || (chunk > 0 && chunk * chunks_.tokens < side.batch(index));
  }

  FERRY_WORK std::byte* outbox(Peer peer, int32_t chunk) const {
    return net_.wire + net_.layout.outbox(peer.channel, outgoing(peer, chunk));
  }
  FERRY_WORK std::byte* inbox(Peer peer, int32_t chunk) const {
    return net_.wire + net_.layout.inbox(peer.channel, incoming(peer, chunk));
  }
  FERRY_WORK Head& head_out(Peer peer, int32_t chunk) const {
    return state(peer).outgoing[outgoing(peer, chunk) % kOutboxes];
  }
  FERRY_WORK const Head& head_in(Peer peer, int32_t chunk) const {
    return end_.head_in(peer, incoming(peer, chunk));
  }

  FERRY_WORK int32_t& records_for(Peer peer, int32_t chunk) const {
    return state(peer).records[chunk % kOutboxes];
  }
  /// The first of `count` records of a message that is being packed.
  FERRY_WORK int32_t reserve(Peer peer, int32_t chunk, int32_t count) {
    return team_.add(&records_for(peer, chunk), count);
  }

  FERRY_WORK bool await_outboxes(const Side& side, int32_t chunk) {
    return await(side, chunk, News::kDeliveries, kOutboxes, [&](Peer peer) { return outgoing(peer, chunk); });
  }

  FERRY_WORK bool await_arrivals(const Side& side, int32_t chunk) {
    return await(side, chunk, News::kArrivals, 0, [&](Peer peer) { return incoming(peer, chunk); });
  }

  /// Also checks the envelopes. `batches_known`: false if the envelopes are to tell the peers' batches.
  FERRY_WORK bool await_inboxes(const Side& side, int32_t chunk, bool batches_known = true) {
    if (!await_arrivals(side, chunk)) return false;
    int32_t other_call = kNobody;
    int32_t corrupt = kNobody;
    for_each_peer(side, chunk, [&](Peer peer, int32_t index) {
      const Envelope got = head_in(peer, chunk).envelope;
      if (!worker_.accepts(got.signature) || got.epoch != worker_.epoch) other_call = peer.position;
      if (batches_known ? got.tokens != side.batch(index) : got.tokens < 0 || got.tokens > kMaxTokens) {
        corrupt = peer.position;
      }
    });
    return worker_.trust(other_call, Failure::kMismatch) && worker_.trust(corrupt);
  }

  /// For one worker, once all others' writes to the messages are behind a barrier. `bytes_of(index, records)`
  /// is a message's size.
  template <class BytesOf>
  FERRY_WORK void put(const Side& side, int32_t chunk, bool indexed, BytesOf bytes_of) {
    const auto head_bytes = [&](int32_t index) {
      return indexed ? RowMessage::head_bytes(chunks_.length(side.batch(index), chunk))
                     : int32_t{sizeof(Envelope)};
    };
    // Another node hears from only one rank of this, so that rank passes on the marks of all.
    const uint64_t own = worker_.signature_from(worker_.node.rank);
    const uint64_t heard = worker_.marks_heard();
    const uint64_t signature = heard != 0 ? (own & ~Signature::kMarks) | heard : own;
    for_each_peer(side, chunk, [&](Peer peer, int32_t index) {
      const int32_t records = records_for(peer, chunk);
      head_out(peer, chunk).envelope = {signature,         worker_.epoch,
                                        side.batch(index), records,
                                        head_bytes(index), static_cast<int32_t>(bytes_of(index, records))};
    });
    team_.sync();
    for (int32_t index = 0; index < side.count; ++index) {
      if (has(side, index, chunk)) {
        team_.copy(outbox(side.peers[index], chunk), &head_out(side.peers[index], chunk), head_bytes(index));
      }
    }
    // At system scope, so that it holds for a proxy, and for the NIC that reads the outbox.
    team_.release();
    for_each_peer(side, chunk, [&](Peer peer, int32_t /*index*/) {
      end_.put(peer, head_out(peer, chunk).envelope.bytes);
      records_for(peer, chunk) = 0;
      ++state(peer).sent_now;
    });
    end_.send();
  }

  FERRY_WORK void put_rows(const Side& side, int32_t chunk, const RowMessage& message) {
    put(side, chunk, true, [&](int32_t index, int32_t records) {
      return message.offset_of(chunks_.length(side.batch(index), chunk), records);
    });
  }

  /// For one worker, once all reads of the messages are behind a barrier.
  FERRY_WORK void credit(const Side& side, int32_t chunk) {
    team_.release();
    for_each_peer(side, chunk, [&](Peer peer, int32_t /*index*/) {
      end_.credit(peer);
      ++state(peer).received_now;
    });
  }

  /// For the last worker of a step.
  FERRY_WORK void end_step() {
    team_.sync();
    for_each(team_, net_.channels, [&](int32_t channel) {
      ChannelState& done = net_.states[channel];
      done.sent += done.sent_now;
      done.received += done.received_now;
      done.sent_now = done.received_now = 0;
    });
    team_.sync();
  }

  /// After `end_step`. A rank may exit once its call is over, so its messages must have arrived by then.
  FERRY_WORK bool await_delivery(const Side& side) {
    return await(side, 0, News::kDeliveries, 1, [&](Peer peer) { return state(peer).sent; });
  }

 private:
  FERRY_WORK ChannelState& state(Peer peer) const { return net_.states[peer.channel]; }
  FERRY_WORK uint64_t outgoing(Peer peer, int32_t chunk) const {
    return state(peer).sent + chunk - first_chunk_;
  }
  FERRY_WORK uint64_t incoming(Peer peer, int32_t chunk) const {
    return state(peer).received + chunk - first_chunk_;
  }

  template <class Visit>
  FERRY_WORK void for_each_peer(const Side& side, int32_t chunk, Visit visit) {
    for_each(team_, side.count, [&](int32_t index) {
      if (has(side, index, chunk)) visit(side.peers[index], index);
    });
  }

  /// Waits until each peer's count of the `news`, with `slack` added, exceeds `number(peer)`.
  /// News is costly to fetch: all workers' polls of a board across PCIe would crowd out the rows, and a
  /// courier may have to ask its NIC. So one of the waiting workers watches, and the others poll its copy.
  template <class Number>
  FERRY_WORK bool await(const Side& side, int32_t chunk, News news, uint64_t slack, Number number) {
    const auto ready = [&](Peer peer) {
      const ChannelState& seen = state(peer);
      return team_.observe(news == News::kArrivals ? &seen.arrived : &seen.delivered) + slack > number(peer);
    };
    const auto goal_of = [&](int32_t index) {
      const Peer peer = side.peers[index];
      return Goal{peer.channel, has(side, index, chunk) ? greater(number(peer) + 1, slack) - slack : 0};
    };
    uint64_t* watched = end_.lock(news);
    bool watching = false;
    for (Patience patience;;) {
      if (watching) end_.fetch(news, side.count, goal_of);
      int32_t missing = kNobody;
      for_each_peer(side, chunk, [&](Peer peer, int32_t /*index*/) {
        if (missing == kNobody && !ready(peer)) missing = peer.position;
      });
      if (team_.ballot(missing != kNobody) == 0) break;
      if (!watching &&
          team_.ballot(team_.lane() == 0 && team_.observe(watched) == 0 && team_.claim(watched)) != 0) {
        watching = true;
        team_.acquire();
      } else if (!worker_.idle_for(patience, missing, Wait::kForNetwork)) {
        return false;
      }
    }
    if (watching) {
      team_.release();
      if (team_.lane() == 0) team_.signal(watched, 0);
    }
    team_.acquire();
    return true;
  }

  Worker<Team>& worker_;
  Team& team_;
  const Network& net_;
  typename EndOf<Team>::Type end_;
  const RouteView& route_;
  const Chunks chunks_;
  const int32_t first_chunk_;
};

}  // namespace ferry
