// Fuzzes the decoder of a peer's libfabric address, of each kind. Nothing is ever sent to one.
#include <rdma/fabric.h>

#include <array>

#include "ferry/error.hpp"
#include "input.hpp"
#include "net/plugins/libfabric/address.hpp"
#include "support/socket_address.hpp"

namespace ferry::fuzz {

using libfabric::Address;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::array<Address, 5> kOwn{
      {{"tcp 1", FI_SOCKADDR_IN, test::socket_address("127.0.0.1", 5000, 0), 7, 0, 4096},
       {"tcp 1", FI_SOCKADDR_IN, test::socket_address("192.0.2.1", 5000, 0), 7, 0, 4096},
       {"tcp 1", FI_SOCKADDR_IN6, test::socket_address("2001:db8::1", 5000, 0), 7, 0, 4096},
       {"shm 1", FI_ADDR_STR, std::string("fi_ns://ferry-0123456789abcdef") + '\0', 7, 4096, 4096},
       {"efa 4", FI_ADDR_EFA, std::string(32, 1), 7, 4096, 4096}}};
  Input input(data, size);
  const auto choice = input.take<std::uint8_t>();
  const Address& own = kOwn[choice % kOwn.size()];
  std::string text(input.rest());
  if (choice < 128) {
    text = encode(own);
    for (const Patch& patch : input.take_all<Patch>()) patch.apply(std::as_writable_bytes(std::span(text)));
  }

  Address peer;
  try {
    peer = decode(text, own);
  } catch (const Error&) {
    require(text != encode(own), "a valid address is accepted");
    return 0;
  }
  require(peer.format == own.format && peer.name.size() == own.name.size(), "a name has its format's length");
  require(peer.bytes > 0 && peer.base + peer.bytes > peer.base, "a region does not wrap");
  require(peer.format != FI_ADDR_STR || (peer.name.find('\0') == peer.name.size() - 1 &&
                                         peer.name.rfind('/') == libfabric::kShmScheme.size() - 1),
          "an shm name ends, and holds no path");
  require(decode(encode(peer), own) == peer, "an address that was accepted survives being encoded again");
  return 0;
}

}  // namespace ferry::fuzz
