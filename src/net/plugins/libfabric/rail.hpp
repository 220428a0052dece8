// The `Rail` that writes through any libfabric provider.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_rma.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "net/plugins/libfabric/descriptor_budget.hpp"
#include "net/plugins/libfabric/endpoint.hpp"
#include "net/plugins/libfabric/nic_selection.hpp"
#include "net/plugins/libfabric/shm_peers.hpp"

namespace ferry::libfabric {

/// The most that any provider was seen to open for an endpoint without peers.
inline constexpr int kEndpointDescriptors = 12;

struct Context {
  fi_context2 scratch{};  ///< The provider owns this while the operation lasts.
  std::uint32_t cookie = 0;
  int peer = 0;
  bool in_use = false;
};

/// libfabric holds a context during each operation, and returns it in the completion.
class Contexts {
 public:
  explicit Contexts(int count) : all_(count) {
    for (Context& context : all_) free_.push_back(&context);
  }

  /// Returns the context for the next operation, or null if all are in use.
  Context* next() const { return free_.empty() ? nullptr : free_.back(); }

  /// Call it once libfabric has accepted `next()`.
  void acquire() {
    free_.back()->in_use = true;
    free_.pop_back();
  }

  /// Returns null unless `pointer` is a context in use, because arrivals and errors may carry any value as
  /// their context.
  const Context* release(const void* pointer) {
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(all_.data());
    const std::size_t index = offset / sizeof(Context);
    if (offset % sizeof(Context) != 0 || index >= all_.size() || !all_[index].in_use) return nullptr;
    all_[index].in_use = false;
    free_.push_back(&all_[index]);
    return &all_[index];
  }

 private:
  std::vector<Context> all_;
  std::vector<Context*> free_;
};

struct Peer {
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  std::uint64_t key = 0;
  std::uint64_t base = 0;
  std::int64_t bytes = 0;
  ShmLock* shm_lock = nullptr;
  bool reached = false;
};

inline bool within(std::int64_t offset, std::int64_t bytes, std::int64_t region_bytes) {
  return offset >= 0 && offset <= region_bytes - bytes;
}

class FabricRail final : public Rail {
 public:
  FabricRail(const fi_info& info, Medium medium, const Region& region, int max_arrivals)
      : medium_(medium), region_(region) {
    descriptors_.add(kEndpointDescriptors);
    if (medium == Medium::kSharedMemory) shm_ = std::make_unique<ShmPeers>();
    endpoint_ = std::make_shared<Endpoint>(info, region, max_arrivals, shm_ ? shm_->endpoint_name() : "");
    if (shm_) shm_->publish(endpoint_);
    writes_ = Contexts(endpoint_->max_in_flight());
    receives_ = Contexts(endpoint_->receives());
    post_receives();
  }

  std::string address() const override { return encode(endpoint_->address()); }
  std::int64_t max_write_bytes() const override { return endpoint_->max_write_bytes(); }
  int max_in_flight() const override { return endpoint_->max_in_flight(); }
  std::string last_failure() const override { return last_failure_; }

  int connect(const std::string& text) override {
    if (const auto known = numbers_.find(text); known != numbers_.end()) return known->second;
    Address address = decode(text, endpoint_->address());
    if (medium_ == Medium::kSockets) descriptors_.add(1);
    ShmLock* shm_lock = shm_ ? shm_->add(address) : nullptr;
    peers_.push_back({endpoint_->insert(address), address.key, address.base, address.bytes, shm_lock});
    return numbers_[text] = static_cast<int>(peers_.size()) - 1;
  }

  /// The shm provider completes a rail's writes in order, whatever their peers. So one that this rail never
  /// answered would hold up all that its writer sends to others.
  ~FabricRail() override {
    if (!shm_) return;
    shm_->shm_lock()->closed.test_and_set();
    // A writer that was killed may hold the lock for ever.
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
    for (; std::chrono::steady_clock::now() < end; std::this_thread::yield()) {
      const TryLock locked(shm_->shm_lock());
      std::array<fi_cq_data_entry, 64> entries;
      if (locked && fi_cq_read(endpoint_->completions(), entries.data(), entries.size()) <= 0) return;
    }
  }

  bool write(const Write& write) override {
    if (write.peer < 0 || std::cmp_greater_equal(write.peer, peers_.size())) {
      return refuse(write, "it is not connected");
    }
    const Peer& peer = peers_[write.peer];
    // One write out of bounds would make verbs and tcp drop the connection, and all writes on it.
    if (write.bytes <= 0 || write.bytes > max_write_bytes() ||
        !within(write.from, write.bytes, region_.bytes) || !within(write.to, write.bytes, peer.bytes)) {
      return refuse(write, concat(write.bytes, " bytes from offset ", write.from, " to ", write.to,
                                  " are out of bounds"));
    }
    const TryLock locked(peer.shm_lock);
    if (peer.shm_lock != nullptr && peer.shm_lock->closed.test()) return refuse(write, "it has closed");
    Context* context = writes_.next();
    if (context == nullptr || !locked) return false;

    context->cookie = write.cookie;
    context->peer = write.peer;
    const iovec source{region_.base + write.from, static_cast<std::size_t>(write.bytes)};
    const fi_rma_iov target{peer.base + write.to, source.iov_len, peer.key};
    void* descriptor = endpoint_->region_descriptor();
    const fi_msg_rma message{&source, &descriptor, 1, peer.index, &target, 1, context, write.tag};
    const ssize_t result =
        fi_writemsg(endpoint_->get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA);
    if (result == -FI_EAGAIN) return false;
    if (result != 0) return refuse(write, error_text(result));
    writes_.acquire();
    return true;
  }

