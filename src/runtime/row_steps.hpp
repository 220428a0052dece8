// Queues the kernels that move the rows of a whole call or of a receive half. That is one kernel, unless the
// call has local passes: see kernels/high_throughput/buffer_rounds.hpp.
#pragma once

#include "runtime/error_reporter.hpp"

namespace ferry {

void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const DispatchCall& call,
                Stream stream);
void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const CombineCall& call,
                const Route::Plan& route, Stream stream);

}  // namespace ferry
