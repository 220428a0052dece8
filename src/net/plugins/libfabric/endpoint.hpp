// One libfabric endpoint with its domain, queues and registered region. A rail is built on it.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <cstdint>
#include <optional>
#include <string>

#include "net/plugins/libfabric/address.hpp"
#include "net/plugins/libfabric/handles.hpp"
#include "net/transport.hpp"

namespace ferry::libfabric {

class Endpoint {
 public:
  /// A `name` that is not empty replaces the one that the provider would choose.
  Endpoint(const fi_info& info, const Region& region, int max_arrivals, const std::string& name);
  Endpoint(const Endpoint&) = delete;
  ~Endpoint();

  fid_ep* get() const { return endpoint_.get(); }
  fid_cq* completions() const { return completions_.get(); }
  void* region_descriptor() const { return fi_mr_desc(registration_.get()); }
  const Address& address() const { return address_; }

  std::int64_t max_write_bytes() const { return max_write_bytes_; }
  int max_in_flight() const { return max_in_flight_; }
  /// How many receives must stay posted. It is 0 unless each arriving tag uses one up.
  int receives() const { return receives_; }

  fi_addr_t insert(const Address& peer);
  /// Returns the oldest error that belongs to no write, if there is one. Such errors pile up until they are
  /// taken.
  std::optional<std::string> take_provider_error();

 private:
  void open_queues(int max_arrivals);
  void set_options(const Region& region);
  void register_region(const Region& region);
  void read_limits();
  void read_address(const Region& region);

  // These are in the order of opening, which is the reverse of closing.
  Handle<fi_info> info_;
  Handle<fid_fabric> fabric_;
  Handle<fid_eq> events_;
  Handle<fid_domain> domain_;
  Handle<fid_cq> completions_;
  Handle<fid_av> peers_;
  Handle<fid_mr> registration_;
  Handle<fid_ep> endpoint_;

  Address address_;
  std::int64_t max_write_bytes_ = 0;
  int max_in_flight_ = 0;
  int receives_ = 0;
};

}  // namespace ferry::libfabric
