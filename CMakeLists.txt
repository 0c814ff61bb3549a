cmake_minimum_required(VERSION 3.25)
project(moesaic VERSION 0.1.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(standalone ON)
endif()
option(MOESAIC_TESTS "Build the C++ tests" ${standalone})
option(MOESAIC_PYTHON "Build the PyTorch extension" OFF)
option(MOESAIC_STRICT "Make errors of warnings, register spills and serialised wgmma" OFF)
option(MOESAIC_SANITIZE "Check host code for bad addresses and undefined behaviour" OFF)
option(MOESAIC_FUZZ "Build the fuzzers of the file readers" OFF)

include(cmake/toolchain.cmake)
include(cmake/libraries.cmake)

# The library's own headers and dependencies, for the code in this tree that looks behind the API.
add_library(moesaic_sources INTERFACE)
target_include_directories(moesaic_sources INTERFACE src)
target_link_libraries(moesaic_sources INTERFACE Eigen3::Eigen fmt::fmt-header-only nlohmann_json::nlohmann_json)

add_library(moesaic STATIC)
add_library(moesaic::moesaic ALIAS moesaic)
target_compile_features(moesaic PUBLIC cxx_std_20)
target_compile_definitions(moesaic PRIVATE MOESAIC_VERSION="${PROJECT_VERSION}")
target_include_directories(moesaic PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(moesaic PRIVATE $<BUILD_INTERFACE:moesaic_sources> Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
target_sources(moesaic PRIVATE ${host_sources})
# Without contraction, the helpers that these files share with others round the same in every copy.
set_source_files_properties(src/cpu/experts.cpp src/cpu/multiply.cpp PROPERTIES
                            COMPILE_OPTIONS "${MOESAIC_CPU_FLAGS};-ffp-contract=off")
if(MOESAIC_CUDA)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/*.cu)
  target_sources(moesaic PRIVATE ${device_sources})
  target_link_libraries(moesaic PUBLIC CUDA::cudart_static)
endif()

add_library(moesaic_internal INTERFACE)
target_compile_definitions(moesaic_internal INTERFACE MOESAIC_VERSION="${PROJECT_VERSION}")
target_link_libraries(moesaic_internal INTERFACE moesaic moesaic_sources)

if(MOESAIC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
add_subdirectory(cli)
if(MOESAIC_FUZZ)
  add_subdirectory(fuzz)
endif()
if(MOESAIC_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)
