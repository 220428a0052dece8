#include "net/plugins/libfabric/shm_peers.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <iomanip>
#include <map>
#include <mutex>

#include "bootstrap/descriptor.hpp"
#include "net/plugins/libfabric/handles.hpp"

namespace ferry::libfabric {
namespace {

constexpr int kMaxPeerSlots = 256;
constexpr std::string_view kLockSuffix = ".lock";

struct Published {
  std::weak_ptr<void> endpoint;
  std::weak_ptr<ShmLock> shm_lock;
};

std::mutex rails_mutex;
/// This process's shm rails, by the name of their file. It is never destroyed, because a rail may close
/// during the process's exit.
auto& own_rails = *new std::map<std::string, Published>;

std::string lock_file(const std::string& file) { return concat(file, kLockSuffix); }

void delete_pair(const std::string& file) {
  shm_unlink(file.c_str());
  shm_unlink(lock_file(file).c_str());
}

/// An owner takes `flock` on its lock file before it gives the file a size. So a file with a size and no
/// `flock` has lost its owner.
void delete_orphans() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  for (fs::directory_iterator entry("/dev/shm", ignored), end; entry != end; entry.increment(ignored)) {
    const std::string name = entry->path().filename();
    const std::string file = name.substr(0, kShmPrefix.size() + kShmDigits);
    if (!name.starts_with(kShmPrefix) || name != lock_file(file)) continue;
    const Descriptor lock(shm_open(name.c_str(), O_RDWR, 0));
    struct stat status {};
    if (lock && fstat(lock.get(), &status) == 0 && status.st_uid == geteuid() && status.st_size > 0 &&
        flock(lock.get(), LOCK_EX | LOCK_NB) == 0) {
      delete_pair(file);
    }
  }
}

/// A new file is zero, which is a free lock.
std::shared_ptr<ShmLock> map_lock(const std::string& file, bool create) {
  const int descriptor = shm_open(lock_file(file).c_str(), O_RDWR | (create ? O_CREAT | O_EXCL : 0), 0600);
  if (descriptor < 0) {
    check(-errno, concat("opening /dev/shm/", lock_file(file)),
          create ? "check that /dev/shm is writable"
                 : "shm needs its peers alive, on this host, and all connected before the first write");
  }
  if (create) flock(descriptor, LOCK_SH);  // The mapping keeps the `flock` once the descriptor is closed.
  // Allocate the page now, because touching one that a full /dev/shm cannot give raises SIGBUS.
  int cause = posix_fallocate(descriptor, 0, sizeof(ShmLock));
  void* memory = mmap(nullptr, sizeof(ShmLock), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) cause = errno;
  close(descriptor);
  std::shared_ptr<ShmLock> shm_lock;
  if (memory != MAP_FAILED) {
    shm_lock.reset(static_cast<ShmLock*>(memory), [](ShmLock* at) { munmap(at, sizeof(ShmLock)); });
  }
  if (cause != 0 && create) shm_unlink(lock_file(file).c_str());
  check(-cause, concat("mapping /dev/shm/", lock_file(file)), "make room in /dev/shm");
  return shm_lock;
}

/// The provider's own name is the process id, which containers that share /dev/shm have in common.
std::string random_file() {
  return concat(kShmPrefix, std::hex, std::setfill('0'), std::setw(kShmDigits), random_word());
}

}  // namespace

ShmPeers::ShmPeers() : file_(random_file()), shm_lock_(map_lock(file_, true)) {
  const std::lock_guard lock(rails_mutex);
  if (own_rails.empty()) delete_orphans();
}

ShmPeers::~ShmPeers() {
  shm_lock_->closed.test_and_set();
  delete_files();
  const std::lock_guard lock(rails_mutex);
  own_rails.erase(file_);
}

std::string ShmPeers::endpoint_name() const { return concat(kShmScheme, file_); }

void ShmPeers::publish(const std::shared_ptr<void>& endpoint) {
  const std::lock_guard lock(rails_mutex);
  own_rails[file_] = {endpoint, shm_lock_};
}

ShmLock* ShmPeers::add(Address& peer) {
  if (deleted_) {
    throw Error("an shm rail cannot connect after its writes have begun; connect to all peers first");
  }
  const std::string file = peer.name.substr(kShmScheme.size(), kShmPrefix.size() + kShmDigits);
  std::shared_ptr<ShmLock> shm_lock;
  {
    const std::lock_guard lock(rails_mutex);
    if (const auto found = own_rails.find(file); found != own_rails.end()) {
      held_.push_back(found->second.endpoint.lock());
      shm_lock = found->second.shm_lock.lock();
    }
  }
  // Under another name for the same file, a peer in this process is mapped like any other. It then takes a
  // second slot in the provider's table, under its own name, and the provider does not check that table for
  // overflow.
  const bool aliased = shm_lock && fi_version() >= FI_VERSION(2, 0);
  const int slots = slots_ + (aliased ? 2 : 1);
  if (slots > kMaxPeerSlots) throw Error("an shm rail has no room for another peer; use tcp");
  if (!shm_lock) shm_lock = map_lock(file, false);
  if (aliased) {
    peer.name = concat(kShmScheme, '/', file, '\0');
    aliased_.insert(shm_lock.get());
  }
  slots_ = slots;
  held_.push_back(shm_lock);
  ++unmapped_;
  return shm_lock.get();
}

void ShmPeers::note_mapped(const ShmLock* peer) {
  if (!aliased_.contains(peer) && --unmapped_ == 0) delete_files();
}

void ShmPeers::delete_files() {
  delete_pair(file_);
  deleted_ = true;
}

}  // namespace ferry::libfabric
