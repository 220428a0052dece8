#include "link.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

namespace ferry::simulated_gin {

/// The packets from one rank to another. It starts as zeros.
struct Link::Ring {
  static constexpr uint64_t kPackets = 4;

  struct Packet {
    Put put;
    std::byte payload[GpuCopier::kMaxBytes];
  };

  std::atomic<bool> has_sender;
  std::atomic<uint64_t> sent;
  std::atomic<uint64_t> delivered;
  Packet packets[kPackets];
};

Link::Link(const std::string& name, int rank, int ranks) : rank_(rank), ranks_(ranks), random_(rank + 1) {
  const size_t bytes = sizeof(Ring) * ranks * ranks;
  const int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  void* mapped = MAP_FAILED;
  if (file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0) {
    mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  const int cause = errno;
  if (file >= 0) close(file);
  if (mapped == MAP_FAILED) throw std::system_error(cause, std::generic_category(), "mapping " + name);
  rings_ = static_cast<Ring*>(mapped);

  ring(rank, 0).has_sender = true;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  int joined = 0;
  while (joined < ranks && std::chrono::steady_clock::now() < deadline) {
    if (ring(joined, 0).has_sender) {
      ++joined;
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  shm_unlink(name.c_str());
  if (joined < ranks) {
    munmap(mapped, bytes);
    throw std::runtime_error(concat("rank ", joined, " did not connect; all ranks must be on one host"));
  }
}

Link::~Link() { munmap(rings_, sizeof(Ring) * ranks_ * ranks_); }

uintptr_t Link::add_region(void* start, size_t bytes, bool on_gpu) {
  const std::lock_guard lock(mutex_);
  regions_[++last_key_] = {static_cast<std::byte*>(start), bytes, on_gpu};
  return last_key_;
}

void Link::remove_region(uintptr_t key) {
  const std::lock_guard lock(mutex_);
  regions_.erase(key);
}

void* Link::start(const Put& put) {
  if (put.rank < 0 || put.rank >= ranks_) throw std::runtime_error(concat("there is no rank ", put.rank));
  const std::lock_guard lock(mutex_);
  return &requests_.emplace_back(Request{put});
}

bool Link::has_completed(void* request) {
  const std::lock_guard lock(mutex_);
  const auto* asked = static_cast<const Request*>(request);
  if (asked->end == 0 || ring(rank_, asked->rest.rank).delivered < asked->end) return false;
  requests_.remove_if([&](const Request& each) { return &each == asked; });
  return true;
}

void Link::progress() {
  const std::lock_guard lock(mutex_);
  std::vector<Request*> unsent;
  for (Request& request : requests_) {
    if (request.end == 0) unsent.push_back(&request);
  }
  std::shuffle(unsent.begin(), unsent.end(), random_);
  for (Request* request : unsent) send_packet(*request);
  for (int from = 0; from < ranks_; ++from) receive_packets(ring(from, rank_));
}

Link::Ring& Link::ring(int from, int to) const { return rings_[from * ranks_ + to]; }

Link::Region Link::checked(Place place, size_t bytes) const {
  const auto found = regions_.find(place.key);
  if (found == regions_.end()) throw std::runtime_error(concat("rank ", rank_, " has no region ", place.key));
  const Region& region = found->second;
  if (place.offset > region.bytes || bytes > region.bytes - place.offset) {
    throw std::runtime_error(concat(bytes, " bytes at ", place.offset, " lie outside region ", place.key,
                                    " of rank ", rank_, ", which has ", region.bytes));
  }
  return {region.start + place.offset, bytes, region.on_gpu};
}

void Link::read(void* to, Place from, size_t bytes) const {
  if (const Region part = checked(from, bytes); part.on_gpu) {
    copier_.read(to, part.start, bytes);
  } else {
    std::memcpy(to, part.start, bytes);
  }
}

void Link::write(Place to, const void* from, size_t bytes) const {
  if (const Region part = checked(to, bytes); part.on_gpu) {
    copier_.write(part.start, from, bytes);
  } else {
    std::memcpy(part.start, from, bytes);
  }
}

void Link::send_packet(Request& request) {
  Put& rest = request.rest;
  Ring& out = ring(rank_, rest.rank);
  if (out.sent - out.delivered == Ring::kPackets) return;
  Ring::Packet& packet = out.packets[out.sent % Ring::kPackets];
  const size_t bytes = std::min<uint64_t>(rest.bytes, sizeof packet.payload);
  if (bytes > 0) read(packet.payload, rest.from, bytes);
  packet.put = rest;
  packet.put.bytes = bytes;
  rest.from.offset += bytes;
  rest.to.offset += bytes;
  rest.bytes -= bytes;
  if (rest.bytes > 0) {
    packet.put.signal = {};
  } else {
    request.end = out.sent + 1;
  }
  ++out.sent;
}

void Link::receive_packets(Ring& ring) {
  for (const uint64_t sent = ring.sent; ring.delivered < sent; ++ring.delivered) {
    const auto& [put, payload] = ring.packets[ring.delivered % Ring::kPackets];
    if (put.bytes > 0) write(put.to, payload, put.bytes);
    if (put.signal.key == 0) continue;
    // Nothing else writes a signal, so the addition need not be atomic.
    uint64_t count = 0;
    read(&count, put.signal, sizeof count);
    count += put.addend;
    write(put.signal, &count, sizeof count);
  }
}

}  // namespace ferry::simulated_gin
