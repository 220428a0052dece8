#include "runtime/admission.hpp"

#include <algorithm>

#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "net/transport_matching.hpp"
#include "net/transport_trial.hpp"

namespace ferry {
namespace {

struct Standing {
  uint64_t layout_serial;
  uint16_t is_new;
  uint16_t returning;
  uint16_t keeps_graphs;
  uint16_t has_graphs;
};

Capabilities capabilities_of(const Group& group, Device& device) {
  const Device::NetworkTraits traits = device.network_traits();
  return find_capabilities(group, traits.pci, traits.cuda_device, traits.unavailable_reason);
}

/// Collective. Returns the latest layout of the members, with the serial number that it will have next.
GroupLayout latest_layout(const Group& group, const Nodes& nodes, const std::vector<Standing>& all,
                          const GroupLayout& own) {
  const int source = std::ranges::max(nodes.present(), {}, [&](int rank) {
    return std::pair(all[rank].returning == 0, all[rank].layout_serial);
  });
  GroupLayout next = own;
  // The random half tells it from one that some ranks took up in an attempt that failed.
  next.serial = ((own.serial >> 32) + 1) << 32 | random_word() >> 32;
  const std::string bytes =
      agree_on_bytes(group, [&] { return group.rank == source ? serialize(next) : ""; })[source];
  const std::optional<GroupLayout> layout = deserialize<GroupLayout>(bytes);
  if (!layout || !layout->valid_for(group.size)) {
    throw SetupError(
        concat("rank ", source, " sent a malformed layout; run the same version of Ferry on all ranks"));
  }
  return *layout;
}

}  // namespace

void Admission::prepare(const Ticket& ticket, WindowManager& windows, const Settings& settings,
                        Device& device, const FindProviders& find_providers) {
  const Config& config = windows.config();
  const int rank = ticket.invitation.rank;
  const bool other_host = ticket.inviter.host != host_id();
  // Away from the group's only node it will need the network, unless NVLink joins the hosts.
  const bool across =
      windows.node().across() || (other_host && ticket.layout.window_kind != CudaWindow::kFabric);
  const Nodes nodes({std::vector<int>(config.max_ranks), ""}, across ? 1 : kMaxNodeRanks);
  try {
    windows.connect(group_of_one(rank, config.max_ranks),
                    nodes.without(first_ranks(config.max_ranks).reset(rank)));
  } catch (const SetupError& error) {
    throw Error(error.cause());
  }
  if (across) {
    GroupLayout::Transport wanted = ticket.layout.transport;
    if (other_host && wanted.one_host) wanted = {};
    match_transport(wanted, TransportName::parse(config.transport, "transport"), find_providers,
                    capabilities_of(group_of_one(0, 1), device), settings);
  }
  windows.prepare_window();
}

void Admission::run(const Group& group, const RankSet& excluded, bool returning, bool keeps_graphs) {
  if (previous_) undo(group);
  const GroupLayout& own = windows().layout();
  const std::vector<Standing> all = agree(group, [&] {
    return Standing{own.serial, context_.is_new, returning, keeps_graphs && !returning,
                    context_.device->captured()};
  });
  if (std::ranges::all_of(
          all, [&](const Standing& each) { return each.is_new == 0 && each.layout_serial == own.serial; })) {
    return;
  }
  GroupLayout layout = latest_layout(group, own.nodes().without(excluded), all, own);
  Nodes nodes = layout.nodes().without(excluded);
  const Group present = present_in(group, nodes);
  const Cliques cliques = context_.device->find_cliques(present, context_.config.timeout_seconds);

  const Nodes found = follow_cliques(nodes, cliques, std::min(context_.config.ranks_per_node, kMaxNodeRanks));
  const bool fits = fit_cliques(nodes, cliques);
  const bool pinned = std::ranges::any_of(all, &Standing::keeps_graphs);
  if (!fits && pinned) {
    throw SetupError(concat("a new process cannot map the windows of its place's node",
                            cliques.unavailable_reason.empty() ? "" : " (" + cliques.unavailable_reason + ")",
                            ", and captured graphs hold the nodes. Start it on that node's host, or pass "
                            "recapture to include, and capture the graphs again"));
  }
  const bool moves = !fits || (!pinned && found.count() < nodes.count());
  if (moves) nodes = found;
  if (!cliques.unavailable_reason.empty() && present.rank == 0) {
    log(context_.settings, LogLevel::kWarn, context_.rank,
        "some ranks of one host will use the network, because ", cliques.unavailable_reason);
  }

  std::optional<SelectedTransport> transport;
  try {
    if (nodes.count() > 1) transport = find_transport(present, nodes, layout.transport);
  } catch (const SetupError& error) {
    if (nodes.present().back() < present.size) throw;
    throw SetupError(concat(error.what(), ". These numbers count only the ranks that are not excluded"));
  }
  if (!returning) {
    previous_ = Previous{own, std::nullopt, windows().save_connection()};
    if (const SelectedTransport* used = windows().transport()) previous_->transport = *used;
  }
  windows().connect(group, nodes);
  if (moves) layout.set_nodes(nodes);
  // A new process may be the first peer across PCIe. But a graph holds the choice, and a program captures its
  // graphs again only if the nodes change.
  if (moves || std::ranges::none_of(all, &Standing::has_graphs)) {
    layout.pushes = windows().agree_on_pushes(group, nodes);
  }
  const std::scoped_lock lock(context_.windows_mutex);
  windows().arrange(layout, context_.device->captured());
  if (transport) windows().use_transport(group, *transport);
}

/// If some member did open its windows, its layout is the later one, and `run` spreads it again.
void Admission::undo(const Group& group) {
  const std::scoped_lock lock(context_.windows_mutex);
  previous_->restore_connection();
  // Nodes that changed got new windows, on which no call has run.
  windows().arrange(previous_->layout, false);
  if (previous_->transport) windows().use_transport(group, *previous_->transport);
  previous_.reset();
}

SelectedTransport Admission::find_transport(const Group& present, const Nodes& nodes,
                                            GroupLayout::Transport& chosen) {
  const Capabilities here = capabilities_of(present, *context_.device);
  if (!chosen.provider.empty() && (here.one_host || !chosen.one_host)) {
    return keep_transport(present, present_nodes(nodes), chosen, here);
  }
  // This is the group's first need of a network, or of one that leaves the host.
  SelectedTransport transport = NetworkContext::select(
      present, present_nodes(nodes), context_.config, context_.settings, *context_.device,
      TransportName::parse(context_.config.transport, "transport"), context_.find_providers);
  require_reopening(transport, "a new process cannot join");
  chosen = identify(transport, here.one_host);
  return transport;
}

SelectedTransport Admission::keep_transport(const Group& present, const Nodes& nodes,
                                            const GroupLayout::Transport& chosen, const Capabilities& here) {
  const SelectedTransport* own = windows().layout().transport == chosen ? windows().transport() : nullptr;
  Candidate candidate{};
  const std::vector<std::string> interfaces = agree_on_bytes(present, [&]() -> std::string {
    if (own != nullptr) {
      candidate.transport = *own;
      return own->nics[0].name;
    }
    candidate = match_transport(chosen, TransportName::parse(context_.config.transport, "transport"),
                                context_.find_providers, here, context_.settings);
    return "";
  });
  SelectedTransport& transport = candidate.transport;
  // As at set-up, one host without a GPU has no wrong network to find.
  if (here.one_host && here.cuda_device < 0) return transport;

  const auto trial = [&] {
    try_transport(present, nodes, *context_.device, transport, context_.config.timeout_seconds);
  };
  try {
    trial();
  } catch (const SetupError& error) {
    // The members may have had to fall back at set-up, to host memory or to another interface.
    if (own == nullptr && here.cuda_device >= 0 && transport.why_staged.empty()) {
      transport.why_staged = concat("a trial in GPU memory failed (", error.what(), ")");
      log(context_.settings, LogLevel::kWarn, context_.rank, "trying host memory, because ",
          transport.why_staged);
    }
    const auto usual = std::ranges::find_first_of(candidate.allowed, interfaces, {}, &Nic::name);
    if (!chosen.rdma && usual != candidate.allowed.end()) transport.nics = {*usual};
    trial();
  }
  return transport;
}

}  // namespace ferry
