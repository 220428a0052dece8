#include "backend/cuda/jit/kernel_cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>
#include <thread>

#include "bootstrap/descriptor.hpp"
#include "common/text.hpp"

namespace ferry {
namespace {

constexpr off_t kMaxEntryBytes = off_t{1} << 28;

/// The start of an entry's file. The binary follows it.
std::string header(const std::string& key, std::string_view binary) {
  return concat("ferry kernel 1\n", key, '\n', checksum(binary), '\n');
}

/// An entry is executable code, so one that another user could have written is ignored.
bool trusted(const struct stat& file) {
  return S_ISREG(file.st_mode) && (file.st_uid == geteuid() || file.st_uid == 0) &&
         (file.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// Repeats `read` or `write` until all bytes have moved.
template <class Move, class Byte>
bool move_all(Move move, const Descriptor& file, Byte* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = move(file.get(), data + done, bytes - done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

std::optional<std::string> read_entry(const std::string& path, const std::string& key) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 || !trusted(status) || status.st_size > kMaxEntryBytes) {
    return {};
  }
  std::string entry(status.st_size, '\0');
  const size_t header_bytes = header(key, "").size();
  if (entry.size() < header_bytes || !move_all(read, file, entry.data(), entry.size())) return {};
  std::string binary = entry.substr(header_bytes);
  if (!entry.starts_with(header(key, binary))) return {};
  return binary;
}

/// Returns `errno`, or 0. No `fsync` is needed, because an entry that a crash tears fails its checksum.
int write_entry(const KernelCache& cache, const std::string& path, const std::string& entry) {
  const std::string temporary = concat(path, '.', std::hex, random_word(), ".tmp");
  Descriptor file(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return errno;
  int error = move_all(write, file, entry.data(), entry.size()) ? 0 : errno;
  file = Descriptor();  // NFS sends the bytes when the file is closed.
  if (error == 0 && cache.rename(temporary.c_str(), path.c_str()) != 0) error = errno;
  if (error != 0) unlink(temporary.c_str());
  return error;
}

/// Errors are ignored here, because they show when the entry is written.
void make_folders(const std::filesystem::path& folder) {
  std::filesystem::path path;
  for (const std::filesystem::path& part : folder) mkdir((path /= part).c_str(), 0700);
}

/// Locks an entry for building, or gives up after `wait_limit`. The system releases the lock of a dead
/// process.
class BuildLock {
 public:
  BuildLock(const std::string& path, std::chrono::milliseconds wait_limit)
      : file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600)) {
    const auto deadline = std::chrono::steady_clock::now() + wait_limit;
    while (file_ && flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR) &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
  BuildLock(const BuildLock&) = delete;
  /// Closing the file would not unlock it if the process has forked in the meantime.
  ~BuildLock() {
    if (file_) flock(file_.get(), LOCK_UN);
  }

 private:
  Descriptor file_;
};

}  // namespace

KernelCache::Fetched KernelCache::fetch(const std::string& key,
                                        const std::function<std::string()>& build) const {
  if (folder.empty()) return {build(), "there is no home folder"};
  const std::string stem = concat(folder, '/', checksum(key));
  const std::string path = stem + ".kernel";
  if (auto binary = read_entry(path, key)) return {std::move(*binary)};

  make_folders(folder);
  const BuildLock lock(stem + ".lock", wait_limit);
  if (auto binary = read_entry(path, key)) return {std::move(*binary)};
  Fetched fetched{build()};
  if (const int error = write_entry(*this, path, header(key, fetched.binary) + fetched.binary); error != 0) {
    fetched.store_error = concat("writing to ", folder, " failed: ", std::generic_category().message(error));
  }
  return fetched;
}

}  // namespace ferry
