// The all-gather that carries each rank's result or error.
#include "bootstrap/agree.hpp"

namespace ferry {

std::vector<std::string> agree_on_bytes(const Group& group, const std::function<std::string()>& step) {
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
    if (!passed) throw SetupError(concat("set-up failed on rank ", rank, ": ", all[rank]));
  }
  return all;
}

}  // namespace ferry
