find_package(CLI11 2.1 REQUIRED)

# The peers' figures travel inside the program.
set(peers_file ${PROJECT_SOURCE_DIR}/bench/peers.csv)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${peers_file})
file(READ ${peers_file} peers)
file(CONFIGURE OUTPUT peers.inc CONTENT "R\"csv(@peers@)csv\"\n" @ONLY)

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER command_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(moesaic_commands STATIC ${command_sources})
target_include_directories(moesaic_commands PUBLIC . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(moesaic_commands PUBLIC moesaic_internal)
# Parsing and printing take the optimiser far longer than they take to run.
target_compile_options(moesaic_commands PRIVATE -O1)

add_executable(moesaic_cli main.cpp)
set_target_properties(moesaic_cli PROPERTIES OUTPUT_NAME moesaic RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(moesaic_cli PRIVATE moesaic_commands CLI11::CLI11)
target_compile_options(moesaic_cli PRIVATE -O1)
install(TARGETS moesaic_cli)

if(TARGET moesaic_tests)
  target_link_libraries(moesaic_tests PRIVATE moesaic_commands)
  add_dependencies(moesaic_tests moesaic_cli)
endif()
