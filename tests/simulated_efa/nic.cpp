#include "nic.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <thread>

namespace ferry::efa {
namespace {

using Kind = Header::Kind;

constexpr std::uint32_t kPacketBytes = 64 << 10;

sockaddr_un socket_of(int process) {
  sockaddr_un address{AF_UNIX, {}};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "simulated-efa-%d", process);
  return address;
}

void push(ibv_cq* queue, const Completion& completion) {
  std::deque<Completion>& entries = *reinterpret_cast<CompletionQueue*>(queue)->entries;
  if (std::ssize(entries) >= queue->cqe) die("a completion queue has overrun");
  entries.push_back(completion);
}

Header reply_to(const Header& request, Kind kind) {
  Header reply = request;
  reply.kind = kind;
  std::swap(reply.from, reply.to);
  return reply;
}

}  // namespace

void die(const char* reason) {
  std::fprintf(stderr, "simulated EFA: %s\n", reason);
  std::abort();
}

Nic& Nic::get() {
  // It is never destroyed, because its thread outlives `main`.
  static Nic& nic = *new Nic;
  return nic;
}

void Nic::add(QueuePair* queue_pair) {
  if (socket_ < 0) {
    socket_ = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    wake_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    const sockaddr_un own = socket_of(getpid());
    if (bind(socket_, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0) die("it has no socket");
    std::thread(&Nic::run, this).detach();
  }
  // libfabric finds a queue pair in a table of `max_qp` entries, so the numbers are used again.
  constexpr std::uint32_t kNumbers = 256;
  if (queue_pairs.size() == kNumbers) die("it has run out of queue pairs");
  while (queue_pairs.contains(next_queue_pair_ % kNumbers)) ++next_queue_pair_;
  queue_pair->qp_base.qp_num = next_queue_pair_++ % kNumbers;
  queue_pairs[queue_pair->qp_base.qp_num] = queue_pair;
}

void Nic::remove(const QueuePair* queue_pair) {
  const std::uint32_t number = queue_pair->qp_base.qp_num;
  std::erase_if(requests_, [&](const auto& entry) { return entry.second.header.from_queue_pair == number; });
  for (ibv_cq* queue : {queue_pair->qp_base.send_cq, queue_pair->qp_base.recv_cq}) {
    std::erase_if(*reinterpret_cast<CompletionQueue*>(queue)->entries,
                  [&](const Completion& completion) { return completion.queue_pair == number; });
  }
  queue_pairs.erase(number);
}

void Nic::post(WorkRequest request) {
  request.header.request = next_request_++;
  split_into_packets(request);
  requests_[request.header.request] = std::move(request);
  eventfd_write(wake_, 1);
}

void Nic::split_into_packets(WorkRequest& request) {
  request.unsent = {0};
  if (request.header.kind != Kind::kWrite) return;
  for (std::uint32_t at = kPacketBytes; at < request.header.bytes; at += kPacketBytes) {
    request.unsent.push_back(at);
  }
  std::ranges::shuffle(request.unsent, random_);
}

void Nic::run() {
  for (;;) {
    bool worked = false;
    bool blocked = false;
    {
      const std::scoped_lock lock(mutex);
      for (int i = 0; i < 16 && receive_packet(); ++i) worked = true;
      worked = send_packets() || worked;
      blocked = !replies_.empty() || std::ranges::any_of(requests_, [](const auto& entry) {
        return !entry.second.unsent.empty();
      });
    }
    std::array<pollfd, 2> sources{{{socket_, POLLIN, 0}, {wake_, POLLIN, 0}}};
    if (worked) std::this_thread::yield();
    if (!worked) poll(sources.data(), sources.size(), blocked ? 1 : -1);
    eventfd_t ignored = 0;
    eventfd_read(wake_, &ignored);
  }
}

int Nic::transmit(const Packet& packet) const {
  sockaddr_un peer = socket_of(packet.header.to.process);
  std::array<iovec, 2> parts{{{const_cast<Header*>(&packet.header), sizeof(Header)},
                              {const_cast<std::byte*>(packet.bytes.data()), packet.bytes.size()}}};
  const msghdr message{&peer, sizeof peer, parts.data(), parts.size(), nullptr, 0, 0};
  return sendmsg(socket_, &message, MSG_NOSIGNAL) < 0 ? errno : 0;
}

bool Nic::send_packets() {
  bool any = false;
  // The replies to one peer keep their order, because a read's answer must follow its data.
  std::set<int> full;
  std::erase_if(replies_, [&](const Packet& packet) {
    const int peer = packet.header.to.process;
    if (full.contains(peer) || transmit(packet) == EAGAIN) {
      full.insert(peer);
      return false;
    }
    any = true;
    return true;
  });
  std::vector<std::uint64_t> ready;
  for (const auto& [id, request] : requests_) {
    if (!request.unsent.empty()) ready.push_back(id);
  }
  std::ranges::shuffle(ready, random_);
  ready.resize(std::min<size_t>(ready.size(), 8));
  for (const std::uint64_t id : ready) any = send_next_packet(id) || any;
  return any;
}

/// The source is read only now, so a buffer that is reused before its completion sends wrong bytes.
bool Nic::send_next_packet(std::uint64_t id) {
  WorkRequest& request = requests_.at(id);
  Packet packet{request.header, request.inline_bytes};
  packet.header.offset = request.unsent.back();
  packet.header.last = request.unsent.size() == 1;
  if (request.header.kind != Kind::kRead && !request.pieces.empty()) {
    packet.bytes.resize(std::min(kPacketBytes, request.header.bytes - packet.header.offset));
    const ibv_pd* domain = queue_pairs.at(request.header.from_queue_pair)->qp_base.pd;
    if (!copy(domain, request.pieces, packet.header.offset, packet.bytes, false)) {
      complete(id, Status::kBadLocalKey);
      return true;
    }
  }
  const int error = transmit(packet);
  if (error == EAGAIN) return false;
  request.unsent.pop_back();
  if (error != 0) complete(id, Status::kUnresponsive);
  return true;
}

bool Nic::receive_packet() {
  static std::array<std::byte, kPacketBytes> buffer;
  Packet packet;
  std::array<iovec, 2> parts{{{&packet.header, sizeof(Header)}, {buffer.data(), buffer.size()}}};
  msghdr message{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
  const ssize_t bytes = recvmsg(socket_, &message, 0);
  if (bytes < static_cast<ssize_t>(sizeof(Header))) return false;
  packet.bytes.assign(buffer.data(), buffer.data() + bytes - sizeof(Header));

  const Header& header = packet.header;
  if (header.kind == Kind::kAnswer) {
    on_answer(header);
  } else if (header.kind != Kind::kReadData) {
    Header answer = reply_to(header, Kind::kAnswer);
    answer.status = serve(packet);
    if (header.last) replies_.push_back({answer, {}});
  } else if (const auto read = requests_.find(header.request); read != requests_.end()) {
    const ibv_pd* domain = queue_pairs.at(header.from_queue_pair)->qp_base.pd;
    if (!copy(domain, read->second.pieces, header.offset, packet.bytes, true)) {
      complete(header.request, Status::kBadLocalKey);
    }
  }
  return true;
}

Status Nic::serve(const Packet& packet) {
  const Header& header = packet.header;
  const auto found = queue_pairs.find(header.to_queue_pair);
  if (found == queue_pairs.end() || found->second->address != header.to ||
      found->second->queue_key != header.queue_key) {
    return Status::kBadRemoteQueuePair;
  }
  QueuePair& target = *found->second;
  const auto handle = std::ranges::find_if(handles, [&](const AddressHandle* each) {
    return each->verbs.context == target.qp_base.context && each->peer == header.from;
  });
  const std::uint16_t source_handle = handle == handles.end() ? kNoAddressHandle : (*handle)->number;
  if (header.kind == Kind::kSend) return deliver(target, packet, source_handle);

  // A device serves RDMA only to peers that it has an address handle for.
  if (source_handle == kNoAddressHandle) return Status::kUnknownPeer;
  const bool reads = header.kind == Kind::kRead;
  std::byte* memory = find(target.qp_base.pd, header.remote_key, header.remote_address, header.bytes,
                           reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
  if (memory == nullptr) return Status::kBadRemoteAddress;
  if (!reads) {
    std::ranges::copy(packet.bytes, memory + header.offset);
    return header.last && header.has_immediate ? deliver(target, packet, source_handle) : Status::kOk;
  }
  for (Header data = reply_to(header, Kind::kReadData); data.offset < header.bytes;
       data.offset += kPacketBytes) {
    const std::uint32_t end = std::min(header.bytes, data.offset + kPacketBytes);
    replies_.push_back({data, {memory + data.offset, memory + end}});
  }
  return Status::kOk;
}

/// Completes a send, or a write with immediate data, at its target.
Status Nic::deliver(QueuePair& target, const Packet& packet, std::uint16_t source_handle) {
  const Header& header = packet.header;
  const bool sends = header.kind == Kind::kSend;
  Completion completion{.opcode = sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                        .queue_pair = header.to_queue_pair,
                        .bytes = header.bytes,
                        .has_immediate = header.has_immediate,
                        .immediate = header.immediate,
                        .unsolicited = !sends && target.takes_unsolicited,
                        .source = header.from,
                        .source_queue_pair = header.from_queue_pair,
                        .source_handle = source_handle};
  if (!completion.unsolicited) {
    if (target.receives.empty()) return Status::kReceiverNotReady;
    const Receive receive = std::move(target.receives.front());
    target.receives.pop_front();
    completion.work_id = receive.work_id;
    std::uint64_t room = 0;
    for (const ibv_sge& piece : receive.pieces) room += piece.length;
    if (std::vector<std::byte> bytes = packet.bytes; sends && room < bytes.size()) {
      completion.status = Status::kBadLength;
    } else if (sends && !copy(target.qp_base.pd, receive.pieces, 0, bytes, true)) {
      completion.status = Status::kBadLocalKey;
    }
  }
  push(target.qp_base.recv_cq, completion);
  return completion.status == Status::kOk ? Status::kOk : Status::kBadRemoteLength;
}

void Nic::on_answer(const Header& answer) {
  const auto found = requests_.find(answer.request);
  if (found == requests_.end()) return;
  WorkRequest& request = found->second;
  const int retries = queue_pairs.at(request.header.from_queue_pair)->rnr_retries;
  if (answer.status == Status::kReceiverNotReady && (retries == 7 || ++request.refusals <= retries)) {
    request.unsent = {answer.offset};
    return;
  }
  complete(answer.request, answer.status);
}

void Nic::complete(std::uint64_t id, Status status) {
  const WorkRequest request = std::move(requests_.extract(id).mapped());
  const Header& header = request.header;
  const ibv_wc_opcode rdma = header.kind == Kind::kWrite ? IBV_WC_RDMA_WRITE : IBV_WC_RDMA_READ;
  push(queue_pairs.at(header.from_queue_pair)->qp_base.send_cq,
       {request.work_id, status, header.kind == Kind::kSend ? IBV_WC_SEND : rdma, header.from_queue_pair,
        header.bytes});
}

std::byte* Nic::find(const ibv_pd* domain, std::uint32_t key, std::uint64_t address, std::uint64_t bytes,
                     unsigned access) const {
  const auto found = regions.find(key);
  if (found == regions.end()) return nullptr;
  const ibv_mr& region = found->second->verbs;
  const std::uint64_t offset = address - reinterpret_cast<std::uintptr_t>(region.addr);
  const bool allowed = region.pd == domain && (found->second->access & access) == access;
  if (!allowed || offset > region.length || bytes > region.length - offset) return nullptr;
  return static_cast<std::byte*>(region.addr) + offset;
}

bool Nic::copy(const ibv_pd* domain, const std::vector<ibv_sge>& pieces, std::uint32_t offset,
               std::vector<std::byte>& bytes, bool into_pieces) const {
  size_t done = 0;
  for (const ibv_sge& piece : pieces) {
    if (offset >= piece.length) {
      offset -= piece.length;
      continue;
    }
    std::byte* memory =
        find(domain, piece.lkey, piece.addr, piece.length, into_pieces ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (memory == nullptr) return false;
    const size_t count = std::min<size_t>(piece.length - offset, bytes.size() - done);
    std::byte* own = bytes.data() + done;
    std::copy_n(into_pieces ? own : memory + offset, count, into_pieces ? memory + offset : own);
    done += count;
    offset = 0;
  }
  return true;
}

}  // namespace ferry::efa
