// `Exchange::replicate`: a dispatch whose tokens are pieces of the weights, and whose experts are the spare
// slots. A rank's empty slots are its last, which lets the expert layout serve.
#pragma once

#include "runtime/dispatch.hpp"

namespace ferry {

void queue_piece_map(RankContext& context, const PieceMapArgs& args);
Replicated replicate_weights(RankContext& context, HostDispatcher& dispatcher, const Balancing& balancing,
                             const ReplicateArgs& args);

}  // namespace ferry
