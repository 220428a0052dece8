#include "bootstrap/windows.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "bootstrap/agree.hpp"

namespace ferry {
namespace {

constexpr std::int64_t kNonceBytes = sizeof(std::uint64_t);

struct WindowInfo {
  std::uint64_t host;
  std::uint64_t process;
  std::uint64_t descriptor_socket;
  WindowHandle handle;
};

/// Lets the threads of a process share ownership of a window, so that it outlives its rank.
class Registration {
 public:
  Registration(std::uint64_t key, const Mapping& mapping) : key_(key) {
    const std::scoped_lock lock(mutex_);
    mappings_[key] = mapping;
  }
  Registration(const Registration&) = delete;
  ~Registration() {
    const std::scoped_lock lock(mutex_);
    mappings_.erase(key_);
  }

  static Mapping find(std::uint64_t key) {
    const std::scoped_lock lock(mutex_);
    const auto found = mappings_.find(key);
    if (found == mappings_.end()) throw Error("a thread of the group left set-up early");
    return found->second;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<std::uint64_t, Mapping> mappings_;
  std::uint64_t key_;
};

/// Creates one rank's window, and maps its peers'. A failure to map is reported only at the end, so that no
/// peer is left waiting for a descriptor.
class WindowMapper {
 public:
  /// Collective.
  WindowMapper(const Group& group, WindowMemory& memory, std::int64_t bytes, double timeout_seconds,
               WindowMemory::Created prepared = {})
      : rank_(group.rank), memory_(memory), own_(std::move(prepared)) {
    infos_ = agree(group, [&] {
      if (own_.mapping == nullptr) own_ = memory.create(bytes);
      descriptor_socket_ = std::make_unique<DescriptorSocket>(timeout_seconds);
      registration_ = std::make_unique<Registration>(descriptor_socket_->address(), own_.mapping);
      return WindowInfo{host_id(), process_id(), descriptor_socket_->address(), own_.handle};
    });
  }

  std::int64_t bytes_of(int peer) const { return infos_[peer].handle.bytes; }
  bool same_process(int peer) const { return infos_[peer].process == infos_[rank_].process; }
  bool same_host(int peer) const { return infos_[peer].host == infos_[rank_].host; }

  /// All `members` call this with the same list. The entry of a window that cannot be mapped is null.
  std::vector<Mapping> run(const std::vector<int>& members) {
    const auto size = static_cast<int>(members.size());
    const int me = index_in(members, rank_);
    std::vector<Mapping> mappings(size);
    mappings[me] = own_.mapping;
    // Receiving one descriptor for each one sent bounds those in flight, which count against ulimit -n.
    for (int step = 1; step < size; ++step) {
      const int index = (me + step) % size;
      const WindowInfo& info = infos_[members[index]];
      if (!own_.descriptor || same_process(members[index])) {
        mappings[index] = map(members[index], {});
        continue;
      }
      descriptor_socket_->send(info.descriptor_socket, me, own_.descriptor);
      const DescriptorSocket::Received received = descriptor_socket_->receive();
      if (received.sender < 0 || received.sender >= size) {
        throw Error("a window arrived from outside the group");
      }
      mappings[received.sender] = map(members[received.sender], received.descriptor);
    }
    return mappings;
  }

  /// A nonce is the rank's socket address, which is random and which all ranks know. The first word of a
  /// window has its owner's, so that the copies to the peers start on the device, and take the link.
  void send_nonces(const std::vector<int>& members, const std::vector<Mapping>& mappings) {
    memory_.copy(own_.mapping.get(), &infos_[rank_].descriptor_socket, kNonceBytes);
    for (size_t i = 0; i < members.size(); ++i) {
      if (mappings[i] == nullptr) continue;
      memory_.copy(mappings[i].get() + (1 + rank_) * kNonceBytes, own_.mapping.get(), kNonceBytes);
    }
  }

  /// Once all ranks have sent theirs: a byte for each rank, which is 1 if its nonce is here.
  std::string arrived_nonces() {
    std::vector<std::uint64_t> nonces(infos_.size());
    memory_.copy(nonces.data(), own_.mapping.get() + kNonceBytes, std::ssize(nonces) * kNonceBytes);
    std::string arrived;
    for (size_t rank = 0; rank < nonces.size(); ++rank) {
      arrived += nonces[rank] == infos_[rank].descriptor_socket ? '\1' : '\0';
    }
    return arrived;
  }

