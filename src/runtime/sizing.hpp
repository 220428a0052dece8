// Checks a call's sizes before anything is queued, and fits its lists and rows into a slot and into messages.
#pragma once

#include <initializer_list>
#include <optional>

#include "bootstrap/nodes.hpp"
#include "common/calls.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

/// Offsets within a row are 32-bit in the kernels.
inline constexpr int64_t kMaxRowBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxMessageBytes = int64_t{1} << 30;

/// These two reject an output that shares memory with another argument of the call, which may be null.
void check_apart(const void* out, int64_t out_bytes, const char* name, const void* other, int64_t bytes);
void check_apart(const void* out, int64_t out_bytes, const char* name, const Rows& rows);

bool all_aligned(int64_t unit, std::initializer_list<const void*> pointers,
                 std::initializer_list<int64_t> sizes);
/// Returns the matrix as a field without an output. `name` is the argument's, for errors.
Field check_rows(const char* name, const Rows& rows);
Shape check_shape(const Routing& routing, int ranks, Layout layout);
Shape check_routing(const DispatchArgs& args, const Node& node);
void check_pointer(const char* name, const void* pointer, int64_t elements, int64_t alignment);

// These size a call for the largest node, so that all ranks reject it or none does.

/// Sets the lists, the ring, the records and the message.
void fit_dispatch(const Node& node, DispatchCall& call);
bool makes_packet(const Node& node, const DispatchCall& call);
/// Sets the ring, the message, and the most tokens of a low-latency call.
void fit_combine(const Node& node, bool rank_partials, bool split, CombineCall& call);
/// After `fit_combine`: whether no routing of so many tokens a rank makes the call fall back.
bool stays_low_latency(const Node& node, bool rank_partials, const CombineCall& call, int64_t max_tokens);
/// The tokens of one round of a combine across nodes. The ring's depth must be final.
int32_t slice_tokens(const Node& node, const CombineCall& call);

int64_t min_message_bytes(const Sizing& sizing);
/// `push` says whether any node of the group pushes its packets.
LowLatencySizes low_latency_sizes(const Config& config, const Nodes& nodes, bool push);
/// A window's layout, without its parts for the network.
WindowLayout layout_for(const Config& config, const LowLatencySizes& sizes, bool send_buffer = false);

}  // namespace ferry
