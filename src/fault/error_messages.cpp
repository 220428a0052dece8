#include "fault/error_messages.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {

void throw_failure(const Node& node, const FailureDetector::Diagnosis& diagnosis, bool excludes,
                   const std::string& given_remedy) {
  const std::vector<int> failed_ranks = ranks_in(diagnosis.ranks);
  const std::string& cause = diagnosis.cause;
  const Report& report = *node.report;
  const int reporter = reporter_of(report.error_word);
  const bool at_fault = std::ranges::count(failed_ranks, node.group_rank) > 0;
  const std::string named = name_ranks(failed_ranks);
  const bool only_reporter = failed_ranks == std::vector{reporter};
  const std::string here = concat("rank ", node.group_rank, ": ");
  const double seconds = static_cast<double>(node.timeout_ns) / 1e9;
  const std::string recovery = recovery_or(given_remedy);
  std::string remedy = given_remedy;
  if (remedy.empty()) remedy = concat("To carry on without ", named, ", call exclude on the other ranks");
  if (excludes) {
    remedy = concat("The exchange has excluded ", named, at_fault ? "" : "; start the step again");
  }

  switch (failure_of(report.error_word)) {
    case Failure::kTimeout:
      if (diagnosis.is_for_stop) {
        throw PeerError(concat(here, named, " did not answer: ", cause, ". ", remedy), failed_ranks);
      }
      throw PeerError(
          concat(here, at_fault ? "the other ranks gave up waiting for this rank" : named + " did not answer",
                 " within the timeout of ", seconds, " s", cause.empty() ? "" : " (" + cause + ")",
                 ". All ranks must make the same calls; raise the timeout if one is only slow. ", remedy),
          failed_ranks);
    case Failure::kNetwork:
      throw PeerError(
          concat(here, "the transport of rank ", reporter, " failed",
                 only_reporter ? "" : " in a write to " + named, cause.empty() ? "" : " (" + cause + ")",
                 ". Check that every rank is running and can be reached. ", remedy),
          failed_ranks);
    case Failure::kInterrupted:
      throw PeerError(concat(here, "rank ", reporter, " was interrupted, and gave up its calls. ", remedy),
                      failed_ranks);
    case Failure::kMismatch: {
      if (diagnosis.is_for_stop) {
        throw Error(concat(here, cause, ". Rank ", reporter,
                           " had queued further calls by then, and they have failed. ", recovery));
      }
      // Each of two ranks finds that the other differs, and the diagnosis may be the other's.
      const std::string other = reporter == node.group_rank ? "another rank" : name_ranks({reporter});
      throw Error(concat(here, at_fault ? other : named, " made a different call",
                         cause.empty() ? "" : ": " + cause,
                         ". All ranks must make the same calls, in the same order. ", recovery));
    }
    case Failure::kSkipped:
      throw PeerError(concat(here, named, " did not answer an earlier call within the timeout of ", seconds,
                             " s, and this call cannot do without it. ", remedy),
                      failed_ranks);
    case Failure::kRegrouping:
      throw PeerError(concat(here, "rank ", reporter, " is regrouping, and will not make this call. ",
                             excludes ? "This rank has joined it; start the step again" : recovery),
                      {});
    case Failure::kTooManyRows:
      throw Error(concat(here, "the dispatch would give rank ", reporter, " more rows than the limit of ",
                         kMaxRows, "; send fewer tokens a call or lower align. ", recovery));
    case Failure::kCorrupt:
      throw Error(concat(here, "rank ", reporter,
                         " received a message with a length or an index out of range",
                         only_reporter ? "" : " from " + named,
                         ". Check the network, and that nothing else writes to its ports. ", recovery));
    case Failure::kUnready:
      throw Error(
          concat(here, "rank ", reporter, " waited ", seconds, " s for its experts' ready signals; set ",
                 "each to the call's value from another stream, and leave that stream some SMs. ", recovery));
    case Failure::kStale:
      throw Error(
          concat(here, "rank ", reporter,
                 " replayed a graph while its windows were released, or after they had moved; replay it ",
                 "only after resume, and capture it again after exclude or include. ", recovery));
    case Failure::kStalled: break;
  }
  throw Error(concat(here, "part of the kernel of rank ", reporter,
                     " did not run within three timeouts; lower num_sms ", "to what the GPU has free. ",
                     recovery));
}

std::string describe(const BadId& bad) {
  return concat("topk_idx[", bad.token, ", ", bad.column, "] is ", bad.value, "; use an expert from 0 to ",
                bad.experts - 1, " (num_experts is ", bad.experts, "), or -1 for none");
}

std::string describe_overflow(uint64_t overflow, uint64_t lost_rows) {
  const std::string what =
      overflow != 0 ? concat("capacity is ", overflow >> 32, ", and a dispatch brought this rank ",
                             static_cast<uint32_t>(overflow), " rows beyond it")
                    : concat("a dispatch brought rank ", lost_rows - 1, " more rows than its capacity");
  return concat(what, lost_rows != 0 ? ", so the combine gave NaN" : "",
                "; raise capacity, or pass drop=True to leave such rows out");
}

std::string describe_unsent_id(uint64_t entry) {
  return concat("in a combine, topk_idx[", (entry >> 32) - 1, ", ", static_cast<uint32_t>(entry),
                "] was an expert that the token was not dispatched to, or not so often, and selected "
                "nothing; pass the dispatch's ids, or -1");
}

}  // namespace ferry
