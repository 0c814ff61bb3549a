find_package(GTest REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
if(MOESAIC_CUDA)
  file(GLOB_RECURSE device_test_sources CONFIGURE_DEPENDS *.cu)
endif()

add_executable(moesaic_tests ${test_sources} ${device_test_sources})
set_target_properties(moesaic_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(moesaic_tests PRIVATE .)
target_link_libraries(moesaic_tests PRIVATE moesaic_internal GTest::gmock GTest::gtest_main)
# Test bodies take the optimiser far longer than they take to run.
target_compile_options(moesaic_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
set_source_files_properties(core/reference.cpp support/tensors.cpp PROPERTIES COMPILE_OPTIONS -O2)

# In shards, so that `ctest -j` uses several cores.
foreach(shard RANGE 3)
  add_test(NAME shard_${shard} COMMAND moesaic_tests --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(shard_${shard} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${shard}")
endforeach()
