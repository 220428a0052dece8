# Compiler flags for Ferry's own targets.
add_library(ferry_flags INTERFACE)

# The bits of a sum are promised, so the compiler may not fuse operations on its own.
target_compile_options(ferry_flags INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")

# GCC 12 sees overlapping copies in std::string where there are none (its bug 105329).
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  target_compile_options(ferry_flags INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()

# GCC 11 takes the `npos` of a search for the length of a string_view.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  target_compile_options(ferry_flags INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-stringop-overread>)
endif()

if(FERRY_WERROR)
  target_compile_options(ferry_flags INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Wall,-Wextra,-Werror>")
endif()

if(FERRY_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${FERRY_SANITIZE};-fno-sanitize-recover=all;-g1>")
  add_link_options(-fsanitize=${FERRY_SANITIZE})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    # GCC defines these itself. libstdc++ and the tests read them.
    foreach(kind IN ITEMS address thread)
      if(FERRY_SANITIZE MATCHES ${kind})
        string(TOUPPER ${kind} kind)
        add_compile_definitions(__SANITIZE_${kind}__=1)
      endif()
    endforeach()
  endif()
endif()
