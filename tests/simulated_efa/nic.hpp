// A simulated EFA device, for libfabric's real provider to run on. verbs.cpp gives it the interface of
// libibverbs and libefa.
//
// One thread of each process stands for its NICs. It sends packets over a Unix socket, in a random order
// among the work requests and within each. It checks keys, access flags and bounds, answers "receiver not
// ready" (RNR) where no receive is posted, and ends the process when a completion queue overruns.
#pragma once

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <vector>

namespace ferry::efa {

/// The queues are far shorter than a real device's, so that they fill.
inline constexpr std::uint32_t kSendQueueDepth = 64;
inline constexpr std::uint32_t kReceiveQueueDepth = 768;
inline constexpr std::uint32_t kMaxSendBytes = 8928;
inline constexpr std::uint32_t kMaxInlineBytes = 32;
inline constexpr std::uint16_t kNoAddressHandle = 0xffff;

/// The device's own codes, which libfabric reads as the vendor's error.
enum class Status : std::uint32_t {
  kOk = 0,
  kBadLocalKey = 5,
  kBadLength = 6,
  kBadRemoteAddress = 7,
  kBadRemoteQueuePair = 9,
  kReceiverNotReady = 10,
  kBadRemoteLength = 11,
  kUnresponsive = 13,
  kUnknownPeer = 14,
};

/// The GID of a device. Each process counts as a host of its own.
struct DeviceAddress {
  std::uint64_t prefix = 0x80fe;
  std::int32_t process = 0;
  std::int32_t device = 0;

  bool operator==(const DeviceAddress&) const = default;
};

struct Completion {
  std::uint64_t work_id = 0;
  Status status = Status::kOk;
  ibv_wc_opcode opcode = IBV_WC_SEND;
  std::uint32_t queue_pair = 0;
  std::uint32_t bytes = 0;
  bool has_immediate = false;
  std::uint32_t immediate = 0;
  bool unsolicited = false;
  DeviceAddress source{};
  std::uint32_t source_queue_pair = 0;
  std::uint16_t source_handle = kNoAddressHandle;
};

// Each of these starts with the struct that the verbs interface hands out.

struct CompletionQueue {
  ibv_cq_ex verbs;
  efadv_cq efa;
  Completion current;  ///< The one that the caller is reading.
  std::deque<Completion>* entries;
};

struct AddressHandle {
  ibv_ah verbs;
  DeviceAddress peer;
  std::uint16_t number;
};

struct MemoryRegion {
  ibv_mr verbs;
  unsigned access;
};

/// The head of a packet. A work request is described by the same fields.
struct Header {
  enum class Kind : std::uint8_t { kSend, kWrite, kRead, kReadData, kAnswer };

  Kind kind = Kind::kSend;
  bool last = false;  ///< The receiver answers a request's last packet.
  bool has_immediate = false;
  Status status = Status::kOk;
  std::uint64_t request = 0;
  DeviceAddress from{};
  DeviceAddress to{};
  std::uint32_t from_queue_pair = 0;
  std::uint32_t to_queue_pair = 0;
  std::uint32_t queue_key = 0;
  std::uint32_t immediate = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t remote_address = 0;
  std::uint32_t bytes = 0;   ///< Of the whole request.
  std::uint32_t offset = 0;  ///< Of this packet's bytes in it.
};

struct WorkRequest {
  std::uint64_t work_id = 0;
  Header header{};
  std::vector<ibv_sge> pieces{};
  std::vector<std::byte> inline_bytes{};
  std::vector<std::uint32_t> unsent{};  ///< The offsets of its packets.
  int refusals = 0;
};

struct Receive {
  std::uint64_t work_id;
  std::vector<ibv_sge> pieces;
};

struct QueuePair : ibv_qp_ex {
  DeviceAddress address{};
  ibv_qp_cap limits{};
  std::uint64_t operations = 0;  ///< The `IBV_QP_EX_WITH` flags that it was created with.
  bool takes_unsolicited = false;
  std::uint32_t queue_key = 0;
  int rnr_retries = 7;          ///< 7 stands for no limit.
  std::uint32_t sends_out = 0;  ///< A request holds its slot until its completion has been polled.
  std::deque<Receive> receives;
  std::vector<WorkRequest> batch;  ///< Between `ibv_wr_start` and `ibv_wr_complete`.
  int batch_error = 0;
};

[[noreturn]] void die(const char* reason);

/// All devices of this process. Hold `mutex` for every member.
class Nic {
 public:
  static Nic& get();

  void add(QueuePair* queue_pair);
  /// Drops its requests too.
  void remove(const QueuePair* queue_pair);
  void post(WorkRequest request);

  std::mutex mutex;
  std::map<std::uint32_t, QueuePair*> queue_pairs;
  std::map<std::uint32_t, MemoryRegion*> regions;  ///< By key.
  std::set<AddressHandle*> handles;

 private:
  struct Packet {
    Header header;
    std::vector<std::byte> bytes;
  };

  void run();
  bool receive_packet();
  bool send_packets();
  bool send_next_packet(std::uint64_t id);
  int transmit(const Packet& packet) const;
  Status serve(const Packet& packet);
  Status deliver(QueuePair& target, const Packet& packet, std::uint16_t source_handle);
  void on_answer(const Header& answer);
  void complete(std::uint64_t id, Status status);
  /// Returns null unless the key is the domain's, covers the range and allows `access`.
  std::byte* find(const ibv_pd* domain, std::uint32_t key, std::uint64_t address, std::uint64_t bytes,
                  unsigned access) const;
  /// Copies between `bytes` and the pieces, from `offset` in them on. Returns false for a bad key.
  bool copy(const ibv_pd* domain, const std::vector<ibv_sge>& pieces, std::uint32_t offset,
            std::vector<std::byte>& bytes, bool into_pieces) const;
  void split_into_packets(WorkRequest& request);

  int socket_ = -1;
  int wake_ = -1;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): any order must work.
  std::uint32_t next_queue_pair_ = 0;
  std::uint64_t next_request_ = 0;
  std::map<std::uint64_t, WorkRequest> requests_;
  std::list<Packet> replies_;
};

}  // namespace ferry::efa
