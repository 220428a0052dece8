// Writes the files of sysfs that describe PCI devices, in a temporary folder.
#include "support/synthetic_machine.hpp"

#include <fstream>
#include <iomanip>

#include "bootstrap/descriptor.hpp"
#include "common/text.hpp"

namespace ferry::test {
namespace {

namespace fs = std::filesystem;

void write_file(const fs::path& file, const std::string& line) {
  fs::create_directories(file.parent_path());
  std::ofstream(file) << line << '\n';
}

void add_device(const fs::path& sys, const fs::path& folder, int package, bool gpu) {
  write_file(folder / "local_cpulist", concat(2 * package, '-', 2 * package + 1));
  write_file(folder / "numa_node", concat(package));
  write_file(folder / "vendor", gpu ? "0x10de" : "0x1d0f");
  write_file(folder / "class", gpu ? "0x030200" : "0x020000");
  fs::create_directories(sys / "bus/pci/devices");
  fs::create_symlink(folder, sys / "bus/pci/devices" / folder.filename());
}

}  // namespace

std::string pci(int id) { return concat("0000:", std::hex, std::setw(2), std::setfill('0'), id, ":00.0"); }

std::string devices(const std::vector<int>& ids) {
  std::string words;
  for (const int id : ids) words += concat(id, ' ');
  return words;
}

std::string pci_switch(const std::string& below) { return concat("( ", below, ") "); }

Topology machine(const std::vector<std::vector<std::string>>& packages) {
  const fs::path sys = fs::temp_directory_path() / concat("ferry-sysfs-", random_word());
  int bridges = 0;
  for (int package = 0; package < std::ssize(packages); ++package) {
    write_file(sys / concat("devices/system/cpu/cpu", 2 * package, "/topology/physical_package_id"),
               concat(package));
    for (const std::string& below : packages[package]) {
      fs::path folder = sys / concat("devices/pci0000:", std::hex, bridges++);
      std::istringstream words(below);
      for (std::string word; words >> word;) {
        if (word == "(") {
          folder /= concat("0000:", std::hex, bridges++, ":1f.0");
        } else if (word == ")") {
          folder = folder.parent_path();
        } else {
          add_device(sys, folder / pci(std::stoi(word)), package, std::stoi(word) < kFirstNicId);
        }
      }
    }
  }
  Topology topology(sys);
  fs::remove_all(sys);
  return topology;
}

}  // namespace ferry::test
