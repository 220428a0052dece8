// The two row movers on a CPU. The C library's memcpy picks its own vector width at run time.
#pragma once

#include <cstring>
#include <vector>

#include "core/calls.hpp"
#include "devices/cpu/sum.hpp"

namespace ferry {

class CpuFanOut {
 public:
  explicit CpuFanOut(const DispatchCall& call) : call_(call) {}

  void fan_out(const Spread& spread) const {
    if (!spread.active) return;
    for (const Field& field : call_.fields) {
      if (field.bytes == 0) continue;
      const std::byte* from = spread.source(field);
      if (spread.stage != nullptr) std::memcpy(spread.stage + field.offset, from, field.bytes);
      for (int32_t i = 0; i < spread.job.count; ++i) {
        std::memcpy(field.output + call_.route.target(spread.job, i).row * field.bytes, from, field.bytes);
      }
    }
  }
  static void settle(bool /*wrote*/) {}
  static void drain() {}

 private:
  const DispatchCall& call_;
};

class CpuFanIn {
 public:
  CpuFanIn(const CombineCall& call, SumRows sum_rows) : call_(call), sum_rows_(sum_rows) {}

  template <Sum kSum, class TermOf>
  void fan_in(int32_t count, TermOf term_of, std::byte* output) {
    terms_.clear();
    for (int32_t i = 0; i < count; ++i) {
      if (const Term term = term_of(i); term.row != nullptr) terms_.push_back(term);
    }
    if (kSum == Sum::kPartial && terms_.size() == 1 && terms_[0].weight == 1) {
      std::memcpy(output, terms_[0].row, call_.row_bytes);
    } else {
      sum_rows_(call_.type, terms_.data(), terms_.data() + terms_.size(), output, call_.row_bytes);
    }
  }
  static void settle() {}

 private:
  const CombineCall& call_;
  SumRows sum_rows_;
  std::vector<Term> terms_;
};

}  // namespace ferry
