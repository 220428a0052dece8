// Groups, mailboxes and shared memory.
#include <sys/stat.h>

#include "backend/cpu/shared_memory.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

TEST(ThreadGroup, NamesTheThreadThatNeverCame) {
  const std::vector<Group> groups = thread_groups(2, 0.05);
  EXPECT_THAT([&] { groups[0].all_gather("x"); }, throws<PeerError>("rank 1 did not reach set-up"));
}

TEST(SharedMemory, TravelsByMailboxAndOutlivesItsOwner) {
  SharedMemory memory;
  WindowMemory::Created created = memory.create(100);
  struct stat status {};
  ASSERT_EQ(fstat(created.descriptor.get(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600);
  EXPECT_EQ(status.st_nlink, 0);

  const Mailbox sender(1);
  const Mailbox receiver(1);
  sender.send(receiver.address(), 7, created.descriptor);
  created.mapping.get()[99] = std::byte{42};
  const WindowHandle handle = created.handle;
  created = {};
  const Mailbox::Letter letter = receiver.receive();
  EXPECT_EQ(letter.sender, 7);
  EXPECT_EQ(memory.open(handle, letter.descriptor).get()[99], std::byte{42});
}

TEST(Mailbox, WaitIsBounded) {
  const Mailbox mailbox(0.01);
  EXPECT_THAT([&] { mailbox.receive(); }, throws<Error>("waiting for a peer's window"));
}

}  // namespace
}  // namespace ferry::test
