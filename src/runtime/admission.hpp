// Fits a new process into the group, between the rendezvous and the new windows of a regrouping.
//
// The process has done the slow parts alone before: see `prepare`. What is left needs all ranks. They find
// out who can map whom, keep or change the nodes, and try the network. A rank that was excluded while that
// happened catches up in the same way when it returns.
#pragma once

#include "runtime/rank_context.hpp"

namespace ferry {

class Admission {
 public:
  explicit Admission(RankContext& context) : context_(context) {}

  /// Local, in a new process: loads the kernels and the transport, and makes the window.
  static void prepare(const Ticket& ticket, WindowManager& windows, const Settings& settings, Device& device,
                      const FindProviders& find_providers);

  /// Collective, while the windows are closed. It does nothing unless some rank is new, or has missed one.
  /// With `keeps_graphs` the nodes must not change. It first undoes an earlier run that was not committed,
  /// since the members may lack the memory or the network for the nodes that it chose, and may have shared
  /// their GPUs' SMs with a process that is now dropped.
  void run(const Group& group, const RankSet& excluded, bool returning, bool keeps_graphs);
  /// Call this once the new windows are open.
  void commit() { previous_.reset(); }

 private:
  struct Previous {
    GroupLayout layout;
    std::optional<SelectedTransport> transport;
    std::function<void()> restore_connection;
  };

  void undo(const Group& group);
  /// These two are collective over `present`, the ranks that are present in `nodes`.
  SelectedTransport find_transport(const Group& present, const Nodes& nodes, GroupLayout::Transport& chosen);
  SelectedTransport keep_transport(const Group& present, const Nodes& nodes,
                                   const GroupLayout::Transport& chosen, const Capabilities& here);
  WindowManager& windows() const { return context_.windows.front(); }

  RankContext& context_;
  std::optional<Previous> previous_;  ///< What a member had before the run that is not committed.
};

}  // namespace ferry
