// One rank's end of a simulated network, which joins processes of one host through shared memory.
//
// It promises no more than GIN's weak signals do: a signal follows the bytes of its own put, and a put
// completes once the peer has both. It reads a source only as it sends, and mixes the packets of the puts
// that are in flight. Methods throw `std::runtime_error`.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <string>

#include "gpu_copier.hpp"

namespace ferry::simulated_gin {

/// All ranks register their regions in the same order, so a key names one on each. No region has key 0.
struct Place {
  uintptr_t key = 0;
  uint64_t offset = 0;
};

struct Put {
  int rank = 0;
  Place from;
  Place to;
  uint64_t bytes = 0;
  Place signal;  ///< Optional.
  uint64_t addend = 0;
};

class Link {
 public:
  /// Collective, with the same name for the shared memory on all ranks.
  Link(const std::string& name, int rank, int ranks);
  Link(const Link&) = delete;
  ~Link();

  /// Returns the region's key.
  uintptr_t add_region(void* start, size_t bytes, bool on_gpu);
  void remove_region(uintptr_t key);

  /// Returns a request, which is valid until `has_completed` returns true for it.
  void* start(const Put& put);
  bool has_completed(void* request);
  void progress();

 private:
  struct Ring;
  struct Region {
    std::byte* start;
    size_t bytes;
    bool on_gpu;
  };
  struct Request {
    Put rest;
    uint64_t end = 0;  ///< Once it is all sent, how many packets its ring had carried by then.
  };

  Ring& ring(int from, int to) const;
  Region checked(Place place, size_t bytes) const;
  void read(void* to, Place from, size_t bytes) const;
  void write(Place to, const void* from, size_t bytes) const;
  void send_packet(Request& request);
  void receive_packets(Ring& ring);

  int rank_;
  int ranks_;
  Ring* rings_ = nullptr;
  GpuCopier& copier_ = GpuCopier::of_this_process();
  std::mutex mutex_;
  std::map<uintptr_t, Region> regions_;
  uintptr_t last_key_ = 0;
  std::list<Request> requests_;
  std::minstd_rand random_;
};

}  // namespace ferry::simulated_gin
