// The calls of libibverbs and libefa that libfabric's efa provider makes, on the simulated device. Preloaded,
// they hide those of the real libraries. The devices are those that `run` has put into sysfs.
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <span>
#include <utility>

#include "nic.hpp"

#undef ibv_query_port
#undef ibv_reg_mr

namespace ferry::efa {
namespace {

using Lock = std::scoped_lock<std::mutex>;

constexpr const char* kDevicesFolder = "/sys/class/infiniband";

std::vector<ibv_device>& devices() {
  static std::vector<ibv_device>& all = *[] {
    const std::set<std::filesystem::path> folders(std::filesystem::directory_iterator(kDevicesFolder), {});
    auto* found = new std::vector<ibv_device>;
    for (const std::filesystem::path& folder : folders) {
      ibv_device& device = found->emplace_back();
      std::snprintf(device.name, sizeof device.name, "%s", folder.filename().c_str());
      std::snprintf(device.ibdev_path, sizeof device.ibdev_path, "%s", folder.c_str());
    }
    return found;
  }();
  return all;
}

/// The PCI device id, from 0xefa0 on, which says what the device can do.
std::uint32_t generation_of(const ibv_context* context) {
  std::uint32_t id = 0;
  std::ifstream(std::filesystem::path(context->device->ibdev_path) / "device/device") >> std::hex >> id;
  return id;
}

std::uint32_t capabilities_of(const ibv_context* context) {
  const std::uint32_t id = generation_of(context);
  return EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RNR_RETRY |
         EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID | (id >= 0xefa1 ? EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE : 0) |
         (id >= 0xefa2 ? EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV : 0);
}

DeviceAddress address_of(const ibv_context* context) {
  return {.process = getpid(), .device = static_cast<std::int32_t>(context->device - devices().data())};
}

/// Returns null, as verbs does after a failure.
std::nullptr_t fail(int error) {
  errno = error;
  return nullptr;
}

/// Copies no more than the caller's version of the struct has room for.
template <class Attributes>
int answer(const Attributes& value, Attributes* out, std::uint32_t bytes) {
  std::memset(out, 0, bytes);
  std::memcpy(out, &value, std::min<size_t>(bytes, sizeof value));
  return 0;
}

// Completion queues.

const Completion& current(ibv_cq_ex* queue) { return reinterpret_cast<CompletionQueue*>(queue)->current; }

const Completion& current(efadv_cq* efa) {
  return reinterpret_cast<CompletionQueue*>(reinterpret_cast<char*>(efa) - offsetof(CompletionQueue, efa))
      ->current;
}

ibv_wc_status verbs_status(Status status) {
  if (status == Status::kOk) return IBV_WC_SUCCESS;
  return status == Status::kReceiverNotReady ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_GENERAL_ERR;
}

int next_completion(ibv_cq_ex* verbs) {
  const Lock lock(Nic::get().mutex);
  auto& queue = *reinterpret_cast<CompletionQueue*>(verbs);
  if (queue.entries->empty()) return ENOENT;
  queue.current = queue.entries->front();
  queue.entries->pop_front();
  verbs->wr_id = queue.current.work_id;
  verbs->status = verbs_status(queue.current.status);
  if ((queue.current.opcode & IBV_WC_RECV) == 0) {
    --Nic::get().queue_pairs.at(queue.current.queue_pair)->sends_out;
  }
  return 0;
}

ibv_cq_ex* create_queue(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  auto* queue = new CompletionQueue{{}, {}, {}, new std::deque<Completion>};
  ibv_cq_ex& verbs = queue->verbs;
  verbs.context = context;
  verbs.cqe = static_cast<int>(attributes->cqe);
  verbs.start_poll = [](ibv_cq_ex* self, ibv_poll_cq_attr*) { return next_completion(self); };
  verbs.next_poll = next_completion;
  verbs.end_poll = [](ibv_cq_ex*) {};
  verbs.read_opcode = [](ibv_cq_ex* self) { return current(self).opcode; };
  verbs.read_vendor_err = [](ibv_cq_ex* self) { return static_cast<std::uint32_t>(current(self).status); };
  verbs.read_byte_len = [](ibv_cq_ex* self) { return current(self).bytes; };
  verbs.read_imm_data = [](ibv_cq_ex* self) { return current(self).immediate; };
  verbs.read_qp_num = [](ibv_cq_ex* self) { return current(self).queue_pair; };
  verbs.read_src_qp = [](ibv_cq_ex* self) { return current(self).source_queue_pair; };
  verbs.read_slid = [](ibv_cq_ex* self) -> std::uint32_t { return current(self).source_handle; };
  verbs.read_wc_flags = [](ibv_cq_ex* self) -> unsigned {
    return current(self).has_immediate ? IBV_WC_WITH_IMM : 0;
  };
  queue->efa.wc_is_unsolicited = [](efadv_cq* self) { return current(self).unsolicited; };
  queue->efa.wc_read_sgid = [](efadv_cq* self, ibv_gid* gid) {
    if (current(self).source_handle != kNoAddressHandle) return -ENOENT;
    std::memcpy(gid, &current(self).source, sizeof *gid);
    return 0;
  };
  return &verbs;
}

// Queue pairs.

QueuePair& pair_of(ibv_qp_ex* verbs) { return *static_cast<QueuePair*>(verbs); }
QueuePair& pair_of(ibv_qp* verbs) { return pair_of(reinterpret_cast<ibv_qp_ex*>(verbs)); }

void begin_request(ibv_qp_ex* verbs, std::uint64_t operation, Header header) {
  QueuePair& pair = pair_of(verbs);
  if ((pair.operations & operation) == 0) pair.batch_error = EINVAL;
  header.from = pair.address;
  header.from_queue_pair = pair.qp_base.qp_num;
  pair.batch.push_back({pair.wr_id, header});
}

void set_pieces(ibv_qp_ex* verbs, size_t count, const ibv_sge* pieces) {
  QueuePair& pair = pair_of(verbs);
  WorkRequest& request = pair.batch.back();
  const bool sends = request.header.kind == Header::Kind::kSend;
  request.pieces.assign(pieces, pieces + count);
  for (const ibv_sge& piece : request.pieces) request.header.bytes += piece.length;
  if (sends ? count > pair.limits.max_send_sge || request.header.bytes > kMaxSendBytes : count != 1) {
    pair.batch_error = EINVAL;
  }
}

void set_inline_bytes(ibv_qp_ex* verbs, size_t count, const ibv_data_buf* pieces) {
  QueuePair& pair = pair_of(verbs);
  WorkRequest& request = pair.batch.back();
  for (const ibv_data_buf& piece : std::span(pieces, count)) {
    const auto* bytes = static_cast<const std::byte*>(piece.addr);
    request.inline_bytes.insert(request.inline_bytes.end(), bytes, bytes + piece.length);
  }
  request.header.bytes = static_cast<std::uint32_t>(request.inline_bytes.size());
  if (request.header.kind != Header::Kind::kSend || request.header.bytes > kMaxInlineBytes) {
    pair.batch_error = EINVAL;
  }
}

int post_batch(ibv_qp_ex* verbs) {
  const Lock lock(Nic::get().mutex);
  QueuePair& pair = pair_of(verbs);
  std::vector<WorkRequest> batch = std::exchange(pair.batch, {});
  if (pair.batch_error != 0) return std::exchange(pair.batch_error, 0);
  if (pair.qp_base.state != IBV_QPS_RTS) return EINVAL;
  if (pair.sends_out + batch.size() > pair.limits.max_send_wr) return ENOMEM;
  pair.sends_out += batch.size();
  for (WorkRequest& request : batch) Nic::get().post(std::move(request));
  return 0;
}

void add_operations(ibv_qp_ex& verbs) {
  using Kind = Header::Kind;
  verbs.wr_start = [](ibv_qp_ex*) {};
  verbs.wr_complete = post_batch;
  verbs.wr_abort = [](ibv_qp_ex* self) { pair_of(self).batch.clear(); };
  verbs.wr_send = [](ibv_qp_ex* self) { begin_request(self, IBV_QP_EX_WITH_SEND, {}); };
  verbs.wr_send_imm = [](ibv_qp_ex* self, __be32 data) {
    begin_request(self, IBV_QP_EX_WITH_SEND_WITH_IMM, {.has_immediate = true, .immediate = data});
  };
  verbs.wr_rdma_read = [](ibv_qp_ex* self, std::uint32_t key, std::uint64_t address) {
    begin_request(self, IBV_QP_EX_WITH_RDMA_READ,
                  {.kind = Kind::kRead, .remote_key = key, .remote_address = address});
  };
  verbs.wr_rdma_write = [](ibv_qp_ex* self, std::uint32_t key, std::uint64_t address) {
    begin_request(self, IBV_QP_EX_WITH_RDMA_WRITE,
                  {.kind = Kind::kWrite, .remote_key = key, .remote_address = address});
  };
  verbs.wr_rdma_write_imm = [](ibv_qp_ex* self, std::uint32_t key, std::uint64_t address, __be32 data) {
    begin_request(self, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
                  {.kind = Kind::kWrite,
                   .has_immediate = true,
                   .immediate = data,
                   .remote_key = key,
                   .remote_address = address});
  };
  verbs.wr_set_sge_list = set_pieces;
  verbs.wr_set_sge = [](ibv_qp_ex* self, std::uint32_t key, std::uint64_t address, std::uint32_t bytes) {
    const ibv_sge piece{address, bytes, key};
    set_pieces(self, 1, &piece);
  };
  verbs.wr_set_inline_data_list = set_inline_bytes;
  verbs.wr_set_ud_addr = [](ibv_qp_ex* self, ibv_ah* handle, std::uint32_t number, std::uint32_t key) {
    Header& header = pair_of(self).batch.back().header;
    header.to = reinterpret_cast<AddressHandle*>(handle)->peer;
    header.to_queue_pair = number;
    header.queue_key = key;
  };
}

int post_receives(ibv_qp* verbs, ibv_recv_wr* request, ibv_recv_wr** refused) {
  const Lock lock(Nic::get().mutex);
  QueuePair& pair = pair_of(verbs);
  for (; request != nullptr; request = request->next) {
    if (pair.receives.size() >= pair.limits.max_recv_wr) {
      *refused = request;
      return ENOMEM;
    }
    pair.receives.push_back({request->wr_id, {request->sg_list, request->sg_list + request->num_sge}});
  }
  return 0;
}

int describe_port(ibv_context* /*context*/, std::uint8_t /*port*/, ibv_port_attr* out, size_t bytes) {
  ibv_port_attr port{};
  port.state = IBV_PORT_ACTIVE;
  port.max_mtu = port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = 1;
  port.max_msg_sz = kMaxSendBytes;
  port.active_width = 2;   // Four lanes
  port.active_speed = 32;  // of 25 Gbit/s.
  return answer(port, out, static_cast<std::uint32_t>(bytes));
}

}  // namespace
}  // namespace ferry::efa

