// A wrapper of a NIXL agent with one back end and one region. It has no thread, and listens for no metadata.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "net/plugins/nixl/library.hpp"

namespace ferry::nixl {

/// A range of bytes in the address space of this agent or of a peer.
struct Range {
  std::uint64_t start = 0;
  std::int64_t bytes = 0;
  std::int64_t cuda_device = -1;

  bool holds(std::int64_t offset, std::int64_t length) const {
    return length > 0 && offset >= 0 && offset <= bytes - length;
  }
  Range part(std::int64_t offset, std::int64_t length) const { return {start + offset, length, cuda_device}; }
};

using Params = std::map<std::string, std::string>;

class Agent {
 public:
  Agent();

  std::vector<std::string> backends() const;
  /// Returns the kinds of memory that `backend` moves, or none if it cannot be loaded.
  std::vector<Memory> memories(const std::string& backend) const;

  /// `variables` are in the environment while the back end starts.
  void start(const std::string& backend, const Params& params, const Params& variables);
  void register_region(const Range& region);
  std::string metadata() const;
  /// Returns the peer's name.
  std::string load_peer(std::string_view metadata);

  /// Returns a write that is not posted yet, or null if NIXL refuses it. The peer gets `notification` once
  /// the whole write has arrived.
  RawRequest* prepare(const Range& from, const std::string& peer, const Range& to,
                      std::string_view notification);
  Status post(RawRequest* request) { return nixl_.post_xfer_req(agent_.get(), request, nullptr); }
  Status status(RawRequest* request) { return nixl_.get_xfer_status(agent_.get(), request); }
  void release(RawRequest* request);

  /// Sends a notification alone. NIXL does not report when it has arrived.
  bool notify(const std::string& peer, std::string_view notification);
  /// Makes progress. False means that the back end saw an error, which may concern any one peer.
  bool receive(const std::function<void(const char* peer, std::string_view notification)>& take);

 private:
  template <class Raw>
  using Owned = std::unique_ptr<Raw, Status (*)(Raw*)>;

  const Library& nixl_;
  Owned<RawAgent> agent_;
  Owned<RawOptions> options_;
  Owned<RawNotifications> notifications_;
};

}  // namespace ferry::nixl
