// An endpoint for GPU memory under RxM, the layer that also carries verbs. It runs with libfabric 2.
#include <gmock/gmock.h>

#include <cstring>

#include "net/plugins/libfabric/endpoint.hpp"

namespace ferry::test {
namespace {

/// This libfabric knows no CUDA, so registering is the first step that has a right to fail.
TEST(FabricEndpoint, SetsNoOptionThatRxmRefuses) {
  const libfabric::Handle<fi_info> hints(fi_allocinfo());
  hints->caps = FI_RMA;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
  fi_info* list = nullptr;
  ASSERT_EQ(fi_getinfo(libfabric::api_version(), "127.0.0.1", nullptr, FI_SOURCE, hints.get(), &list), 0);
  const libfabric::Handle<fi_info> info(list);
  std::vector<std::byte> memory(4096);
  EXPECT_THAT(
      [&] {
        libfabric::Endpoint(*info, {memory.data(), std::ssize(memory), 0}, 16, "");
      },
      testing::ThrowsMessage<Error>(testing::HasSubstr("registering 4096 bytes of GPU memory")));
}

}  // namespace
}  // namespace ferry::test
