# The NIXL plugin. It loads NIXL at run time, so building it needs nothing.
ferry_plugin_option(nixl)

# Apart from the module, so that tests can reach what it hides.
add_library(ferry_nixl_parts STATIC
  agent.cpp
  backends.cpp
  library.cpp
  providers.cpp
  rail.cpp
  threaded_rail.cpp)
target_include_directories(ferry_nixl_parts PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ferry_nixl_parts PUBLIC Threads::Threads ferry_flags ${CMAKE_DL_LIBS})

ferry_add_plugin(nixl "NIXL's C API loaded at run time" plugin.cpp)
target_link_libraries(ferry_nixl PRIVATE ferry_nixl_parts)
