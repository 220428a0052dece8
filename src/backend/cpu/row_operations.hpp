// The `Scatter` and the `Reducer` of the CPU backend, which copy the rows of a dispatch and sum those of a
// combine. The C library's memcpy picks its own vector width at run time.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "backend/cpu/nontemporal_copy.hpp"
#include "backend/cpu/quantize.hpp"
#include "backend/cpu/quantized_sum.hpp"
#include "backend/cpu/sum.hpp"
#include "common/calls.hpp"

namespace ferry {

class CpuScatter {
 public:
  CpuScatter(const DispatchCall& call, QuantizeRow quantize_row)
      : call_(call),
        quantize_row_(quantize_row),
        nontemporal_(bytes_of(0) >= 1024 && call.rows * bytes_of(0) >= kMinNontemporalBytes) {}

  void scatter_rows(const RowCopy& row) {
    if (!row.active) return;
    if (row.record_out != nullptr) {
      scatter_part(row.record, row.task.token, {}, call_.destination_at(row.record_out));
    }
    for (int32_t i = 0; i < row.task.count; ++i) {
      scatter_part(row.record, row.task.token, {},
                   call_.destination_for(call_.plan.route.target(row.task, i).row), nontemporal_);
    }
  }

  void scatter_part(const std::byte* record, int32_t token, Part part, const Destination& to,
                    bool nontemporal = false) {
    if (to.data == nullptr) return;
    const Quantizer& quantizer = call_.quantizer;
    Part::Range data = part.of(bytes_of(0), Quantizer::kUnit);
    Part::Range scales = part.of(bytes_of(1), 4);
    if (record == nullptr && quantizer.active()) {
      const Part::Range channels = part.of(quantizer.columns, Quantizer::kUnit);
      if (channels.begin == channels.end) return;
      record = quantized(token, channels);
      const auto scale_at = [&](int32_t channel) {
        return channel == quantizer.columns ? bytes_of(1)
                                            : channel / quantizer.block() * quantizer.scale_bytes();
      };
      data = {quantizer.data_bytes(channels.begin), quantizer.data_bytes(channels.end)};
      scales = {scale_at(channels.begin), scale_at(channels.end)};
    }
    const std::byte* from = call_.fields[0].source(record, token) + data.begin;
    if (nontemporal) {
      nontemporal_copy(to.data + data.begin, from, data.end - data.begin);
    } else {
      std::memcpy(to.data + data.begin, from, data.end - data.begin);
    }
    const int32_t run = to.word_stride == 4 ? bytes_of(1) : 4;
    for (int32_t at = scales.begin; at < scales.end; at += run) {
      std::memcpy(to.scales + ScaleMap::within(at, to.word_stride),
                  call_.fields[1].source(record, token) + at, min(run, scales.end - at));
    }
  }

  template <class GetDestination>
  void gather_part(const std::byte* record, Part part, GetDestination destination) {
    scatter_part(record, 0, part, destination());
  }

  static void prefetch(int32_t /*token*/, Part /*part*/) {}
  static void flush(bool /*wrote*/) {}
  static void drain() { end_nontemporal_copies(); }

 private:
  int32_t bytes_of(int field) const { return static_cast<int32_t>(call_.fields[field].bytes); }

  /// A token's destinations come one after another, so the last quantised record is cached.
  const std::byte* quantized(int32_t token, Part::Range channels) {
    if (const std::pair wanted{token, channels.begin}; std::exchange(cached_, wanted) != wanted) {
      record_.resize(call_.record_bytes);
      quantize_row_(call_.quantizer, call_.fields[0].source(nullptr, token), channels, record_.data(),
                    record_.data() + call_.fields[1].offset, bytes_of(1));
    }
    return record_.data();
  }

  const DispatchCall& call_;
  QuantizeRow quantize_row_;
  bool nontemporal_;  ///< Not for short rows, which would mostly fill only parts of cache lines.
  std::vector<std::byte> record_;
  std::pair<int32_t, int32_t> cached_{-1, 0};
};

class CpuReducer {
 public:
  static constexpr Quantizes kQuantizes = Quantizes::kIfAsked;

  CpuReducer(const CombineCall& call, SumRows sum_rows, QuantizeRow quantize_row)
      : call_(call), sum_rows_(sum_rows), quantized_sum_(call.quantized_record(), sum_rows, quantize_row) {}

