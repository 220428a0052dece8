// Thread groups, descriptor passing and shared memory.
#include <sys/stat.h>

#include <span>

#include "backend/cpu/shared_memory.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

TEST(ThreadGroup, NamesTheThreadThatNeverCame) {
  const std::vector<Group> groups = thread_groups(2, 0.05);
  EXPECT_THAT([&] { groups[0].all_gather("x"); }, throws<PeerError>("rank 1 did not reach set-up"));
}

TEST(SharedMemory, TravelsByDescriptorSocketAndOutlivesItsOwner) {
  SharedMemory memory;
  WindowMemory::Created created = memory.create(100);
  struct stat status {};
  ASSERT_EQ(fstat(created.descriptor.get(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600);
  EXPECT_EQ(status.st_nlink, 0);

  const DescriptorSocket sender(1);
  const DescriptorSocket receiver(1);
  sender.send(receiver.address(), 7, created.descriptor);
  created.mapping.get()[99] = std::byte{42};
  const WindowHandle handle = created.handle;
  created = {};
  const DescriptorSocket::Received received = receiver.receive();
  EXPECT_EQ(received.sender, 7);
  EXPECT_EQ(memory.open(handle, received.descriptor).get()[99], std::byte{42});
}

/// Loses what it copies into any other window than its own.
class LossyMemory final : public WindowMemory {
 public:
  Created create(int64_t bytes) override { return memory_.create(bytes); }
  Mapping open(const WindowHandle& handle, const Descriptor& descriptor) override {
    return memory_.open(handle, descriptor);
  }
  void adopt(const WindowHandle& handle, const Mapping& mapping) override {
    peers_.emplace_back(mapping.get(), handle.bytes);
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    const auto holds = [&](std::span<std::byte> peer) { return to >= peer.data() && to <= &peer.back(); };
    if (std::ranges::none_of(peers_, holds)) memory_.copy(to, from, bytes);
  }

 private:
  SharedMemory memory_;
  std::vector<std::span<std::byte>> peers_;
};

TEST(Windows, RankWhoseWritesAreLostIsANodeOfItsOwn) {
  run_ranks({}, 3, [](Rank& rank) {
    SharedMemory sound;
    LossyMemory lossy;
    const Cliques cliques =
        probe_windows(rank.group(), rank.index() == 2 ? static_cast<WindowMemory&>(lossy) : sound, 10);
    EXPECT_THAT(cliques.labels, testing::ElementsAre(0, 0, 2));
    EXPECT_THAT(cliques.unavailable_reason,
                testing::HasSubstr("rank 2 maps the window of rank 1, but its writes are lost"));
  });
}

TEST(DescriptorSocket, WaitIsBounded) {
  const DescriptorSocket socket(0.01);
  EXPECT_THAT([&] { socket.receive(); }, throws<Error>("waiting for a peer's window"));
}

}  // namespace
}  // namespace ferry::test
