// CPU windows: anonymous files, which only their owner can open and which go with their last mapping.
#pragma once

#include "bootstrap/windows.hpp"

namespace ferry {

class SharedMemory final : public WindowMemory {
 public:
  Created create(std::int64_t bytes) override;
  Mapping open(const WindowHandle& handle, const Descriptor& descriptor) override;
};

}  // namespace ferry
