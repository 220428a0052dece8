// The `Scatter` of a high-throughput dispatch on CUDA: it reads a row once, and writes all its destinations.
//
// Each lane that has a buffer drives the bulk copy engine (TMA) for one row. Stores are left in flight, so
// they complete while the warp fetches its next tasks. The whole warp works through registers instead to
// quantise a row, and to copy a field that the engine cannot: one misaligned or strided, or any before SM90.
#pragma once

#include "backend/cuda/geometry.hpp"
#include "backend/cuda/register_scatter.cuh"

namespace ferry {

template <Scope kScope>
class CudaBulkScatter {
 public:
  FERRY_WORK CudaBulkScatter(const DispatchCall& call, const ScatterGeometry& geometry, std::byte* shared)
      : call_(call), geometry_(geometry), register_scatter_(call) {
    const int index = CudaWarp::warp() * geometry.buffers + CudaWarp::lane();
    const int buffers = geometry.warps * geometry.buffers;
    buffer_ = ptx::shared_address(shared) + index * geometry.piece_bytes;
    barrier_ = ptx::shared_address(shared) + buffers * geometry.piece_bytes + index * kBarrierBytes;
    if (CudaWarp::lane() < geometry.buffers) ptx::barrier_init(barrier_);
  }

  FERRY_WORK void scatter_rows(const RowCopy& row_copy) {
    const bool active = row_copy.active && (row_copy.task.count > 0 || row_copy.record_out != nullptr);
    const bool quantized = register_scatter_.quantizes(row_copy.record);
    scatter_by_warp(row_copy, CudaWarp::ballot(active && (quantized || by_warp(0) || by_warp(1))));
    if constexpr (ptx::kHasBulkCopy) {
      RowCopy mine = row_copy;
      mine.active = active && !quantized;
      FERRY_ROLLED
      for (uint32_t lanes = geometry_.buffers > 0 ? CudaWarp::ballot(mine.active) : 0; lanes != 0;) {
        if (mine.active && CudaWarp::lane() < geometry_.buffers) copy_in_bulk(mine);
        CudaWarp::sync();
        lanes = static_cast<uint32_t>(uint64_t{lanes} >> geometry_.buffers);
        if (lanes == 0) break;
        mine = CudaWarp::shuffle(mine, (CudaWarp::lane() + geometry_.buffers) % CudaWarp::kLanes);
        mine.active = (lanes >> CudaWarp::lane() & 1) != 0;
      }
    }
  }

  /// The loads ended at their barrier. The proxy fence lets the release that follows cover both them
  /// and the stores.
  FERRY_WORK void flush(bool wrote) {
    if (wrote) ptx::bulk_wait_written();
    ptx::fence_bulk_global();
  }

  FERRY_WORK void drain() { flush(true); }

 private:
  /// The part of a field that lies in one piece of a record.
  struct Overlap {
    int64_t in_field;
    uint32_t in_buffer;
    uint32_t bytes;
  };

  FERRY_WORK Overlap part_of(int field, int64_t piece_begin) const {
    const int64_t offset = call_.fields[field].offset;
    const int64_t begin = max(offset, piece_begin);
    const int64_t end = min(offset + geometry_.bulk_bytes[field], piece_begin + geometry_.piece_bytes);
    return {begin - offset, buffer_ + static_cast<uint32_t>(begin - piece_begin),
            static_cast<uint32_t>(max<int64_t>(0, end - begin))};
  }

