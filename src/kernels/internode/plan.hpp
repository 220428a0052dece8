// Planning across nodes. A source sends its relay on each node the choices for that node, with its counts.
// The relay checks them and publishes them from the source's berth, so that the node reads them as it
// reads its own ranks'.
#pragma once

#include "kernels/internode/channels.hpp"

namespace ferry {

/// For a group of one node.
struct NoRelay {
  static constexpr bool kAcross = false;

  template <class Team>
  FERRY_WORK NoRelay(Worker<Team>& /*worker*/, const PlanCall& /*call*/) {}
  static FERRY_WORK void end_step() {}
};

template <class Team>
class ListRelay {
 public:
  static constexpr bool kAcross = true;

  FERRY_WORK ListRelay(Worker<Team>& worker, const PlanCall& call)
      : worker_(worker),
        team_(worker.team),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        chunks_{call.lists.tokens()},
        channels_(worker, call.route, chunks_, call.step == PlanStep::kLists ? 1 : 0) {}

  FERRY_WORK bool await_outboxes(int32_t round) {
    return channels_.await_outboxes(channels_.relays(), round);
  }

  /// Where the counts for a rank of another node go: one per expert, and then its tokens.
  FERRY_WORK int32_t* counts_for(int32_t position) const {
    const Peer relay = worker_.cluster().relays[worker_.cluster().strangers[position].node];
    return ListMessage::counts_in(channels_.outbox(relay, 0)) +
           (position - relay.node_first) * counts_per_rank();
  }

  /// Packs a block of this rank's tokens for every other node. A lane takes a token.
  FERRY_WORK void pack(int32_t round, int32_t block) {
    const Side relays = channels_.relays();
    const int32_t length = chunks_.length(route_.tokens, round);
    for (int32_t base = block * kBlockTokens; base < lesser(length, (block + 1) * kBlockTokens);
         base += Team::kLanes) {
      const int32_t at = base + team_.lane();
      const int32_t token = round * chunks_.tokens + lesser(at, length - 1);
      const Choice* choices = route_.choices_of(token);
      int32_t next = route_.chosen[token];
      const int32_t end = at < length ? route_.chosen_anywhere[token] : next;
      for (int32_t index = 0; index < relays.count; ++index) {
        const Peer relay = relays.peers[index];
        const int32_t first_expert = relay.node_first * shape_.experts_per_rank;
        const int32_t begin = next;
        while (next < end &&
               choices[next].expert < first_expert + relay.node_ranks * shape_.experts_per_rank) {
          ++next;
        }
        const Scanned<int32_t> sums = scan(team_, next - begin);
        const int32_t reserved = team_.lane() == 0 ? channels_.reserve(relay, round, sums.total) : 0;
        const int32_t first = team_.shuffle(reserved, 0) + sums.before;
        if (at >= length) continue;

        const ListMessage layout = layout_of(relay.node_ranks, length);
        std::byte* message = channels_.outbox(relay, round);
        team_.store(layout.runs_in(message) + at, {first, next - begin});
        for (int32_t i = begin; i < next; ++i) {
          Choice choice = choices[i];
          choice.expert = static_cast<int16_t>(choice.expert - first_expert);
          const float weight =
              call_.weighted ? call_.weights[int64_t{token} * shape_.width + choice.column] : 0;
          team_.store(layout.entries_in(message) + first + i - begin, {choice, weight});
        }
      }
    }
  }

  /// A barrier after `pack`: sends the round, and publishes the guests'. It ends with a barrier.
  FERRY_WORK bool trade(int32_t round) {
    const bool speaker = team_.worker() == team_.workers() - 1;
    const Side relays = channels_.relays();
    const Side guests = channels_.guests();
    if (speaker) {
      channels_.put(relays, round, false, [&](int32_t index, int32_t entries) {
        return layout_of(relays.peers[index].node_ranks, chunks_.length(route_.tokens, round)).bytes(entries);
      });
    }
    const bool counted = call_.step == PlanStep::kAll && round == 0;
    if (!channels_.await_inboxes(guests, round, !counted)) return false;

    // A guest's blocks, and then its counts.
    const int32_t duties = call_.lists.blocks + 1;
    for (int32_t berth = 0; berth < guests.count; ++berth) {
      if (!channels_.has(guests, berth, round)) continue;
      const Peer guest = guests.peers[berth];
      const Envelope envelope = channels_.head_in(guest, round).envelope;
      const int32_t length = chunks_.length(envelope.tokens, round);
      const int32_t blocks = ceil_div(length, kBlockTokens);
      const Letter letter{guest.position, channels_.inbox(guest, round), layout_of(shape_.node_ranks, length),
                          envelope};
      bool sound = envelope.records >= 0 && envelope.records <= length * shape_.width;
      for (int32_t duty = (team_.worker() + berth * duties) % team_.workers(); duty <= blocks;
           duty += team_.workers()) {
        if (duty < blocks) sound = unpack(letter, duty, sound);
        if (duty == blocks && counted) sound = pass_counts(letter) && sound;
      }
      if (!worker_.trust(sound ? kNobody : guest.position)) return false;
    }
    if (!worker_.barrier()) return false;
    if (speaker) channels_.credit(guests, round);
    return true;
  }

