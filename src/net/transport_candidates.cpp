#include "net/transport_candidates.hpp"

#include <algorithm>
#include <set>

#include "bootstrap/agree.hpp"
#include "bootstrap/socket_address.hpp"

namespace ferry {
namespace {

/// Each one that leads nowhere costs seconds.
constexpr size_t kMaxOtherInterfaces = 16;

std::string why_staged(const Provider& provider, const std::vector<Nic>& rails, const Capabilities& here,
                       const Settings& settings) {
  if (settings.gpu_direct == Toggle::kOff) return "FERRY_GPU_DIRECT is off";
  const auto lacking = std::ranges::find(rails, false, &Nic::device_memory);
  if (here.cuda_device < 0 || lacking == rails.end()) return here.why_no_gpu_direct;
  const std::string cause = lacking->rdma ? provider.why_no_device_memory() : "";
  return concat(provider.name(), " cannot register GPU memory on ", lacking->name, cause.empty() ? "" : ": ",
                cause);
}

Grade grade_of(const SelectedTransport& transport, const Capabilities& here, const Settings& settings) {
  if (!transport.nics[0].by_default) return Grade::kLastResort;
  if (!transport.nics[0].rdma) return Grade::kSockets;
  if (staged_unasked(transport, here, settings)) return Grade::kStagedRdma;
  return drops_traffic_marks(transport, settings) ? Grade::kUnmarkedRdma : Grade::kRdma;
}

/// Adds this rank's candidates on one provider. Throws an `Error` if the settings leave it no NIC.
void add_own_candidates(const std::string& plugin, const std::shared_ptr<Provider>& provider,
                        const Capabilities& here, const Settings& settings,
                        std::vector<Candidate>& candidates) {
  const std::string& own = provider->name();
  const std::string name = own.starts_with(plugin) ? own : concat(plugin, ':', own);
  if (provider->posts_from_kernels()) {
    candidates.push_back({name, Grade::kFromKernels, {provider, {}, ""}, {}});
    return;
  }
  const Topology& topology = Topology::of_this_machine();
  const std::vector<Nic> all = allowed_nics(provider->nics(), settings, here.host.position(topology));
  if (all.empty()) {
    throw Error(concat("NCCL_IB_HCA excludes every NIC of ", name,
                       "; name one in FERRY_NICS: ", join(provider->nics(), &Nic::name)));
  }
  for (const bool rdma : {true, false}) {
    std::vector<Nic> allowed = all;
    std::erase_if(allowed, [&](const Nic& nic) { return nic.rdma != rdma; });
    if (allowed.empty()) continue;
    const std::vector<Nic> rails = choose_rails(topology, here.host, allowed, settings);
    const SelectedTransport transport{provider, rails, why_staged(*provider, rails, here, settings)};
    candidates.push_back({name, grade_of(transport, here, settings), transport, allowed});
  }
}

/// It is equal on all ranks for the same candidate.
std::string key_of(const Candidate& candidate) {
  const SelectedTransport& transport = candidate.transport;
  return concat(!transport.nics.empty() && transport.nics[0].rdma ? 'r' : 's', transport.provider->name());
}

/// One rank's candidates, as the others see them.
struct CandidateList {
  std::vector<std::pair<std::string, Grade>> grades;  ///< By key.

  static std::string encode(const std::vector<Candidate>& candidates) {
    std::string text;
    for (const Candidate& each : candidates) {
      text += concat(static_cast<char>(each.grade), key_of(each), '\n');
    }
    return text;
  }

  explicit CandidateList(const std::string& text) {
    for (const std::string_view line : split(text, '\n')) {
      if (line.size() > 2) grades.emplace_back(line.substr(1), static_cast<Grade>(line[0]));
    }
  }

