// Thread groups, descriptor passing and shared memory.
#include <sys/stat.h>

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

TEST(DescriptorSocket, WaitIsBounded) {
  const DescriptorSocket socket(0.01);
  EXPECT_THAT([&] { socket.receive(); }, throws<Error>("waiting for a peer's window"));
}

}  // namespace
}  // namespace ferry::test
