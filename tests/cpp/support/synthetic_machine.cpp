// Writes the XML objects that hwloc needs to accept a made-up machine.
#include "support/synthetic_machine.hpp"

#include <iomanip>

#include "common/text.hpp"

namespace ferry::test {
namespace {

std::string object(const std::string& type, const std::string& attributes, const std::string& children = "") {
  return concat("<object type=\"", type, "\" ", attributes, ">\n", children, "</object>\n");
}

std::string location(int index, unsigned cpus, unsigned nodes) {
  return concat("os_index=\"", index, std::hex, "\" cpuset=\"0x", cpus, "\" complete_cpuset=\"0x", cpus,
                "\" nodeset=\"0x", nodes, "\" complete_nodeset=\"0x", nodes, "\"");
}

}  // namespace

std::string pci(int id) { return concat("0000:", std::hex, std::setw(2), std::setfill('0'), id, ":00.0"); }

std::string devices(const std::vector<int>& ids) {
  std::string xml;
  for (const int id : ids) xml += object("PCIDev", concat("pci_busid=\"", pci(id), "\""));
  return xml;
}

std::string pci_switch(const std::string& below) {
  return object("Bridge", R"(bridge_type="1-1" bridge_pci="0000:[00-ff]" pci_busid="0000:00:1f.0")", below);
}

std::string machine_xml(const std::vector<std::vector<std::string>>& packages) {
  std::string all;
  unsigned all_cpus = 0;
  unsigned all_nodes = 0;
  for (int p = 0; p < std::ssize(packages); ++p) {
    const unsigned cpus = 3U << (2 * p);
    const unsigned node = 1U << p;
    std::string inside = object("NUMANode", location(p, cpus, node));
    for (const int cpu : {2 * p, 2 * p + 1}) inside += object("PU", location(cpu, 1U << cpu, node));
    for (const std::string& below : packages[p]) {
      inside += object("Bridge", R"(bridge_type="0-1" bridge_pci="0000:[00-ff]")", below);
    }
    all += object("Package", location(p, cpus, node), inside);
    all_cpus |= cpus;
    all_nodes |= node;
  }
  return concat("<?xml version=\"1.0\"?>\n<topology version=\"2.0\">\n",
                object("Machine", location(0, all_cpus, all_nodes), all), "</topology>\n");
}

}  // namespace ferry::test
