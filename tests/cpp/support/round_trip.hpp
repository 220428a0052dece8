// One rank's part of a scenario, step by step, so that several can overlap. Each result is checked against
// the reference, bit for bit.
#pragma once

#include "support/scenario.hpp"

namespace ferry::test {

class RoundTrip {
 public:
  RoundTrip(const Scenario& scenario, Rank& rank, Exchange& exchange);

  /// Dispatch, combine, and the dispatch again from its route. The scenario says which ranks split them.
  void run();

  void send_dispatch() { dispatching_ = exchange_.send(dispatch_); }
  void receive_dispatch() { check_dispatch(exchange_.receive(dispatching_, rank_.stream())); }
  void send_combine() { combining_ = exchange_.send(combine_args()); }
  void receive_combine();

 private:
  struct Placed {
    Buffer memory;
    Rows rows;
  };

  Placed place(const Bytes& dense, Type type, const Scenario::RowStorage& storage);
  Buffer upload_routing() const;
  void dispatch();
  /// Also turns the arguments into those of a repeat.
  void check_dispatch(const Dispatched& got);
  void check_rows(const Dispatched& got) const;
  void check_entries(const Dispatched& got) const;
  void check_sources(const Dispatched& got) const;
  CombineArgs combine_args();
  void check_combine() const;

  const Scenario& scenario_;
  const Problem& problem_;
  Rank& rank_;
  Exchange& exchange_;
  const int me_;
  const Scenario::Inputs& inputs_;
  const Expected& expected_;
  std::vector<Buffer> held_;
  DispatchArgs dispatch_;
  Pending<Dispatched> dispatching_;
  Pending<void> combining_;
  Placed y_;
  Buffer out_;
  Buffer scalars_out_;
};

}  // namespace ferry::test
