// A transport within this process that delays, reorders and refuses writes, all from a seed.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "net/transport.hpp"

namespace ferry::test {

/// A write in flight, which a test may change.
struct NetPacket {
  int sender = 0;
  std::uint32_t tag = 0;
  std::vector<std::byte> bytes;
  bool fails = false;
};

struct ShuffleOptions {
  unsigned seed = 0;
  int rails = 1;
  std::function<void(void* to, const void* from, std::int64_t bytes)> copy;
  std::function<void(NetPacket&)> tamper;
};

/// Its NICs claim RDMA to GPU memory, so a rank with a GPU gets them all.
std::shared_ptr<Provider> make_shuffled_provider(int rank, ShuffleOptions options);

}  // namespace ferry::test
