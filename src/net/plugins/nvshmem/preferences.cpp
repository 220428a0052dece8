#include "net/plugins/nvshmem/preferences.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "bootstrap/agree.hpp"
#include "net/plugins/sysfs/nics.hpp"

namespace ferry {
namespace {

constexpr const char* kRemoteTransport = "NVSHMEM_REMOTE_TRANSPORT";
constexpr const char* kEnableIbgda = "NVSHMEM_IB_ENABLE_IBGDA";
constexpr const char* kBootstrapInterface = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";

/// Parses a line such as "NAME=value". A comment gives a name that nothing asks for.
void note_assignment(NvshmemPreferences::Variables& variables, const std::string& line) {
  const size_t equals = line.find('=');
  if (equals != std::string::npos) {
    variables[std::string(trim(line.substr(0, equals)))] = trim(line.substr(equals + 1));
  }
}

}  // namespace

NvshmemPreferences::NvshmemPreferences(std::filesystem::path root) : root_(std::move(root)) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    note_assignment(given_, *entry);
  }
  const std::filesystem::path files[] = {root_ / "etc/nvshmem.conf", given_["HOME"] + "/.nvshmem.conf",
                                         given_["NVSHMEM_CONF_FILE"]};
  for (const std::filesystem::path& path : files) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) note_assignment(given_, line);
  }
}

std::string NvshmemPreferences::value_of(const std::string& name) const {
  return given_.contains(name) ? lower_case(given_.at(name)) : "";
}

bool NvshmemPreferences::names_transport() const {
  return given_.contains(kRemoteTransport) || given_.contains(kEnableIbgda) ||
         given_.contains("NVSHMEM_GPUNETIO_ENABLE_GDAKI");
}

std::vector<Nic> NvshmemPreferences::nics() const {
  const std::string remote = value_of(kRemoteTransport);
  const std::string ibgda = value_of(kEnableIbgda);
  const bool wants_ibgda = !ibgda.empty() && ibgda.find_first_of("0fn") != 0;
  if (remote == "none" && !wants_ibgda) return {};
  return verbs_nics(remote == "libfabric" || remote == "ucx" ? NicVendor::kAny : NicVendor::kMellanox, root_);
}

bool NvshmemPreferences::allows_own_queues() const { return value_of("NVSHMEM_IBGDA_NUM_RC_PER_PE") != "0"; }

NvshmemPreferences::Variables NvshmemPreferences::defaults(bool one_host, bool mellanox,
                                                           TrafficMarks marks) const {
  // Ferry uses no multicast object, and the heap would otherwise grow in steps of 512 MiB.
  Variables variables{{"NVSHMEM_DISABLE_NVLS", "1"}, {"NVSHMEM_CUMEM_GRANULARITY", concat(32 << 20)}};
  if (marks.traffic_class >= 0) variables.emplace("NVSHMEM_IB_TRAFFIC_CLASS", concat(marks.traffic_class));
  if (marks.service_level >= 0) variables.emplace("NVSHMEM_IB_SL", concat(marks.service_level));
  // From 3.4.5 on IBGDA needs no setting of the driver, and NVSHMEM goes on with IBRC if it cannot start.
  if (mellanox && !names_transport()) variables.emplace(kEnableIbgda, "1");
  if (one_host && !given_.contains("NVSHMEM_BOOTSTRAP_UID_SESSION_ID")) {
    variables.emplace(kBootstrapInterface, "lo");
  }
  std::erase_if(variables, [&](const auto& variable) { return given_.contains(variable.first); });
  return variables;
}

void require_equal_hosts(const std::vector<std::uint64_t>& hosts) {
  const auto first_count = std::ranges::count(hosts, hosts.front());
  for (size_t rank = 1; rank < hosts.size(); ++rank) {
    const auto count = std::ranges::count(hosts, hosts[rank]);
    if (count == first_count) continue;
    throw SetupError(concat("NVSHMEM needs equally many ranks on each host, but that of rank 0 has ",
                            first_count, " and that of rank ", rank, " has ", count,
                            "; even them out, or use another transport"));
  }
}

}  // namespace ferry
