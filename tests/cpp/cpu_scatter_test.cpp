// What a CPU's scatter does to a row, with each instruction set and at each alignment.
#include <random>

#include "backend/cpu/nontemporal_copy.hpp"
#include "backend/cpu/quantize.hpp"
#include "runtime/formats.hpp"
#include "support/harness.hpp"
#include "support/instruction_sets.hpp"
#include "support/reference_formats.hpp"

namespace ferry::test {
namespace {

using Quantizers = OnEachInstructionSet<choose_quantize_row>;

TEST_P(Quantizers, MatchTheReference) {
  const auto [isa, type] = GetParam();
  const QuantizeRow quantize_row = choose_quantize_row(isa);
  // Each value lies among others that are near enough to share a scale with it.
  std::vector<uint16_t> values = every_16_bit_value();
  std::mt19937 random(1);
  for (auto run = values.begin(); values.end() - run >= 2048; run += 2048) {
    std::shuffle(run, run + 2048, random);
  }
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  const Bytes row(first, first + values.size() * 2);
  const auto hidden = static_cast<int>(row.size() / size_of(type));

  for (const Quantize format :
       {Quantize::kFp8, Quantize::kFp8Pow2, Quantize::kMxFp8, Quantize::kNvFp4, Quantize::kNvFp4Pow2}) {
    DispatchCall call;
    check_fields({.x = {row.data(), 1, hidden, type}, .quantize = format}, call);
    const Quantized want = expect_quantized(row, type, hidden, {format});
    Bytes data(want.data_bytes, std::byte{1});
    Bytes scales(want.scale_bytes, std::byte{1});
    quantize_row(call.quantizer, row.data(), {0, hidden}, data.data(), scales.data(), want.scale_bytes);
    EXPECT_TRUE(data == want.data) << "format " << static_cast<int>(format);
    EXPECT_TRUE(scales == want.scales) << "format " << static_cast<int>(format);
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantizers, Quantizers::cases());

TEST(NontemporalCopy, WritesExactlyItsBytes) {
  Bytes from(300);
  for (size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(1 + i % 251);
  for (int64_t start = 0; start < 64; ++start) {
    for (const int64_t bytes : {0, 1, 63, 64, 65, 127, 128, 257}) {
      Bytes got(400);
      Bytes want(got);
      std::copy_n(from.begin() + 3, bytes, want.begin() + start);
      nontemporal_copy(&got[start], &from[3], bytes);
      end_nontemporal_copies();
      ASSERT_TRUE(got == want) << bytes << " bytes at " << start;
    }
  }
}

}  // namespace
}  // namespace ferry::test
