#include "exchange/failure.hpp"

#include <vector>

#include "core/text.hpp"
#include "ferry/error.hpp"

namespace ferry {

void throw_failure(const Node& node, const std::string& network_cause) {
  const Report& report = *node.report;
  const int reporter = reporter_of(report.notice);
  std::vector<int> accused;
  for (int rank = 0; rank < node.group_ranks; ++rank) {
    if (report.accused[rank] && rank != node.group_rank) accused.push_back(rank);
  }
  const bool blamed = accused.empty();
  if (blamed) accused.push_back(reporter);
  const std::string here = concat("rank ", node.group_rank, ": ");
  const double seconds = static_cast<double>(node.timeout_ns) / 1e9;

  switch (failure_of(report.notice)) {
    case Failure::kSilent:
      throw PeerError(concat(here, name_ranks(accused),
                             blamed ? " gave up waiting for this rank"
                                    : concat(" did not answer within the timeout of ", seconds, " s"),
                             ". All ranks must make the same calls; raise the timeout if one is only slow. ",
                             "This exchange cannot be used again"),
                      accused);
    case Failure::kMismatch:
      throw Error(
          concat(here, name_ranks(accused), " made a different call. All ranks must agree on the operation, ",
                 "the route, the type and width of the rows and scales, the kind and width of the routing, ",
                 "the experts, the layout, quantize, rank_partials, and whether weights travel. This "
                 "exchange cannot be used again"));
    case Failure::kTooManyRows:
      throw Error(concat(here, "the dispatch would give rank ", reporter, " more rows than the limit of ",
                         kMaxRows, "; send fewer tokens a call or lower align, on a new exchange"));
    case Failure::kCorrupt:
      throw Error(concat(here, "rank ", reporter,
                         " received a message with a length or an index out of range",
                         blamed ? "" : " from " + name_ranks(accused),
                         ". Check the network, and that nothing else writes to its ports. This exchange "
                         "cannot be used again"));
    case Failure::kNetwork:
      throw PeerError(
          concat(here, "the transport of rank ", reporter, " failed",
                 blamed ? "" : " in a write to " + name_ranks(accused),
                 network_cause.empty() ? "" : " (" + network_cause + ")",
                 ". Check that every rank is running and can be reached. This exchange cannot be used again"),
          accused);
    case Failure::kUnready:
      throw Error(concat(here, "rank ", reporter, " waited ", seconds,
                         " s for its experts' ready signals; set ",
                         "each to the call's value from another stream, and leave that stream some SMs. ",
                         "This exchange cannot be used again"));
    case Failure::kStalled: break;
  }
  throw Error(concat(here, "part of the kernel of rank ", reporter,
                     " did not run within three timeouts; lower num_sms ",
                     "to what the GPU has free. This exchange cannot be used again"));
}

std::string describe(const BadId& bad) {
  return concat("topk_idx[", bad.token, ", ", bad.column, "] is ", bad.value, "; use an expert from 0 to ",
                bad.experts - 1, " (num_experts is ", bad.experts, "), or -1 for none");
}

}  // namespace ferry
