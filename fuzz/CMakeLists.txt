if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang OR NOT MOESAIC_SANITIZE)
  message(FATAL_ERROR "MOESAIC_FUZZ needs Clang and MOESAIC_SANITIZE; fuzz/run sets both")
endif()

target_compile_options(moesaic PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fsanitize=fuzzer-no-link>)

foreach(reader safetensors config index tuning)
  add_executable(fuzz_${reader} ${reader}.cpp)
  target_include_directories(fuzz_${reader} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(fuzz_${reader} PRIVATE MOESAIC_DEMO="${PROJECT_SOURCE_DIR}/examples/demo/checkpoint")
  target_link_libraries(fuzz_${reader} PRIVATE moesaic_internal -fsanitize=fuzzer)
endforeach()
