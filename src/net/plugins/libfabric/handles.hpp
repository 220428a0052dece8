// RAII handles for libfabric's objects, and the check of its return codes.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry::libfabric {

struct Close {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

template <class Object>
using Handle = std::unique_ptr<Object, Close>;

/// libfabric leaves a string null where it has nothing to say.
inline std::string text_of(const char* text) { return text == nullptr ? "" : text; }

inline std::string error_text(std::int64_t code) {
  return fi_strerror(static_cast<int>(code < 0 ? -code : code));
}

/// Reads one of libfabric's variables as it does itself, because no call tells what it found.
inline bool boolean_setting(const char* name, bool otherwise) {
  const std::string value = lower_case(text_of(std::getenv(name)));  // NOLINT(concurrency-mt-unsafe)
  if (value == "1" || value == "on" || value == "true" || value == "yes") return true;
  return value != "0" && value != "off" && value != "false" && value != "no" && otherwise;
}

/// The version of the interface that Ferry asks for.
inline std::uint32_t api_version() {
  // Below 1.18, efa emulates writes that the NIC could do. That version added no field to a struct that
  // Ferry fills, so older headers may ask for it too.
  const std::uint32_t wanted = std::max(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 18));
  return std::min(wanted, fi_version());
}

inline void check(std::int64_t result, std::string_view call, std::string_view remedy = {}) {
  if (result >= 0) return;
  if (result == -FI_EMFILE) remedy = "raise ulimit -n";
  throw Error(concat(call, " failed: ", error_text(result), "; ",
                     remedy.empty() ? "set FI_LOG_LEVEL=warn for libfabric's reason" : remedy));
}

}  // namespace ferry::libfabric
