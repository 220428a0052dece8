// Every instruction set gives the reference's bits, for every 16-bit value.
#include "backend/cpu/sum.hpp"

#include <cmath>
#include <random>

#include "support/harness.hpp"
#include "support/instruction_sets.hpp"
#include "support/reference.hpp"

namespace ferry::test {
namespace {

using Sums = OnEachInstructionSet<choose_sum_rows>;

TEST_P(Sums, MatchTheReference) {
  const auto [isa, type] = GetParam();
  const SumRows sum_rows = choose_sum_rows(isa);
  const std::vector<uint16_t> values = every_16_bit_value();
  std::vector<std::vector<uint16_t>> rows(3, values);
  std::mt19937 random(1);
  for (size_t row = 1; row < rows.size(); ++row) std::shuffle(rows[row].begin(), rows[row].end(), random);
  const auto bytes = static_cast<int64_t>(values.size() * 2);
  const auto row = [&](int index) { return reinterpret_cast<const std::byte*>(rows[index].data()); };

  for (const float weight : {1.0F, 0.7F, -0x1p-9F, 3.0F}) {
    const std::array<Operand, 3> operands{{{row(0), weight, 0}, {row(1), 0.3F, 0}, {row(2), 1.0F, 1}}};
    for (const int count : {0, 1, 3}) {
      Bytes want(bytes);
      for (int64_t at = 0; at < bytes; at += size_of(type)) {
        float sum = count > 0 ? std::fma(weight, decode(type, row(0) + at), 0.0F) : 0;
        if (count > 1) sum = std::fma(0.3F, decode(type, row(1) + at), sum);
        encode(type, 0 + round_to(type, sum) + (count > 2 ? decode(type, row(2) + at) : 0), &want[at]);
      }
      Bytes got(bytes, std::byte{1});
      sum_rows(type, operands.data(), operands.data() + count, got.data(), bytes);
      EXPECT_TRUE(got == want) << count << " operands, weight " << weight;
    }
  }
}

TEST_P(Sums, EndAfterAnyValue) {
  const auto [isa, type] = GetParam();
  constexpr int64_t kMax = 320;
  const int64_t size = size_of(type);
  Bytes row(kMax);
  Bytes want(kMax, std::byte{1});
  const Operand operand{row.data(), 2.0F, 0};
  for (int64_t at = 0; at < kMax; at += size) {
    encode(type, static_cast<float>(at), &row[at]);
    encode(type, static_cast<float>(2 * at), &want[at]);
    Bytes got(kMax, std::byte{1});
    choose_sum_rows(isa)(type, &operand, &operand + 1, got.data(), at + size);
    ASSERT_TRUE(got == want) << at + size << " bytes";
  }
}

INSTANTIATE_TEST_SUITE_P(, Sums, Sums::cases());

}  // namespace
}  // namespace ferry::test
