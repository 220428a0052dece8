// The entry point of tests that start a `PeerProcess`.
#include <gmock/gmock.h>

#include <string_view>

#include "support/echo.hpp"

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): the message is then printed.
  using ferry::test::Echo;
  using ferry::test::Sender;
  if (count == 3 && std::string_view(words[1]) == Echo::kOption) Echo::serve(words[2]);
  if (count == 3 && std::string_view(words[1]) == Sender::kOption) Sender::serve(words[2]);
  testing::InitGoogleMock(&count, words);
  return RUN_ALL_TESTS();
}
