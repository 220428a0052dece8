# The channel logic runs on a simulated courier, so any build tests it.
target_sources(ferry_test_cases PRIVATE courier_test.cpp)
target_sources(ferry_tests PRIVATE support/simulated_courier.cpp)