  FERRY_WORK void end_step() { channels_.end_step(); }

 private:
  struct Letter {
    int32_t source;
    std::byte* message;
    ListMessage layout;
    Envelope envelope;
  };

  FERRY_WORK int32_t counts_per_rank() const { return shape_.experts_per_rank + 1; }
  FERRY_WORK ListMessage layout_of(int32_t node_ranks, int32_t length) const {
    return {node_ranks * counts_per_rank(), length};
  }

  /// Like the methods below, returns whether all that this lane read was sound.
  FERRY_WORK bool pass_counts(const Letter& letter) {
    const int64_t tokens = letter.envelope.tokens;
    bool sound = true;
    for_each(team_, letter.layout.counts, [&](int32_t i) {
      const int32_t rank = i / counts_per_rank();
      if (worker_.absent(rank)) return;
      const int32_t count = ListMessage::counts_in(letter.message)[i];
      const int32_t index = i % counts_per_rank();
      SlotHead& head = *worker_.slot(rank).head;
      head.count(shape_, letter.source, index) = count;
      if (index == 0) head.greetings[letter.source].tokens = letter.envelope.tokens;
      sound = sound && count >= 0 && count <= tokens * (index < shape_.experts_per_rank ? shape_.width : 1);
      worker_.count_link(rank, sizeof count);
    });
    return sound;
  }

  FERRY_WORK bool unpack(const Letter& letter, int32_t block, bool sound) {
    const Lists lists = call_.lists.in(worker_.berth(letter.source).data, shape_);
    const int32_t first = block * kBlockTokens;
    const int32_t tokens = lesser(kBlockTokens, letter.layout.length - first);
    for_each(team_, tokens, [&](int32_t i) { sound = sound && unpack_token(letter, lists, first + i); });
    team_.sync();
    worker_.for_each_present([&](int32_t rank) {
      const Span* spans = lists.spans + int64_t{rank} * chunks_.tokens + first;
      uint32_t bits = 0;
      FERRY_UNROLL
      for (int32_t i = 0; i < tokens; ++i) bits |= static_cast<uint32_t>(spans[i].end > 0) << i;
      call_.lists.in(worker_.slot(rank).data, shape_).masks[letter.source * call_.lists.blocks + block] =
          bits;
      worker_.count_link(rank, sizeof bits);
    });
    return sound;
  }

  FERRY_WORK bool unpack_token(const Letter& letter, const Lists& lists, int32_t token) {
    const auto span = [&](int32_t rank) -> Span& { return lists.spans[rank * chunks_.tokens + token]; };
    for (int32_t rank = 0; rank < shape_.node_ranks; ++rank) span(rank) = {0, 0};
    const ListMessage::Run run = team_.load(letter.layout.runs_in(letter.message) + token);
    if (run.count < 0 || run.count > shape_.width || run.first < 0 ||
        run.first > letter.envelope.records - run.count) {
      return false;
    }
    int32_t previous = -1;
    for (int32_t i = 0; i < run.count; ++i) {
      const ListMessage::Entry entry = team_.load(letter.layout.entries_in(letter.message) + run.first + i);
      const Choice choice = entry.choice;
      const int32_t rank = shape_.rank_of(greater<int32_t>(choice.expert, 0));
      if (choice.expert < 0 || rank >= shape_.node_ranks || rank < previous || choice.position < 0 ||
          choice.column < 0 || choice.column >= shape_.width ||
          shape_.local_expert(choice.expert) >= shape_.experts_on(worker_.cluster().rank_at[rank])) {
        return false;
      }
      if (rank != previous) span(rank).begin = static_cast<int16_t>(i);
      span(rank).end = static_cast<int16_t>(i + 1);
      previous = rank;
      team_.store(lists.choices + int64_t{token} * shape_.width + i, choice);
      lists.weights[int64_t{token} * shape_.width + i] = entry.weight;
    }
    return true;
  }

  Worker<Team>& worker_;
  Team& team_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Chunks chunks_;
  Channels<Team> channels_;
};

}  // namespace ferry