  std::size_t poll(std::span<Event> events) override {
    std::size_t count = 0;
    for (; count < events.size() && !refused_.empty(); refused_.pop_back()) {
      events[count++] = {Event::Kind::kFailed, refused_.back()};
    }
    if (count == events.size()) return count;
    const TryLock locked(shm_ ? shm_->shm_lock() : nullptr);
    if (!locked) return count;

    std::array<fi_cq_data_entry, 64> entries;
    const ssize_t read =
        fi_cq_read(endpoint_->completions(), entries.data(), std::min(entries.size(), events.size() - count));
    if (read == -FI_EAVAIL) {
      count += read_error(events[count]) ? 1 : 0;
    } else if (read != -FI_EAGAIN) {
      check(read, "fi_cq_read");
      for (ssize_t i = 0; i < read; ++i) count += translate(entries[i], events[count]) ? 1 : 0;
    }
    while (const auto cause = endpoint_->take_provider_error()) {
      last_failure_ = "libfabric lost a peer: " + *cause;
    }
    post_receives();
    return count;
  }

 private:
  void note_failure(int peer, const std::string& cause) {
    last_failure_ = concat("a write to the rail's peer ", peer, " failed: ", cause);
  }

  bool refuse(const Write& write, const std::string& cause) {
    note_failure(write.peer, cause);
    refused_.push_back(write.cookie);
    return true;
  }

  bool translate(const fi_cq_data_entry& entry, Event& event) {
    // Some providers repeat FI_REMOTE_CQ_DATA in the writer's own completion, so the context decides.
    if (const Context* write =
            (entry.flags & FI_REMOTE_WRITE) != 0 ? nullptr : writes_.release(entry.op_context)) {
      if (!std::exchange(peers_[write->peer].reached, true) && shm_) {
        shm_->note_mapped(peers_[write->peer].shm_lock);
      }
      event = {Event::Kind::kDelivered, write->cookie};
      return true;
    }
    receives_.release(entry.op_context);
    event = {Event::Kind::kArrived, static_cast<std::uint32_t>(entry.data)};
    return (entry.flags & FI_REMOTE_CQ_DATA) != 0;
  }

  bool read_error(Event& event) {
    fi_cq_err_entry error{};
    const ssize_t read = fi_cq_readerr(endpoint_->completions(), &error, 0);
    if (read == -FI_EAGAIN) return false;
    check(read, "fi_cq_readerr");
    if (error.err == FI_EOVERRUN) {
      check(-FI_EOVERRUN, "fi_cq_read", "more tags waited than the rail was opened for");
    }

    std::string cause = error_text(error.err);
    if (error.prov_errno != 0) {
      std::array<char, 256> text{};
      const char* detail = fi_cq_strerror(endpoint_->completions(), error.prov_errno, error.err_data,
                                          text.data(), text.size());
      if (detail != nullptr && cause != detail) cause += concat(" (", detail, ")");
    }
    if (const Context* write = writes_.release(error.op_context)) {
      note_failure(write->peer, cause);
      event = {Event::Kind::kFailed, write->cookie};
      return true;
    }
    // A peer's write broke off, or its connection closed. The other peers are not affected.
    receives_.release(error.op_context);
    last_failure_ = concat("a peer's write to this rail failed: ", cause);
    return false;
  }

  /// The receives hold no bytes. Under FI_RX_CQ_DATA each arriving tag merely consumes one.
  void post_receives() {
    while (Context* context = receives_.next()) {
      const ssize_t result =
          fi_recv(endpoint_->get(), region_.base, 0, endpoint_->region_descriptor(), FI_ADDR_UNSPEC, context);
      if (result == -FI_EAGAIN) return;
      check(result, "fi_recv");
      receives_.acquire();
    }
  }

  Medium medium_;
  Region region_;
  DescriptorBudget descriptors_;
  Contexts writes_{0};
  Contexts receives_{0};
  std::unique_ptr<ShmPeers> shm_;
  std::shared_ptr<Endpoint> endpoint_;  // It comes after all that it may use while it closes.
  std::vector<Peer> peers_;
  std::map<std::string, int> numbers_;
  std::vector<std::uint32_t> refused_;
  std::string last_failure_;
};

}  // namespace ferry::libfabric