  FERRY_WORK void copy_in_bulk(const RowCopy& row_copy) {
    const Task& task = row_copy.task;
    // A row in a ring is read by several ranks. Inputs and outputs pass through L2 once.
    const uint64_t used_once = ptx::cache_policy(ptx::Keep::kBriefly);
    const uint64_t in_ring = ptx::cache_policy(ptx::Keep::kNormally);
    const uint64_t loaded = row_copy.record != nullptr ? in_ring : used_once;
    // Extends the acquire of the row's flag, or of its ring slot, to the copies below.
    ptx::fence_bulk_global();
    const int64_t end = geometry_.bulk_bytes[1] > 0 ? call_.fields[1].offset + geometry_.bulk_bytes[1]
                                                    : geometry_.bulk_bytes[0];
    for (int64_t begin = 0; begin < end; begin += geometry_.piece_bytes) {
      const Overlap parts[kFields] = {part_of(0, begin), part_of(1, begin)};
      const auto for_each_part = [&](auto action) {
#pragma unroll
        for (int i = 0; i < kFields; ++i) {
          if (parts[i].bytes > 0) action(call_.fields[i], parts[i]);
        }
      };
      ptx::bulk_wait_read();
      const LinkTrip trip(CudaClock{});
      ptx::barrier_expect(barrier_, parts[0].bytes + parts[1].bytes);
      for_each_part([&](const Field& field, const Overlap& part) {
        ptx::bulk_load(part.in_buffer, row_copy.source(field) + part.in_field, part.bytes, barrier_, loaded);
      });
      int32_t row = task.count > 0 ? call_.plan.route.target(task, 0).row : 0;
      ptx::barrier_wait(barrier_, parity_);
      trip.hold(CudaClock{}, row_copy.record != nullptr);
      parity_ ^= 1;

      if (row_copy.record_out != nullptr) {
        for_each_part([&](const Field& field, const Overlap& part) {
          ptx::bulk_store(row_copy.record_out + field.offset + part.in_field, part.in_buffer, part.bytes,
                          in_ring);
        });
      }
      for (int32_t i = 1; i <= task.count; ++i) {
        const int32_t next = i < task.count ? call_.plan.route.target(task, i).row : 0;
        for_each_part([&](const Field& field, const Overlap& part) {
          ptx::bulk_store(field.output + row * field.bytes + part.in_field, part.in_buffer, part.bytes,
                          used_once);
        });
        row = next;
      }
      ptx::bulk_commit();
    }
  }

  FERRY_WORK bool by_warp(int field) const {
    return call_.fields[field].bytes != geometry_.bulk_bytes[field];
  }

  /// Each lane takes one of a row's destinations: first the record, and then the output rows.
  FERRY_WORK void scatter_by_warp(const RowCopy& mine, uint32_t lanes) const {
    FERRY_ROLLED
    for (; lanes != 0; lanes &= lanes - 1) {
      const Task task = CudaWarp::shuffle(mine.task, lowest_bit(lanes));
      const std::byte* record = CudaWarp::shuffle(mine.record, lowest_bit(lanes));
      std::byte* record_out = CudaWarp::shuffle(mine.record_out, lowest_bit(lanes));
      FERRY_ROLLED
      for (int32_t base = -1; base < task.count; base += CudaWarp::kLanes) {
        const int32_t i = base + CudaWarp::lane();
        Destination destination;
        if (i < 0 && record_out != nullptr) destination = call_.destination_at(record_out);
        if (i >= 0 && i < task.count)
          destination = call_.destination_for(call_.plan.route.target(task, i).row);
        delay_loads(CudaClock{}, record != nullptr);
        register_scatter_.scatter_part(record, task.token, {}, destination, by_warp(0), by_warp(1));
      }
    }
  }

  const DispatchCall& call_;
  const ScatterGeometry& geometry_;
  CudaRegisterScatter<kScope, true> register_scatter_;
  uint32_t buffer_;
  uint32_t barrier_;
  uint32_t parity_ = 0;
};

/// The `Rows` of kernels/dispatch.hpp.
template <Scope kScope>
struct CudaScatters {
  const ScatterGeometry& geometry;

  static FERRY_WORK CudaRegisterScatter<kScope> scatter(const DispatchCall& call) {
    return CudaRegisterScatter<kScope>(call);
  }
  FERRY_WORK CudaBulkScatter<kScope> bulk_scatter(const DispatchCall& call) const {
    return {call, geometry, CudaWarp::scratch()};
  }
};

}  // namespace ferry
