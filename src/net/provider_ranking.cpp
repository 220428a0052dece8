// Ranks the providers that all ranks of a group have, picks the best, and explains the choice for the log.
#include <algorithm>

#include "bootstrap/agree.hpp"
#include "bootstrap/nic_choice.hpp"
#include "net/transport_selection.hpp"

namespace ferry {
namespace {

/// The values go from the worst to the best.
enum class Grade : char { kUnusable = '0', kSockets, kFromKernels, kStagedRdma, kRdma };

const char* words_for(Grade grade) {
  switch (grade) {
    case Grade::kUnusable: return "has no usable NIC on some rank";
    case Grade::kSockets: return "runs without RDMA";
    case Grade::kFromKernels: return "posts from kernels";
    case Grade::kStagedRdma: return "has RDMA, but only through host memory";
    default: return "has RDMA";
  }
}

Grade grade_of(const Provider& provider, const Capabilities& here, const Settings& settings) {
  if (provider.posts_from_kernels()) return Grade::kFromKernels;
  std::vector<Nic> nics = provider.nics();
  if (!settings.nics.empty()) {
    try {
      nics = {nics[named_nics(settings.nics, 0, nics)[0]]};
      nics[0].by_default = true;
    } catch (const Error&) {
      return Grade::kUnusable;  // If no other provider has these NICs either, `choose_nics` reports it.
    }
  }
  const bool wants_gpu_memory = here.cuda_device >= 0 && settings.gpu_direct != Toggle::kOff;
  Grade best = Grade::kUnusable;
  for (const Nic& nic : nics) {
    const Grade rdma = wants_gpu_memory && !nic.device_memory ? Grade::kStagedRdma : Grade::kRdma;
    if (nic.by_default) best = std::max(best, nic.rdma ? rdma : Grade::kSockets);
  }
  return best;
}

/// The providers that one rank found in a plugin, or the error that it got.
struct PluginReport {
  std::vector<std::pair<std::string, Grade>> providers;
  std::string error;

  /// The text has a line for each provider, then an empty line, then the error.
  std::string encode() const {
    std::string text;
    for (const auto& [name, grade] : providers) text += concat(static_cast<char>(grade), name, '\n');
    return concat(text, '\n', error);
  }

  static PluginReport decode(const std::string& text) {
    PluginReport report;
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line) && !line.empty();) {
      report.providers.emplace_back(line.substr(1), static_cast<Grade>(line[0]));
    }
    std::getline(lines, report.error, '\0');
    return report;
  }

  std::string names() const {
    std::string text = "[ ";
    for (const auto& provider : providers) text += provider.first + ' ';
    return text + ']';
  }
};

/// A plugin's best provider among those that every rank has, at the grade of its worst rank.
struct Candidate {
  std::string plugin;
  std::shared_ptr<Provider> provider{};
  Grade grade = Grade::kUnusable;
  std::string unavailable_reason{};  ///< It is set if there is no provider.

  std::string name() const {
    const std::string& own = provider->name();
    return own.starts_with(plugin) ? own : concat(plugin, ':', own);
  }
  std::string describe() const {
    return provider ? concat(name(), ' ', words_for(grade)) : concat(plugin, ": ", unavailable_reason);
  }
};

Candidate best_in_plugin(const Group& group, const TransportName& name, const FindProviders& find,
                         const Capabilities& here, const Settings& settings) {
  std::vector<std::shared_ptr<Provider>> mine;
  std::vector<PluginReport> all;
  for (const std::string& text : agree_on_bytes(group, [&] {
         PluginReport report;
         try {
           mine = find(name.plugin, {name.provider, here.one_host, here.cuda_device});
           for (const auto& provider : mine) {
             report.providers.emplace_back(provider->name(), grade_of(*provider, here, settings));
           }
         } catch (const std::exception& error) {
           report = {{}, error.what()};
         }
         return report.encode();
       })) {
    all.push_back(PluginReport::decode(text));
  }

  Candidate best{name.plugin};
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (!all[rank].providers.empty()) continue;
    best.unavailable_reason = concat("set-up failed on rank ", rank, ": ", all[rank].error);
    return best;
  }
  for (auto [wanted, grade] : all[0].providers) {
    size_t rank = 0;
    for (; rank < all.size(); ++rank) {
      const auto theirs =
          std::ranges::find(all[rank].providers, wanted, &std::pair<std::string, Grade>::first);
      if (theirs == all[rank].providers.end()) break;
      grade = std::min(grade, theirs->second);
    }
    if (rank < all.size()) {
      best.unavailable_reason =
          concat("no provider is on every rank: rank 0 has ", all[0].names(), " and rank ", rank, " has ",
                 all[rank].names(), "; install the same network software on all hosts");
    } else if (const auto own = std::ranges::find(mine, wanted, &Provider::name);
               own != mine.end() && (!best.provider || grade > best.grade)) {
      best.provider = *own;
      best.grade = grade;
    }
  }
  return best;
}

