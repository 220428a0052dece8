#include "bootstrap/topology.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>

#include "common/text.hpp"

namespace ferry {
namespace {

/// Returns an empty text if the file cannot be read.
std::string first_word_of(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

/// Parses the kernel's form, as in "0-23,48-71".
std::vector<int> parse_cpu_list(const std::string& text) {
  std::vector<int> cpus;
  for (const std::string_view range : split(text, ',')) {
    const std::vector<std::string_view> ends = split(range, '-');
    const std::optional<int> first = parse_integer(ends.front());
    const std::optional<int> last = parse_integer(ends.back());
    if (!first || !last) return {};
    for (int cpu = *first; cpu <= *last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

/// `device` is a link to a folder such as /sys/devices/pci0000:44/0000:44:00.0/0000:45:00.0, which lies in
/// those of the bridges above it.
Topology::Location location_of(const std::filesystem::path& sys, const std::filesystem::path& device) {
  Topology::Location location{{}, parse_cpu_list(first_word_of(device / "local_cpulist"))};
  std::string package;
  if (!location.cpus.empty()) {
    package = first_word_of(sys / concat("devices/system/cpu/cpu", location.cpus.front()) /
                            "topology/physical_package_id");
  }
  location.path = {package, first_word_of(device / "numa_node")};
  std::error_code ignored;
  bool on_bus = false;
  for (const std::filesystem::path& folder : std::filesystem::canonical(device, ignored).parent_path()) {
    const std::string name = folder;
    on_bus = on_bus || (name.starts_with("pci") && name.find(':') != std::string::npos);
    if (on_bus) location.path.push_back(name);
  }
  return location;
}

bool is_nvidia_gpu(const std::filesystem::path& device) {
  return first_word_of(device / "vendor") == "0x10de" && first_word_of(device / "class").starts_with("0x03");
}

}  // namespace

std::optional<PciAddress> parse_pci_address(std::string_view text) {
  // Takes a hexadecimal number, and the separator after it, off the front of `text`.
  const auto take = [&text](unsigned& field, std::string_view separator) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field, 16);
    text.remove_prefix(end - text.data());
    if (error != std::errc{} || !text.starts_with(separator)) return false;
    text.remove_prefix(separator.size());
    return true;
  };
  PciAddress address;
  const bool read = take(address.domain, ":") && take(address.bus, ":") && take(address.device, ".") &&
                    take(address.function, "");
  if (!read || !text.empty()) return std::nullopt;
  return address;
}

const Topology& Topology::of_this_machine() {
  static const Topology machine("/sys");
  return machine;
}

Topology::Topology(const std::filesystem::path& sys) {
  const std::filesystem::path devices = sys / "bus/pci/devices";
  std::error_code ignored;
  for (const std::filesystem::directory_entry& device :
       std::filesystem::directory_iterator(devices, ignored)) {
    const std::optional<PciAddress> address = parse_pci_address(device.path().filename().string());
    if (!address) continue;
    locations_[*address] = location_of(sys, device);
    if (is_nvidia_gpu(device)) gpus_.insert(*address);
  }
  if (locations_.empty()) why_unknown_ = concat(devices.string(), " lists no device; mount sysfs there");
}

int Topology::nearness(std::string_view a, std::string_view b) const {
  const Location* first = find(a);
  const Location* second = find(b);
  if (first == nullptr || second == nullptr) return 0;
  return static_cast<int>(std::ranges::mismatch(first->path, second->path).in1 - first->path.begin());
}

std::vector<int> Topology::cpus_near(std::string_view device) const {
  const Location* location = find(device);
  return location == nullptr ? std::vector<int>{} : location->cpus;
}

std::optional<int> Topology::gpu_index(std::string_view device) const {
  const std::optional<PciAddress> address = parse_pci_address(device);
  if (!address || !gpus_.contains(*address)) return std::nullopt;
  return static_cast<int>(std::distance(gpus_.begin(), gpus_.find(*address)));
}

const Topology::Location* Topology::find(std::string_view device) const {
  const std::optional<PciAddress> address = parse_pci_address(device);
  const auto found = address ? locations_.find(*address) : locations_.end();
  return found == locations_.end() ? nullptr : &found->second;
}

}  // namespace ferry
