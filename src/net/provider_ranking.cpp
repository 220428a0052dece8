// Tries a group's candidates from the best down, takes the first that works, and explains the choice.
#include <algorithm>
#include <deque>

#include "bootstrap/agree.hpp"
#include "net/transport_candidates.hpp"

namespace ferry {
namespace {

/// The facts that bound the grade which any plugin can reach on a rank.
struct RankResources {
  std::uint8_t rdma;
  std::uint8_t gpu;
  std::uint8_t names_nics;
};

/// Collective. Returns the lowest rank on which the condition holds, or the group's size.
int first_rank_where(const Group& group, bool condition) {
  const std::vector<uint8_t> all = agree(group, [&]() -> uint8_t { return condition ? 1 : 0; });
  return static_cast<int>(std::ranges::find(all, 1) - all.begin());
}

/// All ranks take the same steps, because each decision rests on what they have gathered.
class Ranking {
 public:
  Ranking(const Group& group, const TransportName& name, const FindProviders& find, const TryTransport& trial,
          const Capabilities& here, const Settings& settings)
      : group_(group), name_(name), find_(find), trial_(trial), here_(here), settings_(settings) {
    const bool names_nics = !settings.nics.empty() && !NicList(settings.nics).excludes();
    resources_ = agree(group, [&] {
      return RankResources{!here.rdma_devices.empty(), here.cuda_device >= 0, names_nics};
    });
    for (const std::string& plugin : name.plugins()) unloaded_.push_back(plugin);
  }

  Selection select() {
    const Grade ceiling = all_have(&RankResources::rdma) ? Grade::kRdma : Grade::kSockets;
    while (!unloaded_.empty() || !candidates_.empty()) {
      const auto best = std::ranges::max_element(candidates_, {}, &Candidate::grade);
      if (!unloaded_.empty() && (best == candidates_.end() || best->grade < ceiling)) {
        load_next_plugin();
        continue;
      }
      const Outcome outcome = put_to_trial(*best);
      if (outcome == Outcome::kWorks) return conclude(*best);
      if (outcome == Outcome::kFails) candidates_.erase(best);
    }
    if (name_.plugin.empty()) {
      suggest_nvshmem(Grade::kLastResort);
      explanation_ = "no transport works on every rank. " + explanation_;
    }
    throw SetupError(explanation_);
  }

 private:
  enum class Outcome { kWorks, kGradeLowered, kFails };

  bool all_have(std::uint8_t RankResources::*resource) const {
    return std::ranges::all_of(resources_, resource);
  }
  bool any_has(std::uint8_t RankResources::*resource) const {
    return std::ranges::any_of(resources_, resource);
  }
  void note(const std::string& sentence) {
    explanation_ += concat(explanation_.empty() ? "" : ". ", sentence);
  }

  void load_next_plugin() {
    const std::string plugin = unloaded_.front();
    unloaded_.pop_front();
    try {
      for (const Candidate& found :
           find_candidates(group_, {plugin, name_.provider}, find_, here_, settings_)) {
        candidates_.push_back(found);
      }
    } catch (const SetupError& error) {
      note(name_.plugin.empty() ? concat(plugin, ": ", error.what()) : error.what());
    }
  }

  /// Returns the error, or an empty text.
  std::string failure_of(const SelectedTransport& transport) const {
    try {
      trial_(transport);
      return "";
    } catch (const SetupError& error) {
      return error.what();
    }
  }

  Outcome put_to_trial(Candidate& candidate) {
    SelectedTransport& transport = candidate.transport;
    if (transport.provider->posts_from_kernels()) return Outcome::kWorks;
    const bool in_gpu_memory = here_.cuda_device >= 0 && transport.why_staged.empty();
    const bool any_in_gpu_memory = first_rank_where(group_, in_gpu_memory) < group_.size;
    // Within one host there is no wrong network to find, and connecting checks the rest.
    if (here_.one_host && !any_in_gpu_memory) return Outcome::kWorks;

    const std::string failure = failure_of(transport);
    if (failure.empty()) return Outcome::kWorks;
    if (any_in_gpu_memory) {
      note(concat(candidate.name, " does not work in GPU memory: ", failure));
      if (in_gpu_memory) {
        transport.why_staged =
            concat("a trial in GPU memory failed (", failure,
                   "); load nvidia-peermem or a driver with dmabuf, and turn off PCIe ACS");
      }
      candidate.grade = std::min(candidate.grade, Grade::kStagedRdma);
      return Outcome::kGradeLowered;
    }
    const bool rdma = transport.nics[0].rdma;
    for (const Nic& other : rdma ? std::vector<Nic>() : other_interfaces(group_, candidate)) {
      transport.nics = {other};
      if (!failure_of(transport).empty()) continue;
      note(concat("its first interface was passed over: ", failure));
      return Outcome::kWorks;
    }
    note(concat(candidate.name, " does not work: ", failure,
                "; name NICs that reach each other in FERRY_NICS", limiting_variable(rdma)));
    return Outcome::kFails;
  }

