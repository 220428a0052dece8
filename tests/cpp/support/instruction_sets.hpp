// A fixture for code that is built once for each instruction set.
#pragma once

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "common/settings.hpp"
#include "ferry/types.hpp"

namespace ferry::test {

/// Returns the values in order, followed by a few more, so that the last vector or block is short.
inline std::vector<uint16_t> every_16_bit_value() {
  std::vector<uint16_t> values(65536 + 6);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

/// Each instruction set with each type that can be summed. `kChoose` gives a set's build of the code.
template <auto kChoose>
class OnEachInstructionSet : public testing::TestWithParam<std::tuple<CpuIsa, Type>> {
 public:
  static auto cases() {
    return testing::Combine(testing::Values(CpuIsa::kPortable, CpuIsa::kAvx2, CpuIsa::kAvx512),
                            testing::Values(Type::kBFloat16, Type::kFloat16, Type::kFloat32));
  }

 protected:
  void SetUp() override {
    const CpuIsa isa = std::get<CpuIsa>(GetParam());
    if (isa != CpuIsa::kPortable && kChoose(isa) == kChoose(static_cast<CpuIsa>(static_cast<int>(isa) - 1))) {
      GTEST_SKIP() << "this processor lacks the instruction set";
    }
  }
};

}  // namespace ferry::test