/// The facts that bound the grade which any plugin can reach on a rank.
struct RankResources {
  std::uint8_t rdma;
  std::uint8_t gpu;
  std::uint8_t names_nics;
};

/// Returns why `auto` need not load another plugin, or null if it must.
const char* why_untried(const Candidate& best, const std::vector<RankResources>& resources) {
  const bool all_rdma = std::ranges::all_of(resources, &RankResources::rdma);
  if (!best.provider || best.grade < (all_rdma ? Grade::kRdma : Grade::kSockets)) return nullptr;
  return best.grade == Grade::kSockets ? "some rank has no RDMA NIC" : "it could do no better";
}

/// Whether NVSHMEM might provide RDMA where no proxy transport does. `auto` only suggests it, because
/// NVSHMEM's waits for the NIC have no timeout, so a peer that fails would hang or end the healthy ranks.
bool suggests_nvshmem(const Candidate& best, const std::vector<RankResources>& resources) {
  return best.grade <= Grade::kSockets && std::ranges::all_of(resources, [](const RankResources& rank) {
           return rank.rdma != 0 && rank.gpu != 0 && rank.names_nics == 0;
         });
}

}  // namespace

Selection select_provider(const Group& group, const TransportName& name, const FindProviders& find,
                          const Capabilities& here, const Settings& settings) {
  const std::vector<RankResources> resources = agree(group, [&] {
    return RankResources{!here.rdma_devices.empty(), here.cuda_device >= 0, !settings.nics.empty()};
  });
  Candidate best;
  std::string explanation;
  if (!name.plugin.empty()) {
    best = best_in_plugin(group, name, find, here, settings);
    if (!best.provider) throw SetupError(best.unavailable_reason);
    explanation = concat("it was asked for, and ", words_for(best.grade));
  } else {
    for (const char* plugin : {"libfabric", "nixl"}) {
      if (!explanation.empty()) explanation += ". ";
      if (const char* why = why_untried(best, resources)) {
        explanation += concat(plugin, " was not tried, because ", why);
        continue;
      }
      const Candidate candidate = best_in_plugin(group, {plugin, ""}, find, here, settings);
      explanation += candidate.describe();
      if (candidate.provider && (!best.provider || candidate.grade > best.grade)) best = candidate;
    }
    if (suggests_nvshmem(best, resources)) {
      explanation +=
          R"(. nvshmem may have RDMA, but the timeout does not bound its waits; to use it all the same, )"
          R"(name the transport "nvshmem")";
    }
    if (!best.provider) throw SetupError(concat("no transport works on every rank. ", explanation));
  }

  Selection selection{best.provider, concat("the transport is ", best.name(), ": ", explanation), ""};
  const bool wanted = name.provider == "tcp" || name.provider == "shm" ||
                      std::ranges::any_of(resources, &RankResources::names_nics);
  if (best.grade <= Grade::kSockets && !wanted &&
      std::ranges::find_if(resources, &RankResources::rdma) - resources.begin() == group.rank) {
    selection.warning = concat(
        "traffic between nodes falls back to TCP, although this host has the RDMA NIC ", here.rdma_devices[0],
        "; `ferry doctor` says what each transport lacks, and \"libfabric:tcp\" or ",
        "FERRY_NICS makes TCP a choice. Now ", selection.reason);
  }
  return selection;
}

}  // namespace ferry