  template <Sum kSum, class OperandOf>
  void reduce(int32_t count, OperandOf operand_of, std::byte* output, Part part) {
    operands_.clear();
    for (int32_t i = 0; i < count; ++i) {
      if (const Operand operand = operand_of(i); operand.row != nullptr) operands_.push_back(operand);
    }
    if (call_.quantized) return quantized_sum_.reduce(kSum, operands_, output, part);
    const auto [begin, end] = part.of(static_cast<int32_t>(call_.row_bytes), kSumUnit);
    for (Operand& operand : operands_) operand.row += begin;
    if (kSum == Sum::kPartial && operands_.size() == 1 && operands_[0].weight == 1) {
      std::memcpy(output + begin, operands_[0].row, end - begin);
    } else {
      sum(output + begin, end - begin);
    }
  }

  void sum_partials(const PartialOperand& operand, Part part) {
    reduce<Sum::kPartial>(
        1,
        [&](int32_t /*i*/) {
          return Operand{operand.row, operand.weight};
        },
        operand.output, part);
  }
  static void flush() {}

  template <class Warp, class OperandOf>
  void write_tagged(Warp& warp, int32_t count, OperandOf operand_of, std::byte* pieces, Part part,
                    uint32_t tag) {
    const auto [begin, end] = part.of(static_cast<int32_t>(call_.row_bytes), TaggedPiece::kRowBytes);
    operands_.clear();
    for (int32_t i = 0; i < count; ++i) operands_.emplace_back(operand_of(i)).row += begin;
    vectors_.assign((end - begin) / 16 + 2, {});
    sum(reinterpret_cast<std::byte*>(vectors_.data()), end - begin);
    for (int32_t offset = begin; offset < end; offset += 16) {
      const Vector* vector = vectors_.data() + (offset - begin) / 16;
      const TaggedVector place(offset);
      warp.store_atomic(place.head(pieces), {{vector->words[0], vector->words[1], vector->words[2]}, tag});
      if (!place.writes_tail()) continue;
      warp.store_atomic(place.tail(pieces),
                        {{vector[0].words[3], vector[1].words[3], vector[2].words[3]}, tag});
    }
  }

  template <class Warp, class OperandOf, class Wait>
  bool sum_tagged(Warp& warp, int32_t count, OperandOf operand_of, std::byte* output, Part part, uint32_t tag,
                  Wait wait) {
    const auto [begin, end] = part.of(static_cast<int32_t>(call_.row_bytes), TaggedPiece::kRowBytes);
    operands_.clear();
    vectors_.resize(static_cast<size_t>(count) * (end - begin) / 16);
    Vector* next = vectors_.data();
    for (int32_t i = 0; i < count; ++i) {
      const Operand operand = operand_of(i);
      if (operand.row == nullptr) continue;
      operands_.emplace_back(operand).row =
          operand.in_ring ? reinterpret_cast<std::byte*>(next) : operand.row + begin;
      for (int32_t offset = begin; operand.in_ring && offset < end;) {
        const TaggedVector place(offset);
        const Tagged head = warp.load_atomic(place.head(operand.row));
        const Tagged tail = warp.load_atomic(place.tail(operand.row));
        if (head.tag == tag && tail.tag == tag) {
          *next++ = place.join(head, tail);
          offset += 16;
        } else if (!wait(i)) {
          return false;
        }
      }
    }
    sum(output + begin, end - begin);
    return true;
  }

 private:
  void sum(std::byte* output, int32_t bytes) const {
    sum_rows_(call_.type, operands_.data(), operands_.data() + operands_.size(), output, bytes);
  }

  const CombineCall& call_;
  SumRows sum_rows_;
  QuantizedSum quantized_sum_;
  std::vector<Operand> operands_;
  std::vector<Vector> vectors_;  ///< Tagged rows without their tags.
};

/// What kernels/dispatch.hpp and combine.hpp make their row operations with. One kind serves both modes.
struct CpuRows {
  QuantizeRow quantize_row;
  SumRows sum_rows;

  CpuScatter scatter(const DispatchCall& call) const { return {call, quantize_row}; }
  CpuScatter bulk_scatter(const DispatchCall& call) const { return scatter(call); }
  CpuReducer reducer(const CombineCall& call) const { return {call, sum_rows, quantize_row}; }
  CpuReducer bulk_reducer(const CombineCall& call) const { return reducer(call); }
};

}  // namespace ferry
