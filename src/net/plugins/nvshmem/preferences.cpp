#include "net/plugins/nvshmem/preferences.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "net/plugins/sysfs/nics.hpp"

namespace ferry {
namespace {

constexpr const char* kRemoteTransport = "NVSHMEM_REMOTE_TRANSPORT";
constexpr const char* kEnableIbgda = "NVSHMEM_IB_ENABLE_IBGDA";
constexpr const char* kBootstrapInterface = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(" \t\r") + 1);
  return text.erase(0, text.find_first_not_of(" \t"));
}

/// Parses a line such as "NAME=value". A comment gives a name that nothing asks for.
void note_assignment(NvshmemPreferences::Variables& variables, const std::string& line) {
  const size_t equals = line.find('=');
  if (equals != std::string::npos) {
    variables[trimmed(line.substr(0, equals))] = trimmed(line.substr(equals + 1));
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
  std::string value = given_.contains(name) ? given_.at(name) : "";
  std::ranges::transform(value, value.begin(),
                         [](unsigned char character) { return std::tolower(character); });
  return value;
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

NvshmemPreferences::Variables NvshmemPreferences::defaults(bool one_host, bool mellanox) const {
  Variables variables;
  // From 3.4.5 on IBGDA needs no setting of the driver, and NVSHMEM goes on with IBRC if it cannot start.
  if (mellanox && !names_transport()) variables.emplace(kEnableIbgda, "1");
  if (one_host && !given_.contains(kBootstrapInterface) &&
      !given_.contains("NVSHMEM_BOOTSTRAP_UID_SESSION_ID")) {
    variables.emplace(kBootstrapInterface, "lo");
  }
  return variables;
}

}  // namespace ferry
