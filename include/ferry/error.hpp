// Ferry's errors. A bad argument is a `std::invalid_argument` instead: it is thrown before any
// communication, so the call can be made again.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ferry/types.hpp"

namespace ferry {

class FERRY_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// These ranks were silent for the whole timeout, or are gone. If the others gave up on this rank, it is
/// named.
class FERRY_API PeerError : public Error {
 public:
  PeerError(const std::string& message, std::vector<int> ranks) : Error(message), ranks_(std::move(ranks)) {}

  const std::vector<int>& ranks() const { return ranks_; }

 private:
  std::vector<int> ranks_;
};

}  // namespace ferry
