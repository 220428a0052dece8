// Decodes a round trip's options from the input, and makes its calls.
#include "round_trip.hpp"

#include "runtime/sizing.hpp"

namespace ferry::fuzz {
namespace {

using std::int64_t;

// Rows are short, so that most bytes of a message are indices.
constexpr int64_t kHidden = 8;
constexpr int64_t kExperts = 7;
constexpr int64_t kTopk = 3;

Buffer allocate(int64_t bytes) {
  require(bytes >= 0, "no size is negative");
  // A peer's counts can be valid and still very large.
  if (bytes > 4 << 20) throw Error("out of memory");
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
  return {memory, memory->data()};
}

/// Takes one of `count` values from `bits`.
int draw(unsigned& bits, unsigned count) {
  return static_cast<int>(std::exchange(bits, bits / count) % count);
}

}  // namespace

RoundTrip::RoundTrip(Input& input) {
  unsigned bits = input.take<std::uint32_t>();
  ranks = 2 + draw(bits, 3);
  ranks_per_node = 1 + draw(bits, ranks - 1);
  tokens = std::array{5, 1, 40}[draw(bits, 3)];
  layout = static_cast<Layout>(draw(bits, 3));
  summation = static_cast<Summation>(draw(bits, 3));
  for (bool* flag : {&map, &sized, &small_window, &quantized, &rank_partials, &scalars, &sources, &probes}) {
    *flag = draw(bits, 2) == 1;
  }
  // This is drawn last, so that the inputs in found/ keep their meaning.
  if (draw(bits, 4) == 3) summation = Summation::kFlat;
  map = map && summation == Summation::kByRank;
  sized = sized || layout == Layout::kMasked;
  scalars = scalars && summation < Summation::kOnce;
}

Config RoundTrip::config() const {
  const Sizing sizing{ranks, kExperts, kHidden + 32, kTopk, small_window ? 2 : 64};
  return {.device = "cpu",
          .window_bytes = window_bytes_for(sizing),
          .transport = "libfabric",
          .ranks_per_node = ranks_per_node,
          .message_bytes = small_window ? min_message_bytes(sizing) : 32 << 10};
}

void RoundTrip::run(Exchange& exchange, int rank) const {
  const int64_t width = map ? kExperts : kTopk;
  std::vector<std::int32_t> ids(tokens * kTopk, -1);
  std::vector<std::uint8_t> chosen(tokens * kExperts);
  for (int64_t entry = 0; entry < std::ssize(ids); ++entry) {
    if ((entry + rank) % 5 == 4) continue;
    ids[entry] = static_cast<std::int32_t>((3 * entry + rank) % kExperts);
    chosen[entry / kTopk * kExperts + ids[entry]] = 1;
  }
  const std::vector<float> x(tokens * kHidden, 1);
  const std::vector<float> weights(tokens * width, 0.5F);
  DispatchArgs rows{.x = {x.data(), tokens, kHidden, Type::kFloat32},
                    .quantize = quantized ? Quantize::kFp8 : Quantize::kNone,
                    .routing = map ? Routing{chosen.data(), Routing::Kind::kMap, 0, kExperts}
                                   : Routing{ids.data(), Routing::Kind::kInt32, kTopk, kExperts},
                    .weights = weights.data(),
                    .layout = layout,
                    .sources = sources,
                    .allocator = [](Output, int64_t, int64_t bytes) { return allocate(bytes); }};
  if (sized) rows.capacity = 2 * tokens;
  rows.drop = sized;
  const Dispatched got = exchange.dispatch(rows);

  const Buffer y = allocate(got.rows * kHidden * 4);
  std::vector<float> out(x.size());
  std::vector<float> gradients(weights.size());
  CombineArgs sums{.y = {y.get(), got.rows, kHidden, Type::kFloat32},
                   .route = got.route,
                   .out = out.data(),
                   .rank_partials = rank_partials,
                   .summation = summation};
  if (scalars) sums.scalars = {static_cast<const float*>(got.weights.get()), gradients.data()};
  exchange.combine(sums);

  rows.route = got.route;
  exchange.dispatch(rows);
  exchange.synchronize();
}

}  // namespace ferry::fuzz