  /// Another library's list may have been set long ago, and be why no other NIC was tried.
  const char* limiting_variable(bool rdma) const {
    if (!settings_.nics.empty() || (rdma ? settings_.rdma_list : settings_.interface_list).empty()) return "";
    return rdma ? ", which overrides NCCL_IB_HCA"
                : ", which overrides NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME";
  }

  /// NVSHMEM might reach GPU memory where no proxy transport does. `auto` only suggests it, because its waits
  /// for the NIC have no timeout, so a peer that fails would hang or end the healthy ranks.
  void suggest_nvshmem(Grade best) {
    if (best > Grade::kStagedRdma || !all_have(&RankResources::rdma) || !all_have(&RankResources::gpu) ||
        any_has(&RankResources::names_nics)) {
      return;
    }
    note(R"(nvshmem may have RDMA into GPU memory, but the timeout does not bound its waits; )"
         R"(to use it all the same, name the transport "nvshmem")");
  }

  Selection conclude(const Candidate& chosen) {
    const std::string others = std::exchange(explanation_, "");
    note(name_.plugin.empty() ? chosen.describe() : "it was asked for, and " + chosen.describe());
    if (!others.empty()) note(others);
    for (const std::string& plugin : unloaded_) {
      note(concat(plugin, " was not tried, because ",
                  chosen.grade == Grade::kSockets ? "some rank has no RDMA NIC" : "it could do no better"));
    }
    if (name_.plugin.empty()) suggest_nvshmem(chosen.grade);

    const std::string reason = concat("the transport is ", chosen.name, ": ", explanation_);
    const std::string problem = problem_with(chosen.transport);
    const bool warns = first_rank_where(group_, !problem.empty()) == group_.rank;
    return {chosen.transport, reason, warns ? concat(problem, ". Now ", reason) : ""};
  }

  /// Returns what this rank loses by the transport without having asked for that, or an empty text.
  std::string problem_with(const SelectedTransport& transport) const {
    if (transport.provider->posts_from_kernels()) return "";
    if (!transport.nics[0].rdma) {
      const bool wanted =
          name_.provider == "tcp" || name_.provider == "shm" || any_has(&RankResources::names_nics);
      if (wanted || here_.rdma_devices.empty()) return "";
      return concat("traffic between nodes falls back to TCP, although this host has the RDMA NIC ",
                    here_.rdma_devices[0], "; `ferry doctor` says what each transport lacks, and ",
                    "\"libfabric:tcp\" or FERRY_NICS makes TCP a choice");
    }
    if (staged_unasked(transport, here_, settings_) && settings_.gpu_direct == Toggle::kAuto) {
      return concat("rows between nodes pass through host memory, because ", transport.why_staged,
                    ". FERRY_GPU_DIRECT=off makes that a choice");
    }
    if (!drops_traffic_marks(transport, settings_)) return "";
    return concat(transport.provider->name(), " cannot set a traffic class or a service level; ",
                  "use \"nixl:UCX\", or set the default of the RDMA connection manager with cma_roce_tos");
  }

  const Group& group_;
  const TransportName& name_;
  const FindProviders& find_;
  const TryTransport& trial_;
  const Capabilities& here_;
  const Settings& settings_;
  std::vector<RankResources> resources_;
  std::deque<std::string> unloaded_;
  std::vector<Candidate> candidates_;
  std::string explanation_;
};

}  // namespace

Selection select_provider(const Group& group, const TransportName& name, const FindProviders& find,
                          const TryTransport& trial, const Capabilities& here, const Settings& settings) {
  return Ranking(group, name, find, trial, here, settings).select();
}

}  // namespace ferry
