// The workers' end of the channels: the one seam between the protocol and whatever posts the writes.
//
// Messages are numbered from the start of the step. All that arrives is untrusted: this file checks the
// envelope, and its callers each index.
#pragma once

#include "protocol/worker.hpp"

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
  FERRY_WORK Channels(Worker<Team>& worker, const RouteView& route, uint64_t signature, Chunks chunks,
                      int32_t first_chunk = 0)
      : worker_(worker),
        team_(worker.team),
        net_(worker.node.net),
        route_(route),
        signature_(signature),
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
    return state(peer).incoming[incoming(peer, chunk) % kInboxes];
  }

  FERRY_WORK int32_t& records_for(Peer peer, int32_t chunk) const {
    return state(peer).records[chunk % kOutboxes];
  }
  /// The first of `count` records of a message that is being packed.
  FERRY_WORK int32_t reserve(Peer peer, int32_t chunk, int32_t count) {
    return team_.add(&records_for(peer, chunk), count);
  }

  FERRY_WORK bool await_outboxes(const Side& side, int32_t chunk) {
    return await(side, chunk, [&](Peer peer) {
      return team_.observe(&state(peer).delivered) + kOutboxes > outgoing(peer, chunk);
    });
  }

  FERRY_WORK bool await_arrivals(const Side& side, int32_t chunk) {
    return await(side, chunk,
                 [&](Peer peer) { return team_.observe(&state(peer).arrived) > incoming(peer, chunk); });
  }

  /// Also checks the envelopes. `batches_known`: false if the envelopes are to tell the peers' batches.
  FERRY_WORK bool await_inboxes(const Side& side, int32_t chunk, bool batches_known = true) {
    if (!await_arrivals(side, chunk)) return false;
    int32_t other_call = kNobody;
    int32_t corrupt = kNobody;
    for_each_peer(side, chunk, [&](Peer peer, int32_t index) {
      const Envelope got = head_in(peer, chunk).envelope;
      if (got.signature != signature_ || got.epoch != worker_.epoch) other_call = peer.position;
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
    for_each_peer(side, chunk, [&](Peer peer, int32_t index) {
      const int32_t records = records_for(peer, chunk);
      head_out(peer, chunk).envelope = {signature_,        worker_.epoch,
                                        side.batch(index), records,
                                        head_bytes(index), static_cast<int32_t>(bytes_of(index, records))};
    });
    team_.sync();
    for (int32_t index = 0; index < side.count; ++index) {
      if (has(side, index, chunk)) {
        team_.copy(outbox(side.peers[index], chunk), &head_out(side.peers[index], chunk), head_bytes(index));
      }
    }
    // At system scope, so that it holds for the proxy and for the NIC that the proxy then starts.
    team_.release();
    for_each_peer(side, chunk, [&](Peer peer, int32_t /*index*/) {
      post(Command::kPut, peer, head_out(peer, chunk).envelope.bytes);
      records_for(peer, chunk) = 0;
      ++state(peer).sent_now;
    });
    team_.wake_peers();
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
      post(Command::kCredit, peer, 0);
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
    return await(side, 0,
                 [&](Peer peer) { return team_.observe(&state(peer).delivered) >= state(peer).sent; });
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

  /// The board is across PCIe, where all workers' polls would crowd out the rows. So one of the waiting
  /// workers watches it, and the others poll that one's copy.
  template <class Ready>
  FERRY_WORK bool await(const Side& side, int32_t chunk, Ready ready) {
    uint64_t* watched = &net_.harbour->watched;
    bool watching = false;
    for (Patience patience;;) {
      if (watching) copy_board();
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

  /// Fences are cumulative, so a worker that acquires the copy sees what the proxy released.
  FERRY_WORK void copy_board() {
    for (int32_t base = 0; base < net_.channels; base += Team::kLanes) {
      const int32_t channel = lesser(base + team_.lane(), net_.channels - 1);
      ChannelState& copy = net_.states[channel];
      const uint64_t arrived = team_.observe(net_.board->arrived + channel);
      const uint64_t delivered = team_.observe(net_.board->delivered + channel);
      const bool news = channel == base + team_.lane() && (arrived != team_.observe(&copy.arrived) ||
                                                           delivered != team_.observe(&copy.delivered));
      if (team_.ballot(news) == 0) continue;
      team_.acquire();
      for (uint32_t lanes = team_.ballot(news); lanes != 0; lanes &= lanes - 1) {
        fetch_heads(base + lowest_bit(lanes), team_.shuffle(arrived, lowest_bit(lanes)));
      }
      team_.release();
      if (news) {
        team_.signal(&copy.arrived, arrived);
        team_.signal(&copy.delivered, delivered);
      }
    }
    team_.sync();
  }

  FERRY_WORK void fetch_heads(int32_t channel, uint64_t arrived) {
    // One access brings the head of a chunk of long rows, and no message's buffer is shorter.
    constexpr int32_t kFirstBytes = 512;
    ChannelState& seen = net_.states[channel];
    for (uint64_t message = team_.observe(&seen.arrived); message < arrived; ++message) {
      Head& head = seen.incoming[message % kInboxes];
      const std::byte* from = net_.wire + net_.layout.inbox(channel, message);
      team_.copy(&head, from, kFirstBytes);
      team_.sync();
      const int64_t most = lesser<int64_t>(sizeof(Head), net_.layout.message_bytes);
      const int64_t rest = (lesser<int64_t>(head.envelope.head_bytes, most) - kFirstBytes) & -16;
      if (rest > 0) team_.copy(reinterpret_cast<std::byte*>(&head) + kFirstBytes, from + kFirstBytes, rest);
    }
  }

  FERRY_WORK void post(Command::Kind kind, Peer peer, int64_t bytes) {
    const uint64_t index = team_.add(&net_.harbour->commands, uint64_t{1});
    const Command command{static_cast<uint32_t>(bytes), static_cast<uint16_t>(peer.channel), kind,
                          Board::lap_of(index)};
    team_.signal(net_.board->commands + index % Board::kCommands, command.word());
  }

  Worker<Team>& worker_;
  Team& team_;
  const Network& net_;
  const RouteView& route_;
  const uint64_t signature_;
  const Chunks chunks_;
  const int32_t first_chunk_;
};

}  // namespace ferry
