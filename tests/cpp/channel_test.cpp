// The proxy's end of a channel, without a proxy or a network.
#include "net/proxy/channel.hpp"

#include <random>

#include "support/harness.hpp"

namespace ferry::test {
namespace {

constexpr NetBufferLayout kLayout{2 << 20};

Channel make_channel(int paths) {
  Channel channel(0, {1, 0, std::vector<Path>(paths)}, kLayout);
  channel.queue().clear();
  return channel;
}

std::vector<Write> take_writes(Channel& channel) {
  std::vector<Write> writes;
  for (const Channel::Queued& queued : std::exchange(channel.queue(), {})) writes.push_back(queued.write);
  return writes;
}

TEST(Channel, StripesOnlyWhatGivesLargeWrites) {
  for (const auto& [bytes, parts] : {std::pair{32, 1}, {500'000, 1}, {800'016, 3}, {2 << 20, 4}}) {
    Channel channel = make_channel(4);
    channel.put(bytes);
    const std::vector<Write> writes = take_writes(channel);
    EXPECT_EQ(std::ssize(writes), parts);
    int64_t next = 0;
    for (const Write& write : writes) {
      EXPECT_EQ(write.from, kLayout.outbox(0, 0) + next);
      EXPECT_EQ(write.to, kLayout.inbox(0, 0) + next);
      next += write.bytes;
    }
    EXPECT_EQ(next, bytes);
  }
}

TEST(Channel, HoldsAMessageUntilItsInboxIsCredited) {
  Channel channel = make_channel(1);
  for (int message = 0; message < kInboxes; ++message) {
    channel.put(32);
    channel.on_delivery(Tag::from(take_writes(channel).at(0).cookie));
  }
  channel.put(32);
  EXPECT_TRUE(channel.queue().empty());
  EXPECT_TRUE(channel.on_arrival({Tag::kCredit, 0, 1}));
  EXPECT_EQ(take_writes(channel).at(0).to, kLayout.inbox(0, 0));
}

TEST(Channel, TakesACreditAsProofOfDelivery) {
  Channel channel = make_channel(1);
  channel.put(32);
  channel.put(32);
  const std::vector<Write> writes = take_writes(channel);
  EXPECT_TRUE(channel.on_arrival({Tag::kCredit, 0, 1}));
  EXPECT_EQ(channel.delivered(), 1);
  channel.on_delivery(Tag::from(writes[0].cookie));
  EXPECT_EQ(channel.delivered(), 1);
  channel.on_delivery(Tag::from(writes[1].cookie));
  EXPECT_EQ(channel.delivered(), 2);
}

TEST(Channel, SendsALostCreditAgainButNotForEver) {
  Channel channel = make_channel(1);
  channel.free_inbox();
  int attempts = 0;
  for (; !channel.queue().empty() && attempts < 100; ++attempts) {
    EXPECT_EQ(Tag::from(take_writes(channel).at(0).tag).high, 1);
    channel.on_lost_credit();
  }
  EXPECT_EQ(attempts, 4);
}

TEST(Channel, CountsPartsInAnyOrderAcrossTheWrapOfItsTags) {
  std::mt19937 random(1);
  Channel sender = make_channel(3);
  Channel receiver = make_channel(3);
  for (uint64_t sent = 0; sent < uint64_t{3} * Tag::kFieldValues; sent += kOutboxes) {
    for (int i = 0; i < kOutboxes; ++i) sender.put(kLayout.message_bytes);
    std::vector<Write> writes = take_writes(sender);
    std::shuffle(writes.begin(), writes.end(), random);
    for (auto write = writes.begin(); write != writes.end(); ++write) {
      uint64_t whole = kOutboxes;
      for (auto later = write; later != writes.end(); ++later) {
        whole = std::min<uint64_t>(whole, Tag::from(later->tag).ahead_of(sent));
      }
      ASSERT_EQ(receiver.arrived(), sent + whole);
      ASSERT_EQ(sender.delivered(), sent + whole);
      ASSERT_TRUE(receiver.on_arrival(Tag::from(write->tag)));
      sender.on_delivery(Tag::from(write->cookie));
    }
    for (int i = 0; i < kOutboxes; ++i) receiver.free_inbox();
    for (int credit = 0; credit < 2; ++credit) {
      const Write write = take_writes(receiver).at(0);
      ASSERT_TRUE(sender.on_arrival(Tag::from(write.tag)));
      receiver.on_delivery(Tag::from(write.cookie));
    }
  }
}

TEST(Channel, RefusesTagsThatNoPeerWouldSend) {
  for (const Tag tag : {Tag{Tag::kPart, 0, kInboxes, 1}, Tag{Tag::kPart, 0, Tag::kFieldValues - 1, 1},
                        Tag{Tag::kPart, 0, 0, 0}, Tag{Tag::kPart, 0, 0, 9}, Tag{Tag::kCredit, 0, 1}}) {
    EXPECT_FALSE(make_channel(1).on_arrival(tag)) << tag.word();
  }
  Channel channel = make_channel(1);
  EXPECT_TRUE(channel.on_arrival({Tag::kPart, 0, 1, 1}));
  EXPECT_FALSE(channel.on_arrival({Tag::kPart, 0, 1, 1}));
}

}  // namespace
}  // namespace ferry::test
