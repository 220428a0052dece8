// Reads a fuzzer's input, and reports a broken invariant.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

namespace ferry::fuzz {

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// Past its end, it gives zeros.
class Input {
 public:
  Input(const std::uint8_t* data, std::size_t size) : left_(reinterpret_cast<const char*>(data), size) {}

  bool empty() const { return left_.empty(); }
  std::string_view rest() const { return left_; }

  template <class T>
  T take() {
    T value{};
    left_.remove_prefix(left_.copy(reinterpret_cast<char*>(&value), sizeof value));
    return value;
  }

  template <class T>
  std::vector<T> take_all() {
    std::vector<T> values;
    while (left_.size() >= sizeof(T)) values.push_back(take<T>());
    return values;
  }

 private:
  std::string_view left_;
};

/// A change to one field of a valid record. Records made from nothing would hardly pass the first check.
struct [[gnu::packed]] Patch {
  enum How : std::uint8_t { kSetByte, kSetShort, kSetWord, kAddToWord };

  std::uint8_t how;
  std::uint16_t offset;
  std::int32_t value;

  /// All magnitudes are equally likely, so that many values are just within or beyond a bound.
  std::int32_t number() const { return value >> how / 4 % 32; }

  void apply(std::span<std::byte> record) const {
    const int kind = how % 4;
    const std::size_t width = std::min(1 << kind, 4);
    if (record.size() < width) return;
    std::byte* field = &record[offset % (record.size() / width) * width];
    std::uint32_t word = 0;
    std::memcpy(&word, field, width);
    word = kind == kAddToWord ? word + value % 4 : number();
    std::memcpy(field, &word, width);
  }
};

}  // namespace ferry::fuzz
