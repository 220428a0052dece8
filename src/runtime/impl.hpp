// The parts of one rank's exchange. exchange.cpp takes the lock, and hands each public call to one of them.
#pragma once

#include "runtime/balancer.hpp"
#include "runtime/combine.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/regrouper.hpp"
#include "runtime/replicator.hpp"

namespace ferry {

class Exchange::Impl {
 public:
  /// Tests pass devices and networks of their own.
  Impl(const Group& group, const Config& config, const MakeDevice& make_device,
       const FindProviders& find_providers);
  /// The rank is excluded until `Regrouper::join`.
  Impl(const Ticket& ticket, const JoinOptions& options, const MakeDevice& make_device,
       const FindProviders& find_providers);
  ~Impl();

  HostBalancer& enabled_balancer() const {
    if (balancer == nullptr) reject("the exchange has no spare slots; call enable_balancing first");
    return *balancer;
  }

  RankContext context;
  ErrorReporter errors{context, [this](const std::vector<int>& ranks) { regrouper.exclude_failed(ranks); }};
  CallOrder order{context, errors};
  Regrouper regrouper;
  WindowGrowth growth;
  HostDispatcher dispatcher{context, errors, order, growth};
  HostCombiner combiner{context, errors, order, growth};
  std::unique_ptr<HostBalancer> balancer;  ///< Null until `Exchange::enable_balancing`.
};

}  // namespace ferry
