// A seeded round trip, checked against the reference bit for bit.
#pragma once

#include <random>

#include "support/harness.hpp"
#include "support/reference.hpp"

namespace ferry::test {

/// Bounds for what a scenario draws.
struct Bounds {
  int ranks = 2;
  int tokens = 40;
  int hidden = 64;
  int experts = 24;
  int topk = 8;
  bool exact = false;  ///< Use the bounds themselves, with top-k ids and nothing dropped.
};

class Scenario {
 public:
  Scenario(unsigned seed, const Bounds& bounds);

  /// A window and messages for any scenario within `bounds`, which hold about `tokens` of them.
  static Config config(const Bounds& bounds, int tokens);

  /// One rank's part: dispatch, combine, and the dispatch again from its route.
  void run(Rank& rank, Exchange& exchange) const;

 private:
  /// How one rank passes a matrix.
  struct Placing {
    std::int64_t offset = 0;  ///< In elements, like `gap`.
    std::int64_t gap = 0;
    bool direct = false;
  };
  struct Inputs {
    Bytes x;
    Bytes scales;
    std::vector<float> weights;
    std::vector<float> scalars;
    Placing x_placing;
    Placing y_placing;
  };

  int draw(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }
  bool one_in(int count) { return draw(1, count) == 1; }
  void draw_routing(const Bounds& bounds);
  Bytes draw_rows(Type type, std::int64_t elements);
  std::vector<float> draw_floats(size_t count);

  int cells(int rank) const;
  int cell_of(int column) const;
  Buffer upload_routing(const Rank& rank) const;
  void check_rows(const Rank& rank, const Dispatched& got, bool zero_unused) const;
  void check_cells(const Rank& rank, const Dispatched& got, bool repeated) const;
  void combine(Rank& rank, Exchange& exchange, const Route& route) const;

  unsigned seed_;
  std::mt19937 random_;
  Problem problem_;
  Routing::Kind kind_ = Routing::Kind::kInt64;
  Type x_type_ = Type::kBFloat16;
  Type y_type_ = Type::kBFloat16;
  int hidden_ = 0;
  int scale_bytes_ = 0;
  bool weighted_ = false;
  bool with_scalars_ = false;
  std::vector<Inputs> inputs_;
  std::vector<Expected> expected_;
  std::vector<ExpertOutput> outputs_;
};

}  // namespace ferry::test
