// The order in which a token's rank sums its operands, as a compile-time policy. Ferry's own order is here,
// and those that give DeepEP's bits are in deep_ep_orders.hpp. An order has
//
//   kSummation                                the value of `Summation` that asks for it
//   count(operands, token)                    the number of operands, without the biases
//   operand(operands, token, index, remote)   one of them, which may be empty
//
// If relays forward partials, the operands are those of the token's whole sum, and `remote(entry)` gives the
// row from another node whose last column is the top-k entry's, or null. Otherwise they are those of this
// node. An order that serves `CombineCall::terms` numbers its groups from 0 in such a call.
#pragma once

#include "kernels/reduce/operands.hpp"

namespace ferry {

/// Columns within a rank, then ranks, then nodes.
struct SumByRank {
  static constexpr Summation kSummation = Summation::kByRank;

  template <class Operands>
  static FERRY_WORK int32_t count(const Operands& /*operands*/, const Token& token) {
    return token.chosen;
  }
  template <class Operands, class Remote>
  static FERRY_WORK Awaited operand(const Operands& operands, const Token& token, int32_t index,
                                    Remote /*remote*/) {
    return operands.of_entry(token, index);
  }
};

/// The orders that a kernel has code for. With one, every question about a call's order is a constant.
template <class First, class... Rest>
struct Orders {
  static FERRY_SHARED bool has(Summation summation) {
    return summation == First::kSummation || ((summation == Rest::kSummation) || ...);
  }
  /// Calls `visit` with the order of a call that it `has`.
  template <class Visit>
  static FERRY_WORK auto visit(const CombineCall& call, Visit visit) {
    if constexpr (sizeof...(Rest) > 0) {
      if (call.summation != First::kSummation) return Orders<Rest...>::visit(call, visit);
    }
    return visit(First{});
  }

  static FERRY_WORK Summation of(const CombineCall& call) {
    return visit(call, [](auto order) { return decltype(order)::kSummation; });
  }
  static FERRY_WORK bool rows_apart(const CombineCall& call) { return rows_travel_apart(of(call)); }
  static FERRY_WORK bool forwarded(const CombineCall& call) { return relays_forward(of(call)); }
};

}  // namespace ferry
