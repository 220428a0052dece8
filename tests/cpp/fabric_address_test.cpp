// The checks on a peer's libfabric address.
#include <gmock/gmock.h>
#include <rdma/fabric.h>

#include "ferry/error.hpp"
#include "net/plugins/libfabric/address.hpp"
#include "support/socket_address.hpp"

namespace ferry::test {
namespace {

using libfabric::Address;

Address tcp(const std::string& ip, std::uint16_t port = 5000, std::uint32_t scope = 0) {
  const std::uint32_t format = ip.find(':') == std::string::npos ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
  return {"tcp 1", format, socket_address(ip, port, scope), 7, 0, 4096};
}

Address shm(const std::string& file) {
  return {"shm 1", FI_ADDR_STR, "fi_ns://" + file + '\0', 7, 4096, 4096};
}

Address efa(const std::string& fabric, char fill) {
  return {fabric + " 4", FI_ADDR_EFA, std::string(32, fill), 7, 4096, 4096};
}

void expect_refusal(const Address& peer, const Address& own, const char* reason) {
  EXPECT_THAT([&] { decode(encode(peer), own); }, testing::ThrowsMessage<Error>(testing::HasSubstr(reason)));
}

TEST(FabricAddress, SurvivesEncoding) {
  for (const Address& address :
       {tcp("192.0.2.1"), tcp("2001:db8::1"), shm("ferry-0123456789abcdef"), efa("efa", 1)}) {
    EXPECT_EQ(decode(encode(address), address), address);
  }
}

TEST(FabricAddress, MustNameOneHostAndPortOnThisNetwork) {
  const Address own = tcp("192.0.2.1");
  expect_refusal(tcp("0.0.0.0"), own, "IP address or port");
  expect_refusal(tcp("224.0.0.1"), own, "IP address or port");
  expect_refusal(tcp("192.0.2.2", 0), own, "IP address or port");
  expect_refusal(tcp("2001:db8::1"), own, "another kind");
  expect_refusal(tcp("127.0.0.1"), own, "loopback");
  expect_refusal(own, tcp("127.0.0.1"), "loopback");
}

TEST(FabricAddress, TakesTheScopeOfThisHost) {
  EXPECT_EQ(decode(encode(tcp("fe80::2", 5000, 9)), tcp("fe80::1", 5000, 3)), tcp("fe80::2", 5000, 3));
}

TEST(FabricAddress, NamesOnlyFerrysFilesForShm) {
  const Address own = shm("ferry-0123456789abcdef");
  expect_refusal(shm("other-0123456789abcdef"), own, "shm name");
  expect_refusal(shm("ferry-0123456789/../ef"), own, "shm name");
  Address endless = own;
  endless.name.back() = 'f';
  expect_refusal(endless, own, "shm name");
}

TEST(FabricAddress, TellsEfaFromEfaDirect) {
  expect_refusal(efa("efa-direct", 1), efa("efa", 1), "same provider");
  expect_refusal(efa("efa", 0), efa("efa", 1), "malformed name");
}

TEST(FabricAddress, NeedsARegionThatDoesNotWrap) {
  Address peer = efa("efa", 1);
  peer.base = ~std::uint64_t{0} - 100;
  expect_refusal(peer, efa("efa", 1), "region");
  peer.base = 0;
  peer.bytes = -1;
  expect_refusal(peer, efa("efa", 1), "region");
}

}  // namespace
}  // namespace ferry::test
