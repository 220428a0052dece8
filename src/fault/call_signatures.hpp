// The arguments that all ranks must agree on. Calls compare only a hash of them: see signature.hpp. Each rank
// keeps what its hashes stand for, so that after a mismatch the error can name the argument.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <queue>
#include <span>
#include <string>
#include <unordered_map>

namespace ferry {

struct Agreed {
  const char* name;
  std::int64_t value;
  std::span<const char* const> words{};  ///< A word for each value, or none to show a number.
};

inline constexpr const char* kFlagWords[] = {"false", "true"};
inline constexpr const char* kTypeWords[] = {"a 1-byte type", "BF16", "FP16", "FP32"};
enum Operation : std::int64_t { kDispatch, kRepeat, kCombine };
inline constexpr const char* kOperationWords[] = {"a dispatch", "a dispatch with a route", "a combine"};

std::uint64_t hash_of(std::initializer_list<std::int64_t> values);

class CallSignatures {
 public:
  /// Only the thread that makes the call may use this. `more` is `DispatchArgs::agreed`.
  std::uint64_t sign(std::initializer_list<Agreed> arguments, const std::string& more = "");
  /// Returns "name=value;" for each argument, or nothing if this rank made no such call. It is thread-safe.
  /// `scale_change` is as in `State::global_scales`, and may be that of an earlier call.
  std::string describe(std::uint64_t signature, std::uint32_t scale_change) const;

 private:
  /// Most programs make a few kinds of call. With more, an error in an old graph may name no argument.
  static constexpr size_t kMaxKept = 128;

  mutable std::mutex mutex_;  ///< The thread that adds descriptions reads them without it.
  std::unordered_map<std::uint32_t, std::string> descriptions_;
  std::queue<std::uint32_t> by_age_;
};

/// The first argument in which two ranks' descriptions differ, with both values. Empty if there is none.
std::string first_difference(int rank, const std::string& description, int other_rank,
                             const std::string& other);

}  // namespace ferry
