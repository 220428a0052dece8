find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB ferry_bindings CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native NB_DOMAIN ferry NB_SUPPRESS_WARNINGS NOMINSIZE ${ferry_bindings})
target_link_libraries(_native PRIVATE ferry_objects)
# A call into Python then needs no stub, which a decode call would have to fetch from memory.
target_compile_options(_native PRIVATE -fno-plt)

# GNU ld and LLVM's lld can add to their own layout. Other linkers go without.
include(CheckLinkerFlag)
set(ferry_decode_code ${CMAKE_CURRENT_SOURCE_DIR}/decode_code.ld)
check_linker_flag(CXX "LINKER:-T,${ferry_decode_code}" ferry_linker_takes_decode_code)
if(ferry_linker_takes_decode_code)
  target_link_options(_native PRIVATE "LINKER:-T,${ferry_decode_code}")
  set_property(TARGET _native APPEND PROPERTY LINK_DEPENDS ${ferry_decode_code})
endif()

install(TARGETS _native LIBRARY DESTINATION ferry_ep COMPONENT python)
