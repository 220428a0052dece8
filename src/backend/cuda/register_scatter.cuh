// A dispatch's `Scatter` that copies through registers: a warp reads a part of one row, and writes it to each
// lane's destination. It serves low-latency calls, where the start-up time of the bulk copy engine (TMA)
// would show, and whatever that engine cannot copy.
#pragma once

#include "backend/cuda/quantize.cuh"

namespace ferry {

/// Collective. `store(to, value, lane)` writes to the destination of a lane.
template <class Unit, int kInFlight, class Load, class Store>
FERRY_WORK void copy_units(const std::byte* from, Part::Range range, std::byte* mine, Load load,
                           Store store) {
  constexpr int32_t kStride = CudaWarp::kLanes * sizeof(Unit);
  const uint32_t destinations = CudaWarp::ballot(mine != nullptr);
  FERRY_ROLLED
  for (int32_t base = range.begin; base < range.end; base += kInFlight * kStride) {
    const int32_t offset = base + CudaWarp::lane() * static_cast<int32_t>(sizeof(Unit));
    const int32_t left = range.end - offset;
    Unit values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      values[i] =
          i * kStride < left ? load(reinterpret_cast<const Unit*>(from + offset + i * kStride)) : Unit{};
    }
    FERRY_ROLLED
    for (uint32_t rest = destinations; rest != 0; rest &= rest - 1) {
      std::byte* to = CudaWarp::shuffle(mine, lowest_bit(rest)) + offset;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i * kStride < left) store(at_offset<Unit>(to, i * kStride), values[i], lowest_bit(rest));
      }
    }
  }
}

template <class Unit>
FERRY_WORK void copy_units(const std::byte* from, Part::Range range, std::byte* mine) {
  copy_units<Unit, sizeof(Unit) == 1 ? 4 : 8>(
      from, range, mine, [](const Unit* unit) { return ptx::load_once(unit); },
      [](Unit* to, Unit value, int /*lane*/) { ptx::store_once(to, value); });
}

/// Stands in for the bulk copy engine before SM90, with the same L2 hints. `in_ring` says that the row is
/// read from a ring. Lane 0's destination may be in a ring too.
FERRY_WORK void copy_with_cache_hints(const std::byte* from, bool in_ring, Part::Range range,
                                      std::byte* mine) {
  const uint64_t briefly = ptx::cache_policy(ptx::Keep::kBriefly);
  const uint64_t normally = ptx::cache_policy(ptx::Keep::kNormally);
  copy_units<uint4, 14>(
      from, range, mine,
      [&](const uint4* unit) { return ptx::load_with(unit, in_ring ? normally : briefly); },
      [&](uint4* to, uint4 value, int lane) { ptx::store_with(to, value, lane == 0 ? normally : briefly); });
}

// The rare cases are not inlined, since a kernel calls the scatter from several places.

__device__ __noinline__ inline void copy_misaligned(const std::byte* from, Part::Range range, std::byte* mine,
                                                    uintptr_t bits) {
  if (CudaWarp::ballot(bits % 4 != 0) == 0) return copy_units<uint32_t>(from, range, mine);
  if (CudaWarp::ballot(bits % 2 != 0) == 0) return copy_units<uint16_t>(from, range, mine);
  copy_units<uint8_t>(from, range, mine);
}

__device__ __noinline__ inline void copy_scale_bytes(const std::byte* from, Part::Range range,
                                                     Destination mine) {
  for (uint32_t rest = CudaWarp::ballot(mine.data != nullptr); rest != 0; rest &= rest - 1) {
    const Destination to = CudaWarp::shuffle(mine, lowest_bit(rest));
    for (int32_t byte = range.begin + CudaWarp::lane(); byte < range.end; byte += CudaWarp::kLanes) {
      to.scales[ScaleMap::within(byte, to.word_stride)] = from[byte];
    }
  }
}

__device__ __noinline__ inline void copy_record_out_of_line(const std::byte* record, Part part,
                                                            Destination mine, int64_t scales_offset,
                                                            int32_t row_bytes, int32_t scale_bytes) {
  const Part::Range range = part.of(row_bytes, Quantizer::kUnit);
  row_bytes % 16 == 0 ? copy_units<uint4>(record, range, mine.data)
                      : copy_misaligned(record, range, mine.data, row_bytes);
  copy_scale_bytes(record + scales_offset, part.of(scale_bytes, 4), mine);
}

__device__ __noinline__ inline void quantize_out_of_line(Quantizer quantizer, const std::byte* row,
                                                         Part::Range range, int32_t scale_bytes,
                                                         Destination mine) {
  quantize_row(quantizer, row, range, scale_bytes, mine, false);
}

/// `kHighThroughput` says whether it serves a high-throughput call.
template <Scope kScope, bool kHighThroughput = false>
class CudaRegisterScatter {
 public:
  FERRY_WORK explicit CudaRegisterScatter(const DispatchCall& call) : call_(call) {}

  FERRY_WORK bool quantizes(const std::byte* record) const {
    return record == nullptr && call_.quantizer.active();
  }

  /// Of this rank's own input.
  FERRY_WORK void prefetch(int32_t token, Part part) const {
    const int32_t size = call_.quantizer.active() ? call_.quantizer.element_bytes() : 1;
    const Part::Range range =
        part.of(call_.quantizer.active() ? call_.quantizer.columns : bytes_of(0), kUnit);
    CudaWarp::prefetch(call_.fields[0].source(nullptr, token) + range.begin * size,
                       (range.end - range.begin) * size);
  }

