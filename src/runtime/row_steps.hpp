// Queues the kernels that move the rows of a whole call or of a receive half. That is one kernel, unless the
// call has local passes: see kernels/high_throughput/buffer_rounds.hpp.
#pragma once

#include "runtime/error_reporter.hpp"

namespace ferry {

/// Guesses at the records that go through the send buffers.
struct RecordGuess {
  int64_t own = 0;
  int64_t most = 0;  ///< On the fullest rank, which decides the number of rounds.
  bool own_is_known = true;

  /// The rounds that get a kernel and a pass of their own, if a pass fills at most `in_round` records.
  int64_t rounds(int64_t in_round) const;
};

void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const DispatchCall& call,
                Stream stream);
void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const CombineCall& call,
                const Route::Plan& route, Stream stream);

}  // namespace ferry
