# The happens-before checker, and the budgets of remote reads and fences. It supplies the functions that
# -fsanitize=thread calls, so it is a program of its own, and is left out beside a real sanitizer.
if(FERRY_SANITIZE)
  return()
endif()
add_library(ferry_ordering_checker OBJECT
  ordering/budget_test.cpp
  ordering/checked_node.cpp
  ordering/checked_warp.cpp
  ordering/checker_test.cpp
  ordering/fence_test.cpp
  ordering/happens_before.cpp
  ordering/instrumentation.cpp)
target_link_libraries(ferry_ordering_checker PUBLIC ferry_test_support)
target_compile_definitions(ferry_ordering_checker PRIVATE FERRY_KERNELS_DIR="${PROJECT_SOURCE_DIR}/src/kernels")
target_compile_options(ferry_ordering_checker PRIVATE -O1)

# As the program's own source it is linked first, so its instrumented copies of inline functions are kept.
add_executable(ferry_ordering_tests ordering/kernels.cpp)
target_compile_options(ferry_ordering_tests PRIVATE -Og -g1 -fsanitize=thread -fno-builtin -U_FORTIFY_SOURCE)
target_link_options(ferry_ordering_tests PRIVATE LINKER:--wrap=memcpy,--wrap=memmove,--wrap=memset)
target_link_libraries(ferry_ordering_tests PRIVATE
  ferry_ordering_checker ferry_test_support ferry_objects GTest::gtest_main)
gtest_discover_tests(ferry_ordering_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
