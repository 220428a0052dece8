// All ranks' inputs to a seeded round trip, and the results that they must get. round_trip.hpp runs it.
#pragma once

#include <random>

#include "support/harness.hpp"
#include "support/reference_formats.hpp"

namespace ferry::test {

/// Bounds for what a scenario draws.
struct Bounds {
  int ranks = 2;
  int tokens = 40;
  int hidden = 64;
  int experts = 24;
  int topk = 8;
  bool exact = false;  ///< Use the bounds themselves, with top-k ids and nothing dropped.
  std::vector<int> excluded{};
  std::vector<int> batches{};  ///< If given, the tokens of each rank.
  /// Only calls that the low-latency fast paths serve, if the window is large enough: all ranks have a
  /// capacity, rows are aligned, and no scalars travel. It needs `exact`.
  bool fast_path = false;
  int quantized_one_in = 0;  ///< One in so many combines is quantised, or none if this is 0.
};

class Scenario {
 public:
  /// How one rank passes a matrix.
  struct RowStorage {
    std::int64_t offset = 0;  ///< In elements, like `gap`.
    std::int64_t gap = 0;
    bool direct = false;
  };
  struct Inputs {
    Bytes x;
    Quantized sent;  ///< What its peers must get, quantised or not.
    std::vector<float> weights;
    std::vector<float> scalars;
    RowStorage x_storage;
    RowStorage y_storage;
    bool splits = false;
    bool signals = false;
    bool sources = false;
  };

  Scenario(unsigned seed, const Bounds& bounds);

  /// A window and messages for any scenario within `bounds`, which hold about `tokens` of them.
  static Config config(const Bounds& bounds, int tokens);

  /// See `RoundTrip::run`.
  void run(Rank& rank, Exchange& exchange) const;

  int entries_per_row(int rank) const;
  int entry_of(int column) const;

  unsigned seed;
  Problem problem;
  std::vector<std::vector<int>> passed_ids;  ///< Unlike the problem's, they also choose excluded ranks.
  Routing::Kind kind = Routing::Kind::kInt64;
  Type x_type = Type::kBFloat16;
  Type y_type = Type::kBFloat16;
  Format format;
  int hidden = 0;
  bool weighted = false;
  bool with_scalars = false;
  bool sums_scalars = false;
  bool rank_partials = false;
  std::vector<Inputs> inputs;
  std::vector<Expected> expected;
  std::vector<ExpertOutput> outputs;

 private:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  bool one_in(int count) { return draw(1, count) == 1; }
  /// Returns the bytes of a row's given scales.
  int draw_format();
  void draw_routing(const Bounds& bounds);
  void draw_capacities(const Bounds& bounds);
  void draw_summation(const Bounds& bounds);
  ExpertOutput draw_output(std::int64_t rows, std::int64_t tokens, bool may_have_biases);
  Bytes draw_rows(Type type, std::int64_t elements, int odd_one_in = 64);
  Bytes draw_tokens(std::int64_t tokens);
  Bytes draw_to_quantize(Type type, std::int64_t rows, int usual_reach, int odd_one_in);
  std::vector<float> draw_floats(size_t count);

  std::mt19937 random_;
};

}  // namespace ferry::test