  std::string names() const {
    std::string text = "[ ";
    for (const auto& entry : grades) text += entry.first.substr(1) + ' ';
    return text + ']';
  }
};

}  // namespace

std::string Candidate::describe() const {
  switch (grade) {
    case Grade::kLastResort: return name + " has no NIC that seems to reach other hosts on some rank";
    case Grade::kSockets: return name + " runs without RDMA";
    case Grade::kFromKernels: return name + " posts from kernels";
    case Grade::kStagedRdma: return name + " has RDMA, but only through host memory";
    case Grade::kUnmarkedRdma: return name + " has RDMA, but no traffic class or service level";
    default: return name + " has RDMA";
  }
}

std::vector<Candidate> find_candidates(const Group& group, const TransportName& name,
                                       const FindProviders& find, const Capabilities& here,
                                       const Settings& settings) {
  std::vector<Candidate> mine;
  const std::vector<std::string> texts = agree_on_bytes(group, [&] {
    std::string first_error;
    for (const auto& provider :
         find(name.plugin, {name.provider, here.one_host, here.cuda_device, settings.traffic_marks})) {
      try {
        add_own_candidates(name.plugin, provider, here, settings, mine);
      } catch (const Error& error) {
        // A list of NICs is written for one provider, so it may well not suit the others.
        if (first_error.empty()) first_error = error.what();
      }
    }
    if (mine.empty()) throw Error(first_error);
    return CandidateList::encode(mine);
  });
  const std::vector<CandidateList> all(texts.begin(), texts.end());

  std::vector<Candidate> common;
  size_t lacking = 0;
  for (auto [key, grade] : all[0].grades) {
    size_t rank = 0;
    for (; rank < all.size(); ++rank) {
      const auto theirs = std::ranges::find(all[rank].grades, key, &std::pair<std::string, Grade>::first);
      if (theirs == all[rank].grades.end()) break;
      grade = std::min(grade, theirs->second);
    }
    if (rank < all.size()) {
      lacking = rank;
    } else if (const auto own = std::ranges::find(mine, key, key_of); own != mine.end()) {
      common.emplace_back(*own).grade = grade;
    }
  }
  if (common.empty()) {
    throw SetupError(concat("no provider is on every rank with the same kind of NIC: rank 0 has ",
                            all[0].names(), " and rank ", lacking, " has ", all[lacking].names(),
                            "; install the same network software on all hosts"));
  }
  return common;
}

std::vector<Nic> other_interfaces(const Group& group, const Candidate& candidate) {
  std::vector<Nic> usable = candidate.allowed;
  const Nic& tried = candidate.transport.nics[0];
  std::erase_if(usable, [&](const Nic& nic) { return tried.by_default && !nic.by_default; });
  const auto named = [&](std::string_view name) { return std::ranges::find(usable, name, &Nic::name); };
  const auto outward = named(outward_interface());

  // A rank's list is | what it has tried | what it takes when it lacks a name | all that it has |.
  const std::vector<std::string> texts = agree_on_bytes(group, [&] {
    return concat(tried.name, ',', (outward != usable.end() ? *outward : usable[0]).name, ',',
                  join(usable, &Nic::name));
  });
  std::vector<std::vector<std::string_view>> lists;
  std::set<std::string_view> names{""};
  std::vector<std::string_view> first_choice;
  for (const std::string& text : texts) {
    const auto& list = lists.emplace_back(split(text, ','));
    if (list.size() < 3) {
      throw SetupError("a rank sent a malformed list; run the same version of Ferry on all");
    }
    first_choice.push_back(list[0]);
    names.insert(list.begin() + 2, list.end());
  }

  std::set<std::vector<std::string_view>> seen{first_choice};
  std::vector<Nic> others;
  for (const std::string_view name : names) {
    std::vector<std::string_view> choice;
    choice.reserve(lists.size());
    for (const auto& list : lists) {
      choice.push_back(std::ranges::find(list, name) != list.end() ? name : list[1]);
    }
    const auto own = named(choice[group.rank]);
    if (others.size() < kMaxOtherInterfaces && seen.insert(choice).second && own != usable.end()) {
      others.push_back(*own);
    }
  }
  return others;
}

}  // namespace ferry
