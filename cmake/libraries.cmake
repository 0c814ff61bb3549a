# The libraries that the build needs. All but GoogleTest are headers only, so nothing depends on them afterwards.

find_package(Threads REQUIRED)
find_package(Eigen3 3.4 QUIET NO_MODULE)
find_package(fmt 9 QUIET)
find_package(nlohmann_json 3.11 QUIET)
find_package(CLI11 2.1 QUIET)

foreach(library Eigen3 fmt nlohmann_json CLI11)
  if(NOT ${library}_FOUND)
    message(FATAL_ERROR "${library} is missing or too old. On Debian or Ubuntu, install what moesaic needs with\n"
                        "  sudo apt-get install g++ libeigen3-dev libfmt-dev nlohmann-json3-dev libcli11-dev")
  endif()
endforeach()
