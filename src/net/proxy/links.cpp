#include "net/proxy/links.hpp"

#include <algorithm>

#include "bootstrap/agree.hpp"
#include "bootstrap/nic_choice.hpp"

namespace ferry {
namespace {

/// Each address is preceded by its length, in two bytes.
std::string join_addresses(const Rails& rails) {
  std::string joined;
  for (const auto& rail : rails) {
    const std::string address = rail->address();
    joined += {static_cast<char>(address.size() >> 8), static_cast<char>(address.size())};
    joined += address;
  }
  return joined;
}

std::vector<std::string> split_addresses(std::string_view joined, int rank) {
  std::vector<std::string> addresses;
  while (joined.size() >= 2) {
    const size_t length = size_t{static_cast<uint8_t>(joined[0])} << 8 | static_cast<uint8_t>(joined[1]);
    if (length > joined.size() - 2) break;
    addresses.emplace_back(joined.substr(2, length));
    joined.remove_prefix(2 + length);
  }
  if (!joined.empty() || addresses.empty() || addresses.size() > kMaxRails) {
    throw Error(
        concat("rank ", rank, " sent malformed addresses; run the same version of Ferry on all ranks"));
  }
  return addresses;
}

}  // namespace

Rails open_rails(const SelectedTransport& transport, const Region& region, const NetBufferLayout& layout,
                 int channels, int ranks) {
  // The worst case is that one rail gets every part of every inbox, a credit for each, the handshakes and an
  // error word. Each rank may also ask for a piece, send one, and say of every kept packet that it has it.
  const int max_arrivals =
      std::max(channels, 1) * (kInboxes + 1) * (kMaxRails + 1) + ranks * (kKeptOutboxes + 3);
  Rails rails;
  for (const Nic& nic : transport.nics) {
    rails.push_back(transport.provider->open(nic, region, max_arrivals));
    if (rails.back()->max_write_bytes() < layout.message_bytes) {
      throw Error(concat("message_bytes is ", layout.message_bytes, ", but ", nic.name, " writes at most ",
                         rails.back()->max_write_bytes(), " at once; lower it, or the hidden size"));
    }
  }
  return rails;
}

Links connect_rails(const Group& group, const Nodes& nodes, Rails rails, bool keeps_packets) {
  const std::vector<std::string> all = agree_on_bytes(group, [&] { return join_addresses(rails); });
  Links links{std::move(rails), {}};
  agree(group, [&] {
    for (const int peer : nodes.peers(group.rank)) {
      const std::vector<std::string> theirs = split_addresses(all[peer], peer);
      Link link{peer, index_in(nodes.peers(peer), group.rank), {}};
      for (size_t i = 0; i < std::max(theirs.size(), links.rails.size()); ++i) {
        const size_t rail = i % links.rails.size();
        link.paths.push_back({static_cast<int>(rail), links.rails[rail]->connect(theirs[i % theirs.size()])});
      }
      links.by_channel.push_back(std::move(link));
    }
    if (!keeps_packets) return;
    links.by_rank.assign(group.size, -1);
    for (const Link& link : links.by_channel) links.by_rank[link.rank] = link.paths[0].peer;
    for (const int node : nodes.others(group.rank)) {
      for (const int peer : nodes.present(node)) {
        if (links.by_rank[peer] < 0) {
          links.by_rank[peer] = links.rails[0]->connect(split_addresses(all[peer], peer)[0]);
        }
      }
    }
  });
  return links;
}

}  // namespace ferry
