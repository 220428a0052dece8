// Collective set-up steps. Each is one all-gather, which all ranks pass or fail together.
#pragma once

#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "common/text.hpp"
#include "ferry/error.hpp"
#include "ferry/group.hpp"

namespace ferry {

/// This is thrown on every rank at the same step, so the group can still be used for another attempt.
class SetupError : public Error {
 public:
  explicit SetupError(const std::string& message) : Error(message) {}
  SetupError(size_t rank, const std::string& cause)
      : Error(concat("set-up failed on rank ", rank, ": ", cause)), cause_bytes_(cause.size()) {}

  /// The message without the rank, for a step that one rank runs alone.
  std::string cause() const {
    const std::string message = what();
    return cause_bytes_ != 0 ? message.substr(message.size() - cause_bytes_) : message;
  }

 private:
  size_t cause_bytes_ = 0;
};

/// Runs `step` and gathers its results. If it throws on any rank, all ranks throw the same error.
inline std::vector<std::string> agree_on_bytes(const Group& group, const std::function<std::string()>& step) {
  constexpr char kPassed = '+';
  constexpr char kFailed = '-';
  std::string mine;
  try {
    mine = kPassed + step();
  } catch (const std::exception& error) {
    mine = kFailed + std::string(error.what());
  }
  std::vector<std::string> all = group.all_gather(mine);
  if (all.size() != static_cast<size_t>(group.size)) {
    throw Error(
        concat("the group's all_gather returned ", all.size(), " entries for ", group.size, " ranks"));
  }
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const bool passed = all[rank].starts_with(kPassed);
    all[rank].erase(0, 1);
    if (!passed) throw SetupError(rank, all[rank]);
  }
  return all;
}

template <class Step>
auto agree(const Group& group, Step step) {
  using Record = decltype(step());
  if constexpr (std::is_void_v<Record>) {
    agree_on_bytes(group, [&] {
      step();
      return std::string();
    });
  } else {
    static_assert(std::is_trivially_copyable_v<Record>);
    std::vector<Record> records;
    for (const std::string& bytes : agree_on_bytes(group, [&] {
           const Record record = step();
           return std::string(reinterpret_cast<const char*>(&record), sizeof record);
         })) {
      if (bytes.size() != sizeof(Record)) {
        throw SetupError(concat("rank ", records.size(), " sent a set-up record of ", bytes.size(),
                                " bytes, not ", sizeof(Record),
                                "; run the same version of Ferry on all ranks"));
      }
      std::memcpy(&records.emplace_back(), bytes.data(), sizeof(Record));
    }
    return records;
  }
}

}  // namespace ferry
