#include "platform/windows.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>

#include "platform/agree.hpp"

namespace ferry {
namespace {

struct Offer {
  std::uint64_t host;
  std::uint64_t process;
  std::uint64_t mailbox;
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

/// One rank's side of the trade. A failure to map is kept for the end, so that no peer is left waiting
/// for a descriptor.
class Trade {
 public:
  Trade(int rank, const std::vector<Offer>& offers, WindowMemory& memory)
      : rank_(rank), offers_(offers), memory_(memory), mappings_(offers.size()) {}

  std::vector<Mapping> run(const WindowMemory::Created& own, const Mailbox& mailbox) {
    const auto size = static_cast<int>(offers_.size());
    mappings_[rank_] = own.mapping;
    // Taking a descriptor for each one sent bounds those in flight, which count against ulimit -n.
    for (int step = 1; step < size; ++step) {
      const int peer = (rank_ + step) % size;
      if (!own.descriptor || offers_[peer].process == offers_[rank_].process) {
        map(peer, {});
        continue;
      }
      mailbox.send(offers_[peer].mailbox, rank_, own.descriptor);
      const Mailbox::Letter letter = mailbox.receive();
      if (letter.sender < 0 || letter.sender >= size) throw Error("a window arrived from outside the group");
      map(letter.sender, letter.descriptor);
    }
    if (!unreachable_.empty()) {
      throw Error(concat("it cannot map the window of ", name_ranks(unreachable_), ": ", cause_));
    }
    return mappings_;
  }

 private:
  void map(int peer, const Descriptor& descriptor) {
    const Offer& offer = offers_[peer];
    try {
      if (offer.process == offers_[rank_].process) {
        mappings_[peer] = Registration::find(offer.mailbox);
        memory_.adopt(offer.handle, mappings_[peer]);
      } else {
        mappings_[peer] = memory_.open(offer.handle, descriptor);
      }
    } catch (const Error& error) {
      unreachable_.push_back(peer);
      cause_ = error.what();
    }
  }

  int rank_;
  const std::vector<Offer>& offers_;
  WindowMemory& memory_;
  std::vector<Mapping> mappings_;
  std::vector<int> unreachable_;
  std::string cause_;
};

}  // namespace

std::uint64_t host_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  if (boot.empty()) {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    boot = name.data();
  }
  // Abstract sockets belong to a network namespace.
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return std::hash<std::string>{}(concat(boot, ' ', network.st_ino));
}

std::uint64_t process_id() {
  // The random part tells containers apart, and the pid the children of a fork.
  static const std::uint64_t kRandom = random_word();
  return kRandom + static_cast<std::uint64_t>(getpid());
}

Windows map_windows(const Group& group, WindowMemory& memory, std::int64_t bytes, double timeout_seconds) {
  WindowMemory::Created own;
  std::unique_ptr<Mailbox> mailbox;
  std::unique_ptr<Registration> registration;
  const std::vector<Offer> offers = agree(group, [&] {
    own = memory.create(bytes);
    mailbox = std::make_unique<Mailbox>(timeout_seconds);
    registration = std::make_unique<Registration>(mailbox->address(), own.mapping);
    return Offer{host_id(), process_id(), mailbox->address(), own.handle};
  });
  for (int rank = 0; rank < group.size && !memory.crosses_hosts(); ++rank) {
    if (offers[rank].host != offers[0].host) {
      throw SetupError(concat("ranks 0 and ", rank,
                              " cannot share memory, because they are on different hosts or ",
                              "in different network namespaces; put the group's ranks on one node"));
    }
  }
  Windows windows{{}, own.handle.bytes};
  agree(group, [&] { windows.mappings = Trade(group.rank, offers, memory).run(own, *mailbox); });
  return windows;
}

}  // namespace ferry
