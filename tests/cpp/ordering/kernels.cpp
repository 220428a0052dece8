// The only source that is compiled with -fsanitize=thread. Its scatters and reducers are the CPU's, and tell
// the warp which of their accesses the bulk copy engine makes on a GPU.
#include "ordering/kernels.hpp"

#include "kernels/internode/gpu_endpoint.hpp"
#include "support/simulated_kernels.hpp"
#include "support/simulated_reducer.hpp"

template <>
struct ferry::EndpointOf<ferry::test::CheckedWarp> {
  using Type = GpuEndpoint<test::CheckedWarp>;
};

namespace ferry::test {
namespace {

// The arithmetic is in the library, which is not instrumented.

void sum_observed_rows(Type type, const Operand* begin, const Operand* end, std::byte* output,
                       int64_t bytes) {
  for (const Operand* operand = begin; operand != end; ++operand) {
    // A GPU drops the cache lines of a row in a ring, which counts as a write.
    observe(operand->row, bytes, operand->in_ring ? AccessKind::kWrite : AccessKind::kRead);
  }
  observe(output, bytes, AccessKind::kWrite);
  const Observer::Scope unobserved(nullptr);
  sum_rows_portable(type, begin, end, output, bytes);
}

void quantize_observed_row(const Quantizer& quantizer, const std::byte* row, Part::Range range,
                           std::byte* data, std::byte* scales, int32_t scale_bytes) {
  observe(row + range.begin * quantizer.element_bytes(),
          (range.end - range.begin) * quantizer.element_bytes(), AccessKind::kRead);
  const Observer::Scope unobserved(nullptr);
  choose_quantize_row(CpuIsa::kPortable)(quantizer, row, range, data, scales, scale_bytes);
}

class RowOperation {
 public:
  explicit RowOperation(CheckedWarp& warp, bool bulk = false) : warp_(warp) { warp.begin_rows(bulk); }
  RowOperation(const RowOperation&) = delete;
  ~RowOperation() { warp_.end_rows(); }

 private:
  CheckedWarp& warp_;
};

class CheckedScatter : public CpuScatter {
 public:
  CheckedScatter(CheckedWarp& warp, const DispatchCall& call)
      : CpuScatter(call, quantize_observed_row), warp_(warp) {}

  void scatter_rows(const RowCopy& row) {
    const RowOperation operation(warp_, true);
    CpuScatter::scatter_rows(row);
  }
  void scatter_part(const std::byte* record, int32_t token, Part part, const Destination& to) {
    const RowOperation operation(warp_);
    CpuScatter::scatter_part(record, token, part, to);
  }
  template <class GetDestination>
  void gather_part(const std::byte* record, Part part, GetDestination destination) {
    const RowOperation operation(warp_);
    CpuScatter::gather_part(record, part, destination);
  }
  void flush(bool wrote, Site site = Site::here()) { warp_.flush_bulk(wrote, site); }
  void drain(Site site = Site::here()) { warp_.flush_bulk(true, site); }

 private:
  CheckedWarp& warp_;
};

/// With `bulk`, it takes every partial for one that the engine copies.
class CheckedReducer : public SimulatedReducer<CheckedWarp> {
 public:
  CheckedReducer(CheckedWarp& warp, const CombineCall& call, bool bulk)
      : SimulatedReducer(warp, call, sum_observed_rows), warp_(warp), bulk_(bulk) {}

  template <Sum kSum, class OperandOf>
  void reduce(int32_t count, OperandOf operand_of, std::byte* output, Part part) {
    const RowOperation operation(warp_);
    SimulatedReducer::reduce<kSum>(count, operand_of, output, part);
  }
  void sum_partials(const PartialOperand& mine, Part part) {
    const RowOperation operation(warp_, bulk_);
    SimulatedReducer::sum_partials(mine, part);
  }
  void flush(Site site = Site::here()) { warp_.flush_bulk(true, site); }

 private:
  CheckedWarp& warp_;
  bool bulk_;
};

struct CheckedRows {
  CheckedWarp& warp;

  CheckedScatter scatter(const DispatchCall& call) const { return {warp, call}; }
  CheckedScatter bulk_scatter(const DispatchCall& call) const { return {warp, call}; }
  static VectorSum vector_sum() { return {}; }
  CheckedReducer reducer(const CombineCall& call) const { return {warp, call, false}; }
  CheckedReducer bulk_reducer(const CombineCall& call) const { return {warp, call, true}; }
};

}  // namespace

void run_checked(CheckedWarp& warp, Node node, PlanCall call, Tuning /*tuning*/) {
  with_scope(
      node, [&](auto scope) { run_plan<PlanRelay<scope == Scope::kAcross, CheckedWarp>>(warp, node, call); });
}

void run_checked(CheckedWarp& warp, Node node, DispatchCall call, Tuning tuning) {
  run_simulated(warp, CheckedRows{warp}, node, call, tuning);
}

void run_checked(CheckedWarp& warp, Node node, CombineCall call, Tuning tuning) {
  run_simulated(warp, CheckedRows{warp}, node, call, tuning);
}

}  // namespace ferry::test
