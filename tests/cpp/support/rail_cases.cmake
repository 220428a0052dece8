# What every rail promises, compiled once for the test executables of all plugins.
include_guard()
add_library(ferry_rail_cases OBJECT rail_test.cpp support/echo.cpp support/echo_main.cpp)
target_include_directories(ferry_rail_cases PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_rail_cases PUBLIC ferry_objects GTest::gmock)
target_compile_options(ferry_rail_cases PRIVATE -O0)