  /// Returns an empty text if the windows of all ranks that satisfy `among` were mapped.
  template <class Among>
  std::string unavailable_reason(Among among) const {
    std::vector<int> ranks;
    std::copy_if(unreachable_.begin(), unreachable_.end(), std::back_inserter(ranks), among);
    std::sort(ranks.begin(), ranks.end());
    return ranks.empty() ? "" : concat("cannot map the window of ", name_ranks(ranks), ": ", cause_);
  }

 private:
  Mapping map(int peer, const Descriptor& descriptor) {
    const WindowInfo& info = infos_[peer];
    try {
      if (!same_process(peer)) return memory_.open(info.handle, descriptor);
      Mapping mapping = Registration::find(info.descriptor_socket);
      memory_.adopt(info.handle, mapping);
      return mapping;
    } catch (const Error& error) {
      unreachable_.push_back(peer);
      cause_ = error.what();
      return nullptr;
    }
  }

  int rank_;
  WindowMemory& memory_;
  WindowMemory::Created own_;
  std::unique_ptr<DescriptorSocket> descriptor_socket_;
  std::unique_ptr<Registration> registration_;
  std::vector<WindowInfo> infos_;
  std::vector<int> unreachable_;
  std::string cause_;
};

}  // namespace

Windows map_windows(const Group& group, const std::vector<int>& members, WindowMemory& memory,
                    std::int64_t bytes, double timeout_seconds, PreparedWindow& prepared) {
  WindowMapper mapper(group, memory, bytes, timeout_seconds,
                      prepared.bytes == bytes ? std::exchange(prepared, {}).window : WindowMemory::Created{});
  Windows windows;
  for (const int member : members) {
    windows.bytes.push_back(mapper.bytes_of(member));
    windows.shares_addresses |= member != group.rank && mapper.same_process(member);
  }
  agree(group, [&] {
    windows.mappings = mapper.run(members);
    const std::string unavailable_reason = mapper.unavailable_reason([](int /*peer*/) { return true; });
    if (!unavailable_reason.empty()) throw Error("it " + unavailable_reason);
  });
  return windows;
}

Cliques find_hosts(const Group& group) {
  const std::vector<std::uint64_t> hosts = agree(group, host_id);
  Cliques cliques;
  for (const std::uint64_t host : hosts) {
    cliques.labels.push_back(static_cast<int>(std::find(hosts.begin(), hosts.end(), host) - hosts.begin()));
  }
  return cliques;
}

Cliques probe_windows(const Group& group, WindowMemory& memory, double timeout_seconds) {
  WindowMapper mapper(group, memory, (1 + group.size) * kNonceBytes, timeout_seconds);
  // Each rank sends a byte for each rank, followed by the reason for any failure.
  std::vector<std::string> reaches = agree_on_bytes(group, [&] {
    std::vector<int> members;
    for (int rank = 0; rank < group.size; ++rank) {
      if (memory.crosses_hosts() || mapper.same_host(rank)) members.push_back(rank);
    }
    const std::vector<Mapping> mappings = mapper.run(members);
    mapper.send_nonces(members, mappings);
    std::string reach(group.size, '\0');
    for (size_t i = 0; i < members.size(); ++i) reach[members[i]] = mappings[i] != nullptr ? 1 : 0;
    return reach + mapper.unavailable_reason([&](int peer) { return mapper.same_host(peer); });
  });
  std::vector<std::string> arrived = agree_on_bytes(group, [&] { return mapper.arrived_nonces(); });
  for (std::string& nonces : arrived) nonces.resize(group.size);
  std::string unavailable_reason;
  for (int rank = group.size - 1; rank >= 0; --rank) {
    if (std::ssize(reaches[rank]) > group.size) {
      unavailable_reason = concat("rank ", rank, " ", reaches[rank].substr(group.size));
    }
    reaches[rank].resize(group.size);
    for (int peer = 0; peer < group.size; ++peer) {
      if (reaches[rank][peer] == 0 || arrived[peer][rank] != 0) continue;
      reaches[rank][peer] = 0;
      unavailable_reason = concat("rank ", rank, " maps the window of rank ", peer,
                                  ", but its writes are lost; check the host's IOMMU and PCIe ACS settings");
    }
  }
  return {Cliques::of(reaches).labels, unavailable_reason};
}

}  // namespace ferry
