cmake_minimum_required(VERSION 3.20)
project(FerryExample LANGUAGES CXX)

find_package(Ferry 0.1 REQUIRED)
find_package(MPI REQUIRED)

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE Ferry::ferry MPI::MPI_CXX)
