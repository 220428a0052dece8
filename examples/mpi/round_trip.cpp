// One Mixture-of-Experts layer on CPU ranks, where expert e multiplies its rows by e + 1.
// Run it with `mpirun -n 4 round_trip`. On GPUs, set `device` to "cuda" and pass device pointers.
#include <cstdint>
#include <cstdlib>
#include <ferry/exchange.hpp>
#include <ferry/mpi.hpp>
#include <iostream>
#include <span>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 100;
constexpr std::int64_t kHidden = 64;
constexpr std::int64_t kTopk = 2;
constexpr std::int64_t kLocalExperts = 4;

/// The rows arrive grouped by expert, so each expert works on one run of them.
void run_experts(const ferry::Dispatched& got, std::int64_t first_expert) {
  auto* rows = static_cast<float*>(got.x.get());
  const auto* counts = static_cast<const std::int32_t*>(got.counts.get());
  for (std::int64_t local = 0; local < kLocalExperts; ++local) {
    const std::span mine(rows, counts[local] * kHidden);
    for (float& value : mine) value *= static_cast<float>(first_expert + local + 1);
    rows += mine.size();
  }
}

/// Returns the number of wrong elements.
std::int64_t run_layer(const ferry::Group& group) {
  const std::int64_t experts = kLocalExperts * group.size;
  ferry::Config config;
  config.device = "cpu";
  config.window_bytes = ferry::window_bytes_for(
      {.ranks = group.size, .num_experts = experts, .hidden = kHidden, .topk = kTopk, .max_tokens = kTokens});
  ferry::Exchange exchange(group, config);

  std::vector<float> x(kTokens * kHidden);
  std::vector<std::int64_t> ids(kTokens * kTopk);
  const std::vector<float> weights(ids.size(), 0.5F);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>((i + group.rank) % 17);
  for (std::int64_t i = 0; i < kTokens * kTopk; ++i) ids[i] = (i * 7 + group.rank) % experts;

  const ferry::Dispatched got = exchange.dispatch({
      .x = {x.data(), kTokens, kHidden, ferry::Type::kFloat32},
      .routing = {ids.data(), ferry::Routing::Kind::kInt64, kTopk, experts},
      .weights = weights.data(),
  });
  run_experts(got, group.rank * kLocalExperts);
  std::vector<float> out(x.size());
  exchange.combine({
      .y = {got.x.get(), got.rows, kHidden, ferry::Type::kFloat32},
      .route = got.route,
      .out = out.data(),
      .weights = static_cast<const float*>(got.weights.get()),
  });
  exchange.finish();

  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const std::int64_t* chosen = &ids[i / kHidden * kTopk];
    wrong += out[i] == x[i] * 0.5F * static_cast<float>(chosen[0] + 1 + chosen[1] + 1) ? 0 : 1;
  }
  std::cout << "rank " << group.rank << ": " << got.rows << " rows received, " << wrong
            << " wrong elements\n";
  return wrong;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  std::int64_t wrong = 0;
  try {
    wrong = run_layer(ferry::mpi_group(MPI_COMM_WORLD));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  MPI_Finalize();
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
