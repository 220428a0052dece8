#include "bootstrap/descriptor.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "bootstrap/socket_address.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

bool same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

/// A socket message that holds the sender's rank and one descriptor.
struct Message {
  explicit Message(int rank) : sender(rank) {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Message(const Message&) = delete;

  int sender;
  iovec body{&sender, sizeof sender};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

void throw_system_error(std::string_view call, std::string_view remedy) {
  const std::string cause = std::generic_category().message(errno);
  throw Error(concat(call, " failed: ", cause, remedy.empty() ? "" : "; ", remedy));
}

DescriptorSocket::DescriptorSocket(double timeout_seconds)
    : timeout_seconds_(timeout_seconds), address_(random_word()), listener_(open_socket()) {
  const SocketAddress name = SocketAddress::on_host(address_);
  if (bind(listener_.get(), name.get(), name.length) != 0) {
    throw_system_error("bind");
  }
  if (listen(listener_.get(), SOMAXCONN) != 0) throw_system_error("listen");
}

Descriptor DescriptorSocket::open_socket() const {
  Descriptor result(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!result) throw_system_error("socket");
  const timeval timeout{static_cast<time_t>(timeout_seconds_) + 1, 0};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    if (setsockopt(result.get(), SOL_SOCKET, option, &timeout, sizeof timeout) != 0) {
      throw_system_error("setsockopt");
    }
  }
  return result;
}

void DescriptorSocket::send(std::uint64_t address, int sender, const Descriptor& descriptor) const {
  const Descriptor connection = open_socket();
  const SocketAddress name = SocketAddress::on_host(address);
  if (TEMP_FAILURE_RETRY(connect(connection.get(), name.get(), name.length)) != 0) {
    throw_system_error("connecting to a peer on this host");
  }
  if (!same_user(connection)) {
    throw Error("a peer on this host runs as another user; run all ranks as one user");
  }
  Message message(sender);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  if (TEMP_FAILURE_RETRY(sendmsg(connection.get(), &message.header, MSG_NOSIGNAL)) < 0) {
    throw_system_error("sending a window to a peer", "raise ulimit -n");
  }
}

DescriptorSocket::Received DescriptorSocket::receive() const {
  constexpr int kMaxAttempts = 1024;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const Descriptor connection(TEMP_FAILURE_RETRY(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)));
    if (!connection) throw_system_error("waiting for a peer's window", "check that all ranks are alive");
    if (!same_user(connection)) continue;
    // The sender writes straight after it connects, or its exit closes the connection.
    Message message(-1);
    const ssize_t bytes = TEMP_FAILURE_RETRY(recvmsg(connection.get(), &message.header, MSG_CMSG_CLOEXEC));
    const cmsghdr* rights = bytes == sizeof message.sender ? CMSG_FIRSTHDR(&message.header) : nullptr;
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
      throw Error("a peer's window did not arrive; check that all ranks are alive, and raise ulimit -n");
    }
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    return {message.sender, Descriptor(number)};
  }
  throw Error("another user's process keeps connecting to this rank's set-up socket");
}

}  // namespace ferry
