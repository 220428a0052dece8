// The plain types that Ferry's calls take and return.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#define FERRY_API __attribute__((visibility("default")))

namespace ferry {

inline constexpr int kMaxRanks = 1024;
/// More ranks than this that can share memory are split into several nodes.
inline constexpr int kMaxNodeRanks = 128;
inline constexpr int kMaxTopk = 64;
inline constexpr int kMaxExperts = 8192;
/// The most tokens that one rank passes to one call.
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 24;
/// The most rows that one rank receives from one dispatch, padding included.
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

/// The element type of a row. `kByte` stands for any 1-byte type and cannot be combined.
enum class Type { kByte, kBFloat16, kFloat16, kFloat32 };

constexpr std::int64_t size_of(Type type) {
  if (type == Type::kByte) return 1;
  return type == Type::kFloat32 ? 4 : 2;
}

/// The order of the rows that dispatch returns.
enum class Layout {
  kExpert,  ///< A row per top-k entry, by local expert, source rank, token, column.
  kRank,    ///< A row per token and rank, by source rank, token.
  kMasked,  ///< Like `kExpert`, with `capacity` rows for each local expert.
};

/// What a call turns rows into on the way. A block of channels shares a scale.
enum class Quantize {
  kNone,
  kFp8,        ///< E4M3 in blocks of 128, with FP32 scales.
  kFp8Pow2,    ///< The same, with scales rounded up to a power of two.
  kMxFp8,      ///< E4M3 in blocks of 32, with E8M0 scales.
  kNvFp4,      ///< E2M1, two to a byte and low half first, in blocks of 16 with E4M3 scales.
  kNvFp4Pow2,  ///< The same, with E8M0 scales.
};

/// How dispatch stores scales. All but `kRow` see a row's scales as `words` words of 4 bytes, and store each
/// matrix apart: the whole output, or one expert's in the masked layout.
enum class ScaleLayout {
  kRow,
  kColumn,  ///< [words, rows rounded up to 4]
  kPacked,  ///< Like `kColumn`, with each power of two as an E8M0 byte.
  kTiled,   ///< [rows / 128 rounded up, words, 32, 4], with a row at [row / 128, :, row % 32, row / 32 % 4]
};

/// The order of a token's sum, which is in FP32. All but `kByRank` need ids, and not a map.
enum class Summation {
  kByRank,    ///< Columns within a rank, then ranks, then nodes, rounded to the row type after each level.
  kByColumn,  ///< The same levels, with ranks and nodes in the order of the last column that each holds.
  kOnce,      ///< All rows in the order of their last columns, rounded once. Every row crosses the link.
  kFlat,      ///< Ranks in the order of the last column that chose each, with no level for nodes.
};

/// A matrix on the exchange's device. The elements of a row are adjacent.
struct Rows {
  static constexpr std::int64_t kDense = -1;

  const void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t columns = 0;
  Type type = Type::kBFloat16;
  std::int64_t stride_bytes = kDense;  ///< From one row to the next.
};

/// Which experts each token goes to: a dense matrix on the exchange's device, a row per token.
struct Routing {
  enum class Kind {
    kInt32,  ///< `topk` expert ids a token; -1 selects nothing.
    kInt64,
    kMap,  ///< `num_experts` bytes a token; non-zero selects the expert. `topk` is ignored.
  };

  const void* data = nullptr;
  Kind kind = Kind::kInt64;
  std::int64_t topk = 0;
  std::int64_t num_experts = 0;
};

/// A `cudaStream_t`. CPU ranks ignore it.
using Stream = void*;

/// Memory on the exchange's device, freed with its last copy.
using Buffer = std::shared_ptr<void>;

/// What dispatch wants memory for.
enum class Output {
  kRoute,
  kCounts,
  kOverflow,
  kSourceCounts,
  kSourceRanges,
  kWeights,
  kTopkIdx,
  kSourceTokens,
  kSourceColumns,
  kX,
  kScales,
};

/// Returns `bytes` of memory, aligned to 16 and usable on the call's stream. `rows` is the number of
/// output rows from `kWeights` on, and 0 before it. `kRoute`, and those from `kWeights` to `kSourceColumns`,
/// are sized by a guess: they may get more rows than are used, and be asked for again.
using Allocator = std::function<Buffer(Output what, std::int64_t rows, std::int64_t bytes)>;

}  // namespace ferry
