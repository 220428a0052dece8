// Turns records of variable length into bytes and back. A record lists its fields once, in a static function
// `fields(self, visit)`, which serves both directions.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace ferry {

class RecordWriter {
 public:
  template <class... Fields>
  void operator()(const Fields&... fields) {
    (write(fields), ...);
  }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class Field>
  void write(const Field& field) {
    if constexpr (requires { Field::fields(field, *this); }) {
      Field::fields(field, *this);
    } else if constexpr (requires { field.size(); }) {
      write(static_cast<std::uint32_t>(field.size()));
      for (const auto& item : field) write(item);
    } else if constexpr (requires { field.has_value(); }) {
      write(field.has_value());
      if (field.has_value()) write(*field);
    } else {
      static_assert(std::has_unique_object_representations_v<Field> || std::is_floating_point_v<Field>);
      bytes_.append(reinterpret_cast<const char*>(&field), sizeof field);
    }
  }

  std::string bytes_;
};

/// It takes any bytes. The caller checks the ranges of the values.
class RecordReader {
 public:
  explicit RecordReader(std::string_view bytes) : left_(bytes) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }
  /// Whether the fields have taken exactly the bytes.
  bool complete() const { return !failed_ && left_.empty(); }

 private:
  template <class Field>
  Field take() {
    Field field{};
    read(field);
    return field;
  }

  template <class Field>
  void read(Field& field) {
    if constexpr (requires { Field::fields(field, *this); }) {
      Field::fields(field, *this);
    } else if constexpr (requires { field.resize(0); }) {
      const auto count = take<std::uint32_t>();
      failed_ = failed_ || count > left_.size();
      field.resize(failed_ ? 0 : count);
      for (auto& item : field) read(item);
    } else if constexpr (requires { field.has_value(); }) {
      field.reset();
      if (take<bool>()) field = take<typename Field::value_type>();
    } else if constexpr (std::is_same_v<Field, bool>) {
      const auto byte = take<std::uint8_t>();
      failed_ = failed_ || byte > 1;
      field = byte != 0;
    } else {
      failed_ = failed_ || left_.size() < sizeof field;
      if (!failed_) left_.remove_prefix(left_.copy(reinterpret_cast<char*>(&field), sizeof field));
    }
  }

  std::string_view left_;
  bool failed_ = false;
};

template <class Record>
std::string serialize(const Record& record) {
  RecordWriter writer;
  writer(record);
  return writer.bytes();
}

template <class Record>
std::optional<Record> deserialize(std::string_view bytes) {
  Record record{};
  RecordReader reader(bytes);
  reader(record);
  if (!reader.complete()) return std::nullopt;
  return record;
}

}  // namespace ferry