using namespace ferry::efa;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  auto** list = new ibv_device* [devices().size() + 1] {};
  std::ranges::transform(devices(), list, [](ibv_device& device) { return &device; });
  if (count != nullptr) *count = static_cast<int>(devices().size());
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }
const char* ibv_get_device_name(ibv_device* device) { return device->name; }
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

ibv_context* ibv_open_device(ibv_device* device) {
  auto* extended = new verbs_context{};
  extended->sz = sizeof *extended;
  extended->query_port = describe_port;
  extended->create_cq_ex = create_queue;
  ibv_context& context = extended->context;
  context.device = device;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;  // NOLINT(performance-no-int-to-ptr)
  context.ops.post_recv = post_receives;
  return &context;
}

int ibv_close_device(ibv_context* context) {
  delete verbs_get_ctx(context);
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device) {
  *device = {};
  device->vendor_id = 0x1d0f;
  device->vendor_part_id = generation_of(context);
  device->max_mr_size = std::uint64_t{1} << 36;
  device->max_qp = device->max_pd = 256;
  device->max_cq = 512;
  device->max_cqe = 1 << 20;
  device->max_mr = device->max_ah = 1 << 18;
  device->max_qp_wr = kSendQueueDepth;
  device->max_sge = 2;
  device->max_sge_rd = 1;
  device->phys_port_cnt = 1;
  return 0;
}

