cmake_minimum_required(VERSION 3.25)
project(moesaic VERSION 0.1.0 LANGUAGES CXX)

include(cmake/toolchain.cmake)

add_library(moesaic STATIC)
add_library(moesaic::moesaic ALIAS moesaic)
target_compile_features(moesaic PUBLIC cxx_std_20)
target_include_directories(moesaic PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_link_libraries(moesaic PRIVATE Eigen3::Eigen fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
target_sources(moesaic PRIVATE ${host_sources})
if(MOESAIC_CUDA)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/*.cu)
  target_sources(moesaic PRIVATE ${device_sources})
  target_link_libraries(moesaic PRIVATE CUDA::cudart_static)
endif()
