#include "net/proxy/fetcher.hpp"

#include <algorithm>

namespace ferry {

// A message has at most half as many pieces as the group has ranks.
static_assert(Tag::kRequest + kMaxRanks / 2 < Tag::kFieldValues);

Fetcher::Fetcher(int rank, const Nodes& nodes, const std::vector<int>& peers, NetBufferLayout layout)
    : rank_(rank), layout_(layout), remotes_(peers.size()) {
  const std::vector<int> by_channel = nodes.peers(rank);
  readers_.resize(by_channel.size());
  for (const int node : nodes.others(rank)) {
    const int channel = index_in(by_channel, nodes.relay(rank, node));
    readers_[channel] = nodes.present(node);
    for (const int other : readers_[channel]) {
      Remote& remote = remotes_[other];
      remote.peer = peers[other];
      remote.relay = nodes.relay(other, nodes.node_of(rank));
      remote.channel = channel;
      remote.handshakes_left = 2;
      queue_signal(other, 0, Tag::kHello);
    }
  }
}

int Fetcher::unconnected() const {
  const auto found =
      std::ranges::find_if(remotes_, [](const Remote& remote) { return remote.handshakes_left > 0; });
  return found == remotes_.end() ? -1 : static_cast<int>(found - remotes_.begin());
}

void Fetcher::queue(int rank, Tag tag, int64_t from, int64_t to, int64_t bytes) {
  if (silent_[rank] || silent_[rank_]) return;
  Tag cookie = tag;
  cookie.who = rank;
  tag.who = rank_;
  queue_.push_back({remotes_[rank].peer, from, to, bytes, tag.word(), cookie.word()});
}

void Fetcher::queue_signal(int rank, uint32_t high, uint32_t low) {
  queue(rank, {Tag::kHandshake, 0, high, low}, 0, NetBufferLayout::kSignalBytes,
        NetBufferLayout::kSignalBytes);
}

bool Fetcher::note_silent(const RankSet& silent, std::span<Channel> channels) {
  if (silent == silent_) return false;
  silent_ = silent;
  const auto is_out = [&](int rank) { return silent_[rank] || silent_[rank_]; };
  std::erase_if(queue_,
                [&](const Write& write) { return is_out(static_cast<int>(Tag::from(write.cookie).who)); });
  for (size_t index = 0; index < channels.size(); ++index) {
    std::erase_if(readers_[index], is_out);
    if (is_out(channels[index].link().rank)) channels[index].close(!readers_[index].empty());
  }
  return true;
}

void Fetcher::ask(int rank, uint32_t packet, uint32_t piece) {
  ++remotes_[rank].pieces_asked;
  queue_signal(rank, packet, Tag::kRequest + piece);
}

void Fetcher::serve(std::span<Channel> channels, uint64_t unpacked) {
  for (int rank = 0; rank < std::ssize(remotes_); ++rank) {
    Remote& remote = remotes_[rank];
    if (remote.peer < 0) continue;
    // While the channel is open, a late credit could free an outbox under the write.
    if (remote.request && channels[remote.channel].closed()) answer(rank, channels[remote.channel]);
    if (silent_[remote.relay] && !remote.telling && remote.told < unpacked) {
      remote.telling = true;
      remote.told = unpacked;
      queue_signal(rank, packet_id(unpacked + 1, 0), Tag::kUnpacked);
    }
  }
  for (int index = 0; index < std::ssize(channels); ++index) {
    Channel& channel = channels[index];
    while (channel.closed() && !channel.kept().empty() && !is_needed(index, channel.kept().front())) {
      channel.release_oldest();
    }
  }
}

/// A request may come before this rank's warps have sent the packet.
void Fetcher::answer(int rank, const Channel& channel) {
  Remote& remote = remotes_[rank];
  const Tag request = remote.request.value_or(Tag{});
  const auto kept = std::ranges::find(channel.kept(), request.high, &Channel::Kept::packet);
  if (kept == channel.kept().end()) return;
  remote.request.reset();
  const int64_t offset = (request.low - Tag::kRequest) * layout_.piece_bytes;
  const int64_t bytes = std::min(layout_.piece_bytes, round_up(kept->bytes, 16) - offset);
  if (bytes <= 0) return;
  queue(rank, {Tag::kHandshake, 0, 0, Tag::kPiece}, layout_.outbox(remote.channel, kept->message) + offset,
        layout_.piece_from(rank_), bytes);
}

bool Fetcher::is_needed(int channel, const Channel::Kept& kept) const {
  return std::ranges::any_of(readers_[channel], [&](int rank) {
    const std::optional<Tag>& unpacked = remotes_[rank].unpacked;
    return !unpacked || unpacked->ahead_of(kept.packet) <= 0;
  });
}

bool Fetcher::post_writes(const std::function<bool(const Write&)>& post) {
  return std::erase_if(queue_, post) > 0;
}

void Fetcher::take_arrivals(const std::function<void(int, uint64_t)>& visit) {
  for (const int rank : arrivals_) visit(rank, remotes_[rank].pieces_arrived);
  arrivals_.clear();
}

bool Fetcher::on_arrival(Tag tag) {
  if (tag.who >= remotes_.size() || remotes_[tag.who].peer < 0) return false;
  Remote& remote = remotes_[tag.who];
  if (tag.low == Tag::kHello) return remote.handshakes_left-- > 0;
  if (tag.low == Tag::kPiece) {
    arrivals_.push_back(static_cast<int>(tag.who));
    return ++remote.pieces_arrived <= remote.pieces_asked;
  }
  if (tag.low != Tag::kUnpacked) {
    remote.request = tag;
  } else if (!remote.unpacked || tag.ahead_of(remote.unpacked->high) > 0) {
    remote.unpacked = tag;
  }
  return true;
}

void Fetcher::on_completion(Tag cookie, bool delivered) {
  Remote& remote = remotes_[cookie.who];
  if (cookie.low == Tag::kHello && delivered) --remote.handshakes_left;
  if (cookie.low == Tag::kUnpacked) remote.telling = false;
}

}  // namespace ferry
