// Runs a test's ranks as threads, on each kind of device.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <vector>

#include "ferry/exchange.hpp"

namespace ferry::test {

using Bytes = std::vector<std::byte>;

enum class Backend { kCpu, kWorkers, kWarps, kCuda };

/// One rank of a test: its group, its stream, and memory on its device.
class Rank {
 public:
  Rank(Backend backend, Group group);
  Rank(const Rank&) = delete;
  ~Rank();

  int index() const { return group_.rank; }
  Stream stream() const { return stream_; }
  void barrier() const { group_.all_gather(""); }

  /// Sets the device, and on a GPU a small number of SMs if there is none.
  Exchange connect(Config config, unsigned seed = 0) const;
  /// Memory that is full of junk.
  Buffer allocate(std::int64_t bytes) const;
  void write(void* to, const void* from, std::int64_t bytes) const;

  template <class T>
  Buffer upload(const std::vector<T>& values) const {
    const auto bytes = static_cast<std::int64_t>(values.size() * sizeof(T));
    Buffer buffer = allocate(bytes);
    write(buffer.get(), values.data(), bytes);
    return buffer;
  }

  template <class T = std::byte>
  std::vector<T> download(const Buffer& buffer, size_t count) const {
    std::vector<T> values(count);
    write(values.data(), buffer.get(), static_cast<std::int64_t>(count * sizeof(T)));
    return values;
  }

 private:
  Backend backend_;
  Group group_;
  Stream stream_ = nullptr;
};

/// An exception that leaves `body` fails the test.
void run_ranks(Backend backend, int ranks, const std::function<void(Rank&)>& body);

/// Skips a backend that this machine or build lacks.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  static void run(int ranks, const std::function<void(Rank&)>& body) { run_ranks(GetParam(), ranks, body); }
};

std::string backend_name(const testing::TestParamInfo<Backend>& info);

inline auto all_backends() {
  return testing::Values(Backend::kCpu, Backend::kWorkers, Backend::kWarps, Backend::kCuda);
}

/// Matches a callable that throws an `Exception` whose message has all these parts.
template <class Exception, class... Parts>
auto throws(const Parts&... parts) {
  return testing::ThrowsMessage<Exception>(testing::AllOf(testing::_, testing::HasSubstr(parts)...));
}

}  // namespace ferry::test
