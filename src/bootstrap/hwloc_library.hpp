// The functions of libhwloc that Ferry calls. The library is loaded at run time, because it is optional.
#pragma once

#include <hwloc.h>

#include <memory>

namespace ferry {

/// hwloc's inline helpers call into the library directly, so they cannot be used beside this table.
struct HwlocLibrary {
  using Tree = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

  /// Throws `Error` if the library is missing or too old.
  static const HwlocLibrary& get();

  /// Returns a tree that is not loaded yet. Loading it will touch no GPU and no thread's binding. Only one
  /// thread at a time may call this.
  Tree new_tree() const;

  decltype(&hwloc_topology_init) topology_init;
  decltype(&hwloc_topology_destroy) topology_destroy;
  decltype(&hwloc_topology_set_components) topology_set_components;
  decltype(&hwloc_topology_set_flags) topology_set_flags;
  decltype(&hwloc_topology_set_type_filter) topology_set_type_filter;
  decltype(&hwloc_topology_set_xmlbuffer) topology_set_xmlbuffer;
  decltype(&hwloc_topology_load) topology_load;
  decltype(&hwloc_get_obj_by_depth) get_obj_by_depth;
  decltype(&hwloc_bitmap_next) bitmap_next;
};

}  // namespace ferry
