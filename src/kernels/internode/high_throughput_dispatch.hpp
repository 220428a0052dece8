// Moving the rows of a dispatch across nodes. A round is a chunk of every source's tokens. In it a rank
//
//   packs a later chunk of its own tokens, once for each node that takes them;
//   runs this chunk's jobs, where a stranger's token is gathered from its relay's window;
//   lands its guests' chunk of a lag ahead: it notes where each row is, after one copy if it is in host
//   memory.
//
// Each wait is for an earlier round, here or on another node, so the earliest round can always end.
#pragma once

#include "kernels/internode/channels.hpp"
#include "kernels/high_throughput/dispatch.hpp"
#include "kernels/internode/rounds.hpp"

namespace ferry {

template <class Team, class Mover>
class DispatchRelay {
 public:
  FERRY_WORK DispatchRelay(Worker<Team>& worker, Mover& mover, const DispatchCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.plan.route),
        message_(call.message),
        batch_(pace.batch),
        local_(worker, mover, call, pace),
        channels_(worker, call.plan.route, call.message.chunks),
        rounds_(worker) {}

  FERRY_WORK void run() {
    if (!local_.start()) return;
    JobCursor<Team> cursor(worker_, local_.items(), batch_);
    const auto job_at = [&](int64_t item) { return local_.job_at(item); };

    for (int32_t round = 0; round < chunks() + kPackAhead; ++round) {
      const int32_t chunk = round - kPackAhead;
      if ((round > 0 && !worker_.meet()) || !rounds_.open(round) || !pack(round)) return;
      // The first chunk is on its way before any other work.
      if (round > 0 && !cursor.advance(greater(chunk + 1, 0) * message_.chunks.tokens, job_at,
                                       [&](const Job& job, bool due) { return gather(job, due); })) {
        return;
      }
      if (!land(chunk + kRoundLag)) return;
      mover_.drain();
      rounds_.close(round, [&] {
        // First, so that it does not queue behind the message.
        channels_.credit(channels_.guests(), chunk - kRoundLag);
        channels_.put_rows(channels_.relays(), round, message_);
      });
    }
    local_.zero_gaps();
  }

  /// For the last worker, once the whole node is done.
  FERRY_WORK static void complete(Worker<Team>& worker, const DispatchCall& call) {
    Channels<Team> channels(worker, call.plan.route, call.message.chunks);
    const int32_t chunks = call.message.chunks.count(call.plan.route.totals->most_tokens);
    for (int32_t back = kRoundLag; back > 0; --back) channels.credit(channels.guests(), chunks - back);
    channels.end_step();
    channels.await_delivery(channels.relays());
  }

 private:
  struct Copy {
    const std::byte* record = nullptr;
    std::byte* stage = nullptr;
    int32_t token = 0;
  };

  FERRY_WORK int32_t chunks() const { return message_.chunks.count(route_.totals->most_tokens); }
  FERRY_WORK int32_t place_of(int32_t token) const { return token % (kRoundsHeld * message_.chunks.tokens); }

  /// Gives each token of a chunk, for each peer, to a lane; `plan(index, at)` returns its copy, if any.
  template <class Plan>
  FERRY_WORK void copy_chunk(int32_t peers, int32_t length, Plan plan) {
    const int32_t duties = peers * length;
    for (int32_t base = rounds_.first_duty(); base < duties; base += team_.workers() * Team::kLanes) {
      const int32_t duty = base + team_.lane() * team_.workers();
      const Copy mine = duty < duties ? plan(duty % peers, duty / peers) : Copy{};
      // Only the first lanes have a mover's buffer.
      for (uint32_t left = team_.ballot(mine.stage != nullptr); left != 0;) {
        const int first = lowest_bit(left);
        const Copy copy = team_.shuffle(mine, (first + team_.lane()) % Team::kLanes);
        const bool active =
            team_.lane() < batch_ && first + team_.lane() < Team::kLanes && copy.stage != nullptr;
        mover_.fan_out({active, {copy.token, 0, 0, 0, 0, 0, 0}, copy.record, copy.stage});
        left = first + batch_ < 32 ? left & ~bits_below(first + batch_) : 0;
      }
    }
  }

  FERRY_WORK bool pack(int32_t chunk) {
    const Side relays = channels_.relays();
    const int32_t length = message_.chunks.length(route_.tokens, chunk);
    if (!channels_.has(relays, 0, chunk)) return true;
    if (!channels_.await_outboxes(relays, chunk)) return false;
    copy_chunk(relays.count, length, [&](int32_t index, int32_t at) {
      const Peer relay = relays.peers[index];
      const int32_t token = chunk * message_.chunks.tokens + at;
      uint16_t& index_of_token = channels_.head_out(relay, chunk).indices[at];
      if (!route_.goes_to(token, relay.node_first, relay.node_ranks)) {
        index_of_token = RowMessage::kAbsent;
        return Copy{};
      }
      const int32_t record = channels_.reserve(relay, chunk, 1);
      index_of_token = static_cast<uint16_t>(record);
      return Copy{nullptr, channels_.outbox(relay, chunk) + message_.offset_of(length, record), token};
    });
    return true;
  }

  FERRY_WORK bool land(int32_t chunk) {
    if (chunk < 0 || chunk >= chunks()) return true;
    const Side guests = channels_.guests();
    if (!channels_.await_inboxes(guests, chunk)) return false;
    const std::byte* window = worker_.node.windows[worker_.node.rank];
    copy_chunk(guests.count, message_.chunks.length(route_.totals->most_tokens, chunk),
               [&](int32_t index, int32_t at) {
                 const int32_t length = message_.chunks.length(guests.batch(index), chunk);
                 if (at >= length) return Copy{};
                 const Berth berth = worker_.berth(guests.peers[index].position);
                 std::byte* message = channels_.inbox(guests.peers[index], chunk);
                 const int32_t place = place_of(chunk * message_.chunks.tokens + at);
                 const int32_t record = channels_.head_in(guests.peers[index], chunk).indices[at];
                 berth.landings[place] = 0;
                 if (record >= length) return Copy{};
                 const std::byte* from = message + message_.offset_of(length, record);
                 std::byte* to =
                     worker_.node.net.staged ? berth.data + place * message_.record_bytes : nullptr;
                 berth.landings[place] = (to != nullptr ? to : from) - window;
                 return Copy{from, to, 0};
               });
    return true;
  }

  FERRY_WORK bool gather(const Job& job, bool due) {
    const bool stranger = due && job.source >= worker_.node.ranks;
    if (team_.ballot(stranger) != 0) {
      const int32_t host = stranger ? worker_.cluster().strangers[job.source].host : 0;
      const int64_t landing = stranger ? worker_.berth(job.source).landings[place_of(job.token)] : 0;
      if (!worker_.trust(stranger && landing == 0 ? job.source : kNobody)) return false;
      mover_.fan_out({stranger, job, worker_.node.windows[host] + landing, nullptr});
      if (stranger) worker_.count_link(host, call_.fields[0].bytes + call_.fields[1].bytes + 8);
    }
    if (!local_.move(due && !stranger ? local_.spread_of(job) : Spread{})) return false;
    local_.flush();
    return true;
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const DispatchCall& call_;
  const RouteView& route_;
  const RowMessage& message_;
  const int32_t batch_;
  Dispatcher<Team, Mover> local_;
  Channels<Team> channels_;
  Rounds<Team> rounds_;
};

}  // namespace ferry
