// What counts as proof that a process has ended. The test plays the watched process, on loopback.
#include <netinet/in.h>

#include "fault/lifelines.hpp"
#include "support/processes.hpp"

namespace ferry::test {
namespace {

class Lifeline : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(bind(listener_.get(), address_.get(), address_.length), 0);
    ASSERT_EQ(listen(listener_.get(), 1), 0);
    ASSERT_EQ(getsockname(listener_.get(), address_.get(), &address_.length), 0);
    watcher_.watch(1, address_);
  }

  template <class Ready>
  void serve_until(Ready ready) {
    EXPECT_TRUE(eventually([&] {
      watcher_.serve("g");
      return ready();
    }));
  }

  /// Waits for the watcher's next connection, and reads its header.
  Descriptor next_connection() {
    Descriptor connection;
    serve_until([&] {
      if (!connection) connection = Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK));
      char header = 0;
      return connection && recv(connection.get(), &header, 1, 0) == 1;
    });
    return connection;
  }

  bool hung_up() { return watcher_.hung_up(1, address_); }

  SocketAddress address_ = SocketAddress::on_interface("lo");
  Descriptor listener_{socket(address_.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK, 0)};
  Lifelines watcher_;
};

TEST_F(Lifeline, AResetProvesNothingAndTheNextLifelineSeesTheEnd) {
  Descriptor first = next_connection();
  const linger reset_at_close{1, 0};
  ASSERT_EQ(setsockopt(first.get(), SOL_SOCKET, SO_LINGER, &reset_at_close, sizeof reset_at_close), 0);
  {
    Lifelines watched;
    watched.hold(std::move(first));
    serve_until([&] { return watcher_.all_tried(); });
  }
  EXPECT_FALSE(hung_up());
  Descriptor second = next_connection();
  EXPECT_FALSE(hung_up());
  Lifelines().hold(std::move(second));
  serve_until([&] { return hung_up(); });
  EXPECT_FALSE(watcher_.hung_up(1, SocketAddress::on_interface("lo")));
}

TEST_F(Lifeline, AnEndBeforeTheAnswerProvesNothing) {
  next_connection();
  serve_until([&] { return watcher_.all_tried(); });
  EXPECT_FALSE(hung_up());
}

TEST(LifelineChoice, AnySixteenConsecutiveRanksWatchTheLargestGroupBetweenThem) {
  for (int first = 0; first + 16 <= kMaxRanks; first += 101) {
    RankSet watched_by_any;
    for (int rank = first; rank < first + 16; ++rank) {
      RankSet watched;
      for (int other = 0; other < kMaxRanks; ++other) {
        watched[other] = Lifelines::watches(rank, other, kMaxRanks);
      }
      EXPECT_EQ(watched.count(), 64);
      watched_by_any |= watched;
    }
    EXPECT_TRUE(watched_by_any.all());
  }
}

}  // namespace
}  // namespace ferry::test
