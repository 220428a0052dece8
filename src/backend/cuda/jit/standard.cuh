// What the kernels' headers use of the standard library, which NVRTC lacks. It stands in for each header
// that kernel_source.cpp lists. NVRTC has `size_t` and `memcpy` built in.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using intptr_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

namespace std {

using ::int16_t;
using ::int32_t;
using ::int64_t;
using ::int8_t;
using ::intptr_t;
using ::memcpy;
using ::size_t;
using ::uint16_t;
using ::uint32_t;
using ::uint64_t;
using ::uint8_t;
using ::uintptr_t;

enum class byte : unsigned char {};

template <class To, class From>
constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <bool kCondition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool kCondition, class Then, class Else>
using conditional_t = typename conditional<kCondition, Then, Else>::type;

// Only named, in the host's aliases.
template <class Signature>
class function;
template <class T>
class shared_ptr;

}  // namespace std
