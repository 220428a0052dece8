#include "bootstrap/nic_filter.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

constexpr std::string_view kLoopbackName = "lo";

[[noreturn]] void refuse_nics(std::string_view setting, const std::string& problem,
                              const std::vector<Nic>& nics) {
  const bool only_loopback = nics.size() == 1 && nics[0].name == kLoopbackName;
  throw Error(concat("FERRY_NICS is \"", setting, "\", but ", problem, "; ",
                     nics.empty() ? "this host has no NIC" : "unset it or choose among ",
                     join(nics, &Nic::name),
                     only_loopback ? ", which is all that TCP uses when the ranks share a host" : ""));
}

/// Returns the NICs that one entry of FERRY_NICS stands for. Unlike in NCCL, a whole name is not also a
/// prefix, so "mlx5_1" does not bring "mlx5_10".
std::vector<Nic> nics_of_entry(const NicList& list, const std::string& entry, const std::vector<Nic>& nics) {
  const NicList whole("=");
  std::vector<Nic> found;
  for (const NicList* rule : {&whole, &list}) {
    std::ranges::copy_if(nics, std::back_inserter(found),
                         [&](const Nic& nic) { return rule->matches(entry, nic.name); });
    if (!found.empty()) break;
  }
  return found;
}

/// Returns the NICs that a list of FERRY_NICS names, in its order.
std::vector<Nic> listed_nics(std::string_view setting, const NicList& list, const std::vector<Nic>& nics) {
  if (list.entries().empty()) refuse_nics(setting, "a list in it is empty", nics);
  std::vector<Nic> listed;
  for (const std::string& entry : list.entries()) {
    if (entry.empty()) refuse_nics(setting, "a name in it is empty", nics);
    const std::vector<Nic> found = nics_of_entry(list, entry, nics);
    if (found.empty() && !list.excludes()) {
      refuse_nics(setting, concat("no NIC is called \"", entry, "\""), nics);
    }
    listed.insert(listed.end(), found.begin(), found.end());
  }
  return listed;
}

std::vector<Nic> nic_group(std::string_view setting, int position, const std::vector<Nic>& nics) {
  std::vector<std::string_view> texts = split(setting, ';');
  if (texts.back().empty()) texts.pop_back();
  std::vector<std::vector<Nic>> groups;
  for (const std::string_view text : texts) {
    const NicList list(text);
    if (list.excludes()) refuse_nics(setting, "a group cannot exclude NICs", nics);
    std::vector<Nic>& rails = groups.emplace_back(listed_nics(setting, list, nics));
    if (std::ssize(rails) > kMaxRails) {
      refuse_nics(setting, concat("a rank can have at most ", kMaxRails, " rails, not ", rails.size()), nics);
    }
    for (Nic& nic : rails) nic.by_default = true;
  }
  return groups[position % groups.size()];
}

std::vector<Nic> nics_within(std::string_view setting, const std::vector<Nic>& nics) {
  const NicList list(setting);
  const std::vector<Nic> listed = listed_nics(setting, list, nics);
  std::vector<Nic> kept;
  for (Nic nic : nics) {
    const bool named = std::ranges::find(listed, nic.name, &Nic::name) != listed.end();
    nic.by_default = nic.by_default || named;
    if (named != list.excludes()) kept.push_back(nic);
  }
  if (kept.empty()) refuse_nics(setting, "that excludes every NIC", nics);
  return kept;
}

/// Applies another library's list to the NICs of one kind. A list that includes none of them was written for
/// another network, as a Mellanox list is on EFA, and is passed over. So is one that leaves no IP interface
/// but loopback, which ranks on one host take whatever the list says, and which reaches no other host.
void apply_foreign_list(const NicList& list, bool rdma, std::vector<Nic>& nics) {
  const auto allowed = [&](const Nic& nic) {
    return nic.rdma == rdma && nic.name != kLoopbackName && list.allows(nic.name);
  };
  if (list.entries().empty() || (!(rdma && list.excludes()) && std::ranges::none_of(nics, allowed))) return;
  std::erase_if(nics, [&](const Nic& nic) { return nic.rdma == rdma && !allowed(nic); });
  // A prefix such as "mlx5" says nothing for a port without an address, so only interfaces are promoted.
  for (Nic& nic : nics) nic.by_default = nic.by_default || (!rdma && !list.excludes() && allowed(nic));
}

}  // namespace

NicList::NicList(std::string_view text) {
  text = trim(text);
  excludes_ = text.starts_with('^');
  text = trim(text.substr(excludes_ ? 1 : 0));
  whole_names_ = text.starts_with('=');
  text = trim(text.substr(whole_names_ ? 1 : 0));
  if (text.empty()) return;
  for (const std::string_view entry : split(text, ',')) entries_.emplace_back(entry);
}

bool NicList::matches(std::string_view entry, std::string_view name) const {
  if (entry == name) return true;
  const std::vector<std::string_view> fields = split(entry, ':');
  if (fields[0].empty() || (fields.size() > 1 && !fields[1].empty() && fields[1] != "1")) return false;
  return whole_names_ ? name == fields[0] : name.starts_with(fields[0]);
}

bool NicList::allows(std::string_view name) const {
  const auto matching = [&](const std::string& entry) { return matches(entry, name); };
  return entries_.empty() || std::ranges::any_of(entries_, matching) != excludes_;
}

std::vector<Nic> allowed_nics(const std::vector<Nic>& nics, const Settings& settings, int position) {
  if (has_nic_groups(settings)) return nic_group(settings.nics, position, nics);
  if (!settings.nics.empty()) return nics_within(settings.nics, nics);
  std::vector<Nic> allowed = nics;
  apply_foreign_list(NicList(settings.rdma_list), true, allowed);
  apply_foreign_list(NicList(settings.interface_list), false, allowed);
  return allowed;
}

}  // namespace ferry
