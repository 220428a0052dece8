// How a bare `FailureDetector` finds the argument in which two calls differ. The test gives the peer's
// replies.
#include "common/abort_word.hpp"
#include "fault/failure_detector.hpp"
#include "support/processes.hpp"

namespace ferry::test {
namespace {

/// Across nodes a rank's header can reach its peer before the rank has stored its own. Until then it cannot
/// describe its call.
TEST(Mismatch, IsAskedAboutAgainIfThePeerCannotDescribeItsCallYet) {
  const auto report = std::make_unique<Report>();
  report->error_word = make_error_word(Failure::kMismatch, 0);
  report->failed_epoch = 7;
  report->suspects[1] = true;
  int queries = 0;
  const auto send = [&](const RankSet& to, const ControlMessage& message) -> uint64_t {
    queries += to[1] && message.kind == ControlMessage::kQuery && message.progress.failed_epoch == 7 ? 1 : 0;
    return 0;
  };
  FailureDetector detector(
      0, 2, std::chrono::seconds(300), *report, send, [] { return Progress{}; },
      [](uint64_t /*epoch*/) { return "topk=2;"; });

  int replies = 0;
  for (const char* description : {"", "topk=4;"}) {
    ASSERT_TRUE(eventually([&] {
      detector.tick();
      return queries > replies || detector.diagnosis();
    }));
    ASSERT_FALSE(detector.diagnosis());
    detector.on_message(1, {{.kind = ControlMessage::kReply}, description});
    ++replies;
  }
  detector.tick();
  EXPECT_EQ(detector.diagnosis().value_or(FailureDetector::Diagnosis{}).cause,
            "topk is 2 on rank 0 and 4 on rank 1");
}

}  // namespace
}  // namespace ferry::test
