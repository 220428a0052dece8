// CPU windows: anonymous files, which only their owner can open and which go with their last mapping.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "bootstrap/windows.hpp"
#include "common/portable.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {

class SharedMemory final : public WindowMemory {
 public:
  Created create(std::int64_t bytes) override {
    // Pages come on first use, so the kernel would accept a size that it can never provide.
    struct sysinfo machine {};
    if (sysinfo(&machine) == 0 && static_cast<uint64_t>(bytes) / machine.mem_unit > machine.totalram) {
      throw Error(concat("a window of ", bytes, " bytes exceeds this machine's ",
                         machine.totalram * machine.mem_unit,
                         " bytes of memory; lower max_tokens or direct_bytes"));
    }
    Created created;
    created.handle.bytes = round_up(bytes, sysconf(_SC_PAGESIZE));
    created.descriptor = Descriptor(memfd_create("ferry-window", MFD_CLOEXEC));
    if (!created.descriptor) throw_system_error("memfd_create");
    if (fchmod(created.descriptor.get(), S_IRUSR | S_IWUSR) != 0) throw_system_error("fchmod");
    if (ftruncate(created.descriptor.get(), created.handle.bytes) != 0) {
      throw_system_error(concat("sizing a window of ", bytes, " bytes"), "raise ulimit -f");
    }
    created.mapping = open(created.handle, created.descriptor);
    return created;
  }

  Mapping open(const WindowHandle& handle, const Descriptor& descriptor) override {
    void* base = mmap(nullptr, handle.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor.get(), 0);
    if (base == MAP_FAILED) {
      throw_system_error(concat("mapping a window of ", handle.bytes, " bytes"),
                         "lower max_tokens or raise ulimit -v");
    }
    return {static_cast<std::byte*>(base),
            [bytes = handle.bytes](std::byte* mapped) { munmap(mapped, bytes); }};
  }
};

}  // namespace ferry
