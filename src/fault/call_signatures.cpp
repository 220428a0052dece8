#include "fault/call_signatures.hpp"

#include <algorithm>
#include <iomanip>
#include <vector>

#include "common/formats.hpp"
#include "common/signature.hpp"
#include "common/text.hpp"

namespace ferry {
namespace {

uint64_t mix(uint64_t hash, int64_t value) {
  hash = (hash ^ static_cast<uint64_t>(value)) * 0x9e3779b97f4a7c15U + 1;
  return hash ^ hash >> 32;
}

using NamedValues = std::vector<std::pair<std::string, std::string>>;

NamedValues parse_description(const std::string& description) {
  NamedValues values;
  std::istringstream text(description);
  for (std::string name, value; std::getline(text, name, '=') && std::getline(text, value, ';');) {
    values.emplace_back(name, value);
  }
  return values;
}

std::string value_in(const NamedValues& values, const std::string& name) {
  const auto found = std::ranges::find(values, name, &NamedValues::value_type::first);
  return found != values.end() ? found->second : "not given";
}

/// The word is the call's checksum if it has one, and otherwise its global scale.
std::string with_device_word(const std::string& description, uint32_t word) {
  if (description.find("=#;") == std::string::npos) {
    return concat(description, "global_scale=", std::setprecision(9), float_of(word), ';');
  }
  std::string text;
  for (const auto& [name, value] : parse_description(description)) {
    text += concat(name, '=', value == "#" ? concat(std::hex, word) : value, ';');
  }
  return text;
}

}  // namespace

uint64_t hash_of(std::initializer_list<int64_t> values) {
  uint64_t hash = 0;
  for (const int64_t value : values) hash = mix(hash, value);
  return hash;
}

uint64_t CallSignatures::sign(std::initializer_list<Agreed> arguments, const std::string& more) {
  uint64_t hash = std::hash<std::string>()(more);
  for (const Agreed& argument : arguments) hash = mix(hash, argument.value);
  const auto form = static_cast<uint32_t>(hash);
  if (!descriptions_.contains(form)) {
    std::string text;
    for (const auto& [name, value, words] : arguments) {
      text += concat(name, '=', words.empty() ? concat(value) : words[value], ';');
      // After the operation, and before the sizes that may follow from these.
      if (name == arguments.begin()->name && !more.empty()) text += more + (more.ends_with(';') ? "" : ";");
    }
    const std::scoped_lock lock(mutex_);
    descriptions_.emplace(form, text);
    by_age_.push(form);
    if (by_age_.size() > kMaxKept) {
      descriptions_.erase(by_age_.front());
      by_age_.pop();
    }
  }
  return Signature::make(form);
}

std::string CallSignatures::describe(uint64_t signature, uint32_t scale_change) const {
  const std::scoped_lock lock(mutex_);
  for (const uint32_t change : {0U, scale_change}) {
    const auto found = descriptions_.find(Signature::form_of(signature) ^ change);
    if (found == descriptions_.end()) continue;
    return concat(with_device_word(found->second, bits_of(1.0F) ^ change), "route=that of call ",
                  Signature::route_of(signature), ';');
  }
  return "";
}

std::string first_difference(int rank, const std::string& description, int other_rank,
                             const std::string& other) {
  NamedValues ours = parse_description(description);
  NamedValues theirs = parse_description(other);
  // So that both ranks give the same text.
  if (rank > other_rank) {
    std::swap(rank, other_rank);
    std::swap(ours, theirs);
  }
  if (ours.empty() || theirs.empty()) return "";
  // Both lists, since only one may have some name.
  for (size_t i = 0; i < std::max(ours.size(), theirs.size()); ++i) {
    for (const NamedValues* values : {&ours, &theirs}) {
      const std::string& name = (*values)[std::min(i, values->size() - 1)].first;
      if (value_in(ours, name) == value_in(theirs, name)) continue;
      return concat(name, " is ", value_in(ours, name), " on rank ", rank, " and ", value_in(theirs, name),
                    " on rank ", other_rank);
    }
  }
  return "";
}

}  // namespace ferry