int efadv_query_device(ibv_context* context, efadv_device_attr* out, std::uint32_t bytes) {
  efadv_device_attr device{};
  device.max_sq_wr = kSendQueueDepth;
  device.max_rq_wr = kReceiveQueueDepth;
  device.max_sq_sge = 2;
  device.max_rq_sge = 3;
  device.inline_buf_size = kMaxInlineBytes;
  device.device_caps = capabilities_of(context);
  device.max_rdma_size = 1 << 30;
  return answer(device, out, bytes);
}

int ibv_query_gid(ibv_context* context, std::uint8_t /*port*/, int /*index*/, ibv_gid* gid) {
  const DeviceAddress address = address_of(context);
  static_assert(sizeof address == sizeof *gid);
  std::memcpy(gid, &address, sizeof address);
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }

int ibv_dealloc_pd(ibv_pd* domain) {
  const Lock lock(Nic::get().mutex);
  if (std::ranges::any_of(Nic::get().regions,
                          [&](const auto& entry) { return entry.second->verbs.pd == domain; })) {
    return EBUSY;
  }
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t bytes, std::uint64_t /*iova*/,
                         unsigned access) {
  const bool can_write = (capabilities_of(domain->context) & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) != 0;
  if ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && (!can_write || (access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
    return fail(EOPNOTSUPP);
  }
  const Lock lock(Nic::get().mutex);
  static std::uint32_t last_key = 0;
  const std::uint32_t key = ++last_key;
  auto* region = new MemoryRegion{{domain->context, domain, address, bytes, key, key, key}, access};
  Nic::get().regions[key] = region;
  return &region->verbs;
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, size_t bytes, int access) {
  return ibv_reg_mr_iova2(domain, address, bytes, 0, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* /*domain*/, std::uint64_t /*offset*/, size_t /*bytes*/,
                          std::uint64_t /*iova*/, int /*descriptor*/, int /*access*/) {
  return fail(EOPNOTSUPP);
}

int ibv_dereg_mr(ibv_mr* region) {
  const Lock lock(Nic::get().mutex);
  delete Nic::get().regions.extract(region->lkey).mapped();
  return 0;
}

int efadv_query_mr(ibv_mr* /*region*/, efadv_mr_attr* out, std::uint32_t bytes) {
  return answer({}, out, bytes);
}

/// A device has one number for each peer, however many handles there are.
ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* attributes) {
  const Lock lock(Nic::get().mutex);
  static std::vector<DeviceAddress>& numbered = *new std::vector<DeviceAddress>;
  const auto peer = std::bit_cast<DeviceAddress>(attributes->grh.dgid);
  const auto number = static_cast<std::uint16_t>(std::ranges::find(numbered, peer) - numbered.begin());
  if (number == numbered.size()) numbered.push_back(peer);
  auto* handle = new AddressHandle{{domain->context, domain, number}, peer, number};
  Nic::get().handles.insert(handle);
  return &handle->verbs;
}

int ibv_destroy_ah(ibv_ah* verbs) {
  const Lock lock(Nic::get().mutex);
  delete Nic::get().handles.extract(reinterpret_cast<AddressHandle*>(verbs)).value();
  return 0;
}

int efadv_query_ah(ibv_ah* verbs, efadv_ah_attr* out, std::uint32_t bytes) {
  return answer({0, reinterpret_cast<AddressHandle*>(verbs)->number, {}}, out, bytes);
}

ibv_cq_ex* efadv_create_cq(ibv_context* context, ibv_cq_init_attr_ex* attributes, efadv_cq_init_attr* /*efa*/,
                           std::uint32_t /*bytes*/) {
  return create_queue(context, attributes);
}

efadv_cq* efadv_cq_from_ibv_cq_ex(ibv_cq_ex* queue) {
  return &reinterpret_cast<CompletionQueue*>(queue)->efa;
}

int ibv_destroy_cq(ibv_cq* verbs) {
  const Lock lock(Nic::get().mutex);
  for (const auto& [number, pair] : Nic::get().queue_pairs) {
    if (pair->qp_base.send_cq == verbs || pair->qp_base.recv_cq == verbs) return EBUSY;
  }
  auto* queue = reinterpret_cast<CompletionQueue*>(verbs);
  delete queue->entries;
  delete queue;
  return 0;
}

// With these two, libfabric would read and write the device's own queues. Without them it goes through verbs.
int efadv_query_cq(ibv_cq* /*queue*/, efadv_cq_attr* /*out*/, std::uint32_t /*bytes*/) { return EOPNOTSUPP; }
int efadv_query_qp_wqs(ibv_qp* /*pair*/, efadv_wq_attr* /*sends*/, efadv_wq_attr* /*receives*/,
                       std::uint32_t /*bytes*/) {
  return EOPNOTSUPP;
}

ibv_qp* efadv_create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* attributes, efadv_qp_init_attr* efa,
                           std::uint32_t /*bytes*/) {
  const std::uint32_t capabilities = capabilities_of(context);
  const bool writes = (attributes->send_ops_flags & IBV_QP_EX_WITH_RDMA_WRITE) != 0;
  const bool unsolicited = (efa->flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV) != 0;
  if ((writes && (capabilities & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) == 0) ||
      (unsolicited && (capabilities & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV) == 0)) {
    return fail(EOPNOTSUPP);
  }
  // A device completes every request, and so refuses a queue pair that does not ask for that.
  if (attributes->sq_sig_all == 0 || attributes->cap.max_send_wr > kSendQueueDepth ||
      attributes->cap.max_recv_wr > kReceiveQueueDepth) {
    return fail(EINVAL);
  }
  auto* pair = new QueuePair{};
  pair->qp_base.context = context;
  pair->qp_base.pd = attributes->pd;
  pair->qp_base.send_cq = attributes->send_cq;
  pair->qp_base.recv_cq = attributes->recv_cq;
  pair->qp_base.qp_context = attributes->qp_context;
  pair->address = address_of(context);
  pair->limits = attributes->cap;
  pair->operations = attributes->send_ops_flags;
  pair->takes_unsolicited = unsolicited;
  add_operations(*pair);
  const Lock lock(Nic::get().mutex);
  Nic::get().add(pair);
  return &pair->qp_base;
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* pair) { return &pair_of(pair); }
int ibv_query_qp_data_in_order(ibv_qp* /*pair*/, ibv_wr_opcode /*operation*/, std::uint32_t /*flags*/) {
  return 0;
}

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* attributes, int mask) {
  const Lock lock(Nic::get().mutex);
  if ((mask & IBV_QP_STATE) != 0) pair->state = attributes->qp_state;
  if ((mask & IBV_QP_QKEY) != 0) pair_of(pair).queue_key = attributes->qkey;
  if ((mask & IBV_QP_RNR_RETRY) != 0) pair_of(pair).rnr_retries = attributes->rnr_retry;
  return 0;
}

int ibv_destroy_qp(ibv_qp* pair) {
  const Lock lock(Nic::get().mutex);
  Nic::get().remove(&pair_of(pair));
  delete &pair_of(pair);
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
