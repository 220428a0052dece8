// A combine's arithmetic on a CPU, built once for each instruction set. All give the bits that a GPU does.
#pragma once

#include "common/calls.hpp"
#include "common/settings.hpp"

namespace ferry {

using SumRows = void (*)(Type type, const Operand* begin, const Operand* end, std::byte* output,
                         int64_t bytes);

void sum_rows_portable(Type type, const Operand* begin, const Operand* end, std::byte* output, int64_t bytes);
void sum_rows_avx2(Type type, const Operand* begin, const Operand* end, std::byte* output, int64_t bytes);
void sum_rows_avx512(Type type, const Operand* begin, const Operand* end, std::byte* output, int64_t bytes);

/// The version for the widest instruction set that this processor has, up to `widest`.
SumRows choose_sum_rows(CpuIsa widest);

}  // namespace ferry
