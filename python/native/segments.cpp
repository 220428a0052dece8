// The two functions behind `Exchange.pool`, from which torch's caching allocator gets its segments and to
// which it returns them. Torch calls them under its own lock, so they take neither the GIL nor an exchange's.
#include <nanobind/stl/pair.h>

#include "bindings.hpp"

#ifdef FERRY_WITH_CUDA
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "backend/cuda/runtime.hpp"
#endif

namespace ferry {
namespace {

#ifdef FERRY_WITH_CUDA
/// Torch puts tensors of up to 1 MiB in segments of this size. They gain little from a direct combine, and
/// are often a library's state, which must outlast the window. So they get ordinary memory.
constexpr size_t kSmallSegmentBytes = 2 << 20;

/// What one `torch.cuda.MemPool` allocates from.
struct SegmentSource {
  DirectMemory memory;
  int device = 0;
  cudaStream_t stream = nullptr;  ///< Outside a graph, the only one that may get window memory.
  bool for_graph = false;
  std::atomic<bool> overflowed = false;  ///< Whether a segment found no room that an empty pool would have.
};

struct Segment {
  Buffer memory;                        ///< Null once it is reclaimed.
  std::weak_ptr<SegmentSource> source;  ///< Of window memory.
  int device = 0;
  cudaStream_t stream = nullptr;
  bool may_be_spare = false;
  bool in_window = false;
};

/// All the segments that torch holds.
struct SegmentTable {
  /// It is never destroyed, since torch may free memory while the process exits.
  static SegmentTable& get() {
    static auto* const kTable = new SegmentTable;
    return *kTable;
  }

  std::mutex mutex;
  std::multimap<void*, Segment> segments;  ///< An address repeats only after it was reclaimed.
  Segment spare;  ///< The last small one that was freed. Most GEMMs need one, and the driver takes long.
};

/// The sources that this thread has entered. Torch allocates from the last.
thread_local std::vector<std::shared_ptr<SegmentSource>> entered_sources;

/// Null if the GPU is full. A graph's memory must not come in stream order, which would be captured.
Buffer ordinary_memory(size_t bytes, int device, cudaStream_t stream, bool for_graph) {
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  if ((for_graph ? cudaMalloc(&memory, bytes) : cudaMallocAsync(&memory, bytes, stream)) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  return {memory, [device, stream, for_graph](void* allocated) {
            const DeviceScope freeing(device);
            const RelaxedCapture still_relaxed;
            for_graph ? cudaFree(allocated) : cudaFreeAsync(allocated, stream);
          }};
}

void* allocate_segment(size_t bytes, int device, cudaStream_t stream) {
  // The last source is another device's if the contexts of two exchanges are nested.
  const auto found = std::find_if(entered_sources.rbegin(), entered_sources.rend(),
                                  [&](const auto& each) { return each->device == device; });
  if (found == entered_sources.rend()) return nullptr;
  SegmentSource& source = **found;
  const auto size = static_cast<std::int64_t>(bytes);
  Segment segment{nullptr, {}, device, stream, bytes <= kSmallSegmentBytes && !source.for_graph};
  SegmentTable& table = SegmentTable::get();
  const std::scoped_lock lock(table.mutex);
  if (bytes > kSmallSegmentBytes && size <= source.memory.bytes &&
      (source.for_graph || stream == source.stream)) {
    segment.memory = source.memory.allocate_segment(size);
    if (segment.memory) {
      segment.source = *found;
      segment.in_window = true;
    } else {
      source.overflowed = true;
    }
  }
  if (segment.may_be_spare && table.spare.device == device && table.spare.stream == stream) {
    segment.memory = std::move(table.spare.memory);
  }
  if (!segment.memory) segment.memory = ordinary_memory(bytes, device, stream, source.for_graph);
  void* address = segment.memory.get();
  if (address != nullptr) table.segments.emplace(address, std::move(segment));
  return address;
}

void free_segment(void* address, size_t /*bytes*/, int /*device*/, cudaStream_t /*stream*/) {
  SegmentTable& table = SegmentTable::get();
  const std::scoped_lock lock(table.mutex);
  // Of equal addresses the oldest goes, so the memory stays until torch has let go of all of them.
  const auto entry = table.segments.lower_bound(address);
  if (entry == table.segments.end() || entry->first != address) return;
  Segment& segment = entry->second;
  // A tensor that outlived its pool may be the window's last user, and unmapping waits for no kernel.
  if (segment.in_window && segment.memory && segment.source.expired()) {
    const DeviceScope scope(segment.device);
    cudaDeviceSynchronize();
  }
  if (segment.may_be_spare) table.spare = std::move(segment);
  table.segments.erase(entry);
}

/// Python's handle of a source.
class Segments {
 public:
  Segments(const DirectMemory& memory, int device, Address stream, bool for_graph) {
    source_->memory = memory;
    source_->device = device;
    source_->stream = pointer<CUstream_st>(stream);
    source_->for_graph = for_graph;
  }

  void enter() const { entered_sources.push_back(source_); }
  void leave() const { std::erase(entered_sources, source_); }
  bool overflowed() const { return source_->overflowed; }

  /// Takes back window memory that torch still caches, and will never use again. It makes no CUDA call.
  void reclaim(Address address) const {
    SegmentTable& table = SegmentTable::get();
    const std::scoped_lock lock(table.mutex);
    for (auto [entry, end] = table.segments.equal_range(pointer(address)); entry != end; ++entry) {
      if (entry->second.source.lock() == source_) entry->second.memory.reset();
    }
  }

 private:
  std::shared_ptr<SegmentSource> source_ = std::make_shared<SegmentSource>();
};

std::uint64_t capture_id(int device, Address stream) {
  const DeviceScope scope(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(pointer<CUstream_st>(stream), &status, &id), "inspecting the stream");
  return id;
}
#endif

}  // namespace

void define_segments(nb::module_& module) {
  nb::class_<DirectMemory>(module, "DirectMemory")
      .def_ro("bytes", &DirectMemory::bytes)
      .def("holds", [](const DirectMemory& self, Address address) {
        return address - reinterpret_cast<Address>(self.begin) < static_cast<Address>(self.bytes);
      });
#ifdef FERRY_WITH_CUDA
  nb::class_<Segments>(module, "Segments")
      .def(nb::init<const DirectMemory&, int, Address, bool>())
      .def("enter", &Segments::enter)
      .def("leave", &Segments::leave)
      .def("reclaim", &Segments::reclaim)
      .def_prop_ro("overflowed", &Segments::overflowed);
  module.def("segment_functions", [] {
    return std::pair(reinterpret_cast<Address>(&allocate_segment), reinterpret_cast<Address>(&free_segment));
  });
  module.def("capture_id", capture_id);
#endif
}

}  // namespace ferry