  template <class GetDestination>
  FERRY_WORK void gather_part(const std::byte* record, Part part, GetDestination destination) const {
    constexpr int kInFlight = 14;
    constexpr int kWords = 4;
    constexpr int32_t kStride = CudaWarp::kLanes * 16;
    const Part::Range words = part.of(bytes_of(1), 4);
    // Wider routings mostly have no destination in a batch of columns.
    if (!call_.aligned || call_.plan.route.shape.num_topk > CudaWarp::kLanes ||
        words.end - words.begin > kWords * 4 * CudaWarp::kLanes) {
      const Destination mine = destination();
      if (CudaWarp::ballot(mine.data != nullptr) != 0)
        copy_record_out_of_line(record, part, mine, call_.fields[1].offset, bytes_of(0), bytes_of(1));
      return;
    }
    const Part::Range range = part.of(bytes_of(0), kUnit);
    const int32_t word_at = words.begin + CudaWarp::lane() * 4;
    uint32_t scales[kWords];
    uint4 values[kInFlight];
    int32_t offset = range.begin + CudaWarp::lane() * 16;
    const auto load = [&] {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        values[i] =
            offset + i * kStride < range.end
                ? ptx::load_once(reinterpret_cast<const uint4*>(record + offset) + i * CudaWarp::kLanes)
                : uint4{};
      }
    };
    load();
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const auto* word =
          reinterpret_cast<const uint32_t*>(record + call_.fields[1].offset + word_at) + i * CudaWarp::kLanes;
      scales[i] = word_at + i * 4 * CudaWarp::kLanes < words.end ? ptx::load_once(word) : 0;
    }

    const Destination mine = destination();
    const uint32_t lanes = CudaWarp::ballot(mine.data != nullptr);
    FERRY_ROLLED
    for (uint32_t rest = words.begin < words.end ? lanes : 0; rest != 0; rest &= rest - 1) {
      std::byte* to = CudaWarp::shuffle(mine.scales, lowest_bit(rest));
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int32_t at = word_at + i * 4 * CudaWarp::kLanes;
        if (at < words.end)
          ptx::store_once(at_offset<uint32_t>(to, (at >> 2) * call_.scale_map.word_stride), scales[i]);
      }
    }
    FERRY_ROLLED
    for (;;) {
      FERRY_ROLLED
      for (uint32_t rest = lanes; rest != 0; rest &= rest - 1) {
        auto* to = at_offset<uint4>(CudaWarp::shuffle(mine.data, lowest_bit(rest)), offset);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (offset + i * kStride < range.end) ptx::store_once(to + i * CudaWarp::kLanes, values[i]);
        }
      }
      offset += kInFlight * kStride;
      if (offset - CudaWarp::lane() * 16 >= range.end || lanes == 0) break;
      load();
    }
  }

  /// `data` and `scales` say which fields to copy. Quantising always writes both.
  FERRY_WORK void scatter_part(const std::byte* record, int32_t token, Part part, const Destination& mine,
                               bool data = true, bool scales = true) const {
    const std::byte* from = call_.fields[0].source(record, token);
    if (quantizes(record)) {
      const Part::Range range = part.of(call_.quantizer.columns, kUnit);
      if (range.end - range.begin > kUnit) prefetch(token, part);
      if constexpr (!kHighThroughput || kScope == Scope::kHighThroughput || kScope == Scope::kBuffered)
        return quantize_row<kHighThroughput>(call_.quantizer, from, range, bytes_of(1), mine, call_.aligned);
      return quantize_out_of_line(call_.quantizer, from, range, bytes_of(1), mine);
    }

    // The first word of scales is on its way while the data moves.
    const std::byte* scales_from = call_.fields[1].source(record, token);
    const Part::Range words = scales && bytes_of(1) > 0 ? part.of(bytes_of(1), 4) : Part::Range{0, 0};
    const bool whole_words =
        call_.aligned || (reinterpret_cast<uintptr_t>(scales_from) | bytes_of(1)) % 4 == 0;
    int32_t at = words.begin + CudaWarp::lane() * 4;
    const auto load_word = [&] {
      return whole_words && at < words.end
                 ? ptx::load_once(reinterpret_cast<const uint32_t*>(scales_from + at))
                 : 0;
    };
    uint32_t word = load_word();
    if (data) copy(from, record != nullptr, part.of(bytes_of(0), kUnit), mine.data);
    if (words.begin == words.end) return;
    if (!whole_words) return copy_scale_bytes(scales_from, words, mine);

    const uint32_t destinations = CudaWarp::ballot(mine.data != nullptr);
    FERRY_ROLLED
    for (int32_t base = words.begin; base < words.end; base += CudaWarp::kLanes * 4) {
      const int32_t here = at;
      const uint32_t value = word;
      at += CudaWarp::kLanes * 4;
      word = load_word();
      FERRY_ROLLED
      for (uint32_t rest = destinations; rest != 0; rest &= rest - 1) {
        std::byte* to = CudaWarp::shuffle(mine.scales, lowest_bit(rest));
        const int64_t stride = CudaWarp::shuffle(mine.word_stride, lowest_bit(rest));
        if (here < words.end) ptx::store_once(at_offset<uint32_t>(to, here / 4 * stride), value);
      }
    }
  }

 private:
  static constexpr int32_t kUnit = Quantizer::kUnit;

  FERRY_WORK int32_t bytes_of(int field) const { return static_cast<int32_t>(call_.fields[field].bytes); }

  FERRY_WORK void copy(const std::byte* from, bool in_ring, Part::Range range, std::byte* mine) const {
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(mine) | bytes_of(0);
    if (!call_.aligned && CudaWarp::ballot(bits % 16 != 0) != 0)
      return copy_misaligned(from, range, mine, bits);
    if constexpr (kHighThroughput && !ptx::kHasBulkCopy)
      return copy_with_cache_hints(from, in_ring, range, mine);
    copy_units<uint4>(from, range, mine);
  }

  const DispatchCall& call_;
};

}  // namespace ferry
