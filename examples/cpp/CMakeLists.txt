cmake_minimum_required(VERSION 3.25)
project(moesaic_example LANGUAGES CXX)

find_package(moesaic 0.1 REQUIRED)
enable_testing()

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE moesaic::moesaic)
add_test(NAME layer COMMAND layer)

# moesaic::moesaic brings the CUDA runtime with it, so this needs no nvcc either.
if(moesaic_CUDA)
  add_executable(own_stream own_stream.cpp)
  target_link_libraries(own_stream PRIVATE moesaic::moesaic)
  add_test(NAME own_stream COMMAND own_stream)
  set_tests_properties(own_stream PROPERTIES SKIP_REGULAR_EXPRESSION "no Hopper GPU")
endif()
