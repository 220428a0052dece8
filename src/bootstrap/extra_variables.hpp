// Adds environment variables for a scope, for libraries that take some options in no other way.
#pragma once

#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "common/text.hpp"

namespace ferry {

/// `setenv` may free the array that another thread's `getenv` is reading, so this replaces the whole array
/// with a longer copy instead. The new variables come first, and so hide any of the same name.
class ExtraVariables {
 public:
  using Map = std::map<std::string, std::string>;

  explicit ExtraVariables(const Map& variables) : original_(environ) {
    if (variables.empty()) return;
    // These are never freed, because a reader may still be in a copy after the original has been restored.
    static auto& texts = *new std::set<std::string>;
    static auto& copies = *new std::set<std::vector<const char*>>;
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    std::vector<const char*> copy;
    copy.reserve(variables.size());
    for (const auto& [name, value] : variables) {
      copy.push_back(texts.insert(concat(name, '=', value)).first->c_str());
    }
    for (char** entry = original_; entry != nullptr && *entry != nullptr; ++entry) copy.push_back(*entry);
    copy.push_back(nullptr);
    environ = copy_ = const_cast<char**>(copies.insert(std::move(copy)).first->data());
  }
  ExtraVariables(const ExtraVariables&) = delete;

  ~ExtraVariables() {
    // A `setenv` in the meantime has made a new array, and may have freed the original.
    if (environ == copy_) environ = original_;
  }

 private:
  char** original_;
  char** copy_ = nullptr;
};

}  // namespace ferry
