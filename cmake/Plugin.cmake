# What the transports' plugins share: an option each, and a module beside whatever loads it.

# Declares FERRY_<NAME>, and leaves the calling file if it is OFF.
macro(ferry_plugin_option name)
  string(TOUPPER FERRY_${name} ferry_option)
  set(${ferry_option} AUTO CACHE STRING "Build the ${name} plugin: ON, OFF, or AUTO for when it can be built")
  if(NOT ${ferry_option})
    ferry_plugin_missing(${name} "${ferry_option} is OFF")
  endif()
endmacro()

# Leaves the calling file, with an error if the plugin was asked for.
macro(ferry_plugin_missing name reason)
  if(${ferry_option} AND NOT ${ferry_option} STREQUAL "AUTO")
    message(FATAL_ERROR "Ferry: ${ferry_option} is ${${ferry_option}}, but ${reason}")
  endif()
  message(STATUS "Ferry: no ${name} plugin, because ${reason}")
  # The loader would find the module of an earlier configuration.
  file(REMOVE ${PROJECT_BINARY_DIR}/libferry_${name}.so)
  return()
endmacro()

# Adds the module ferry_<name> from the sources that follow. `basis` says what it is built on.
function(ferry_add_plugin name basis)
  message(STATUS "Ferry: ${name} plugin, with ${basis}")
  set(target ferry_${name})
  add_library(${target} MODULE ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE Threads::Threads ferry_flags)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)

  # The loader looks beside the binary that holds it, so whatever links the loader gets the plugin too.
  # Ninja would drop a dependency of the object library itself, but not one that it hands on.
  add_library(ferry_needs_${name} INTERFACE)
  add_dependencies(ferry_needs_${name} ${target})
  target_link_libraries(ferry_objects INTERFACE ferry_needs_${name})
  foreach(folder IN ITEMS tests/cpp python/native)
    add_custom_command(TARGET ${target} POST_BUILD VERBATIM
      COMMAND ${CMAKE_COMMAND} -E make_directory ${PROJECT_BINARY_DIR}/${folder}
      COMMAND ${CMAKE_COMMAND} -E create_symlink ../../$<TARGET_FILE_NAME:${target}>
              ${PROJECT_BINARY_DIR}/${folder}/$<TARGET_FILE_NAME:${target}>)
  endforeach()

  if(SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION ferry_ep COMPONENT python)
  else()
    include(GNUInstallDirs)
    install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endfunction()
