# The C++ runner for frozen recognizers. The Python package needs none of this.
cmake_minimum_required(VERSION 3.16)
project(edgefsl LANGUAGES CXX)

set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE PATH "The directory with ONNX Runtime's include/ and lib/")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h HINTS "${ONNXRUNTIME_ROOT}/include"
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime HINTS "${ONNXRUNTIME_ROOT}/lib")
if(NOT ONNXRUNTIME_INCLUDE OR NOT ONNXRUNTIME_LIBRARY)
  message(FATAL_ERROR "ONNX Runtime's C++ library was not found. Install or build it, and pass "
                      "-DONNXRUNTIME_ROOT=DIRECTORY. See docs/export.md.")
endif()

# By name, not find_package: Debian's packages of single modules come without OpenCV's CMake files.
find_path(OPENCV_INCLUDE opencv2/videoio.hpp PATH_SUFFIXES opencv4 opencv5)
foreach(module core imgproc imgcodecs videoio)
  find_library(OPENCV_${module} opencv_${module})
  if(NOT OPENCV_INCLUDE OR NOT OPENCV_${module})
    message(FATAL_ERROR "OpenCV's ${module} was not found. Run: sudo apt install libopencv-dev")
  endif()
  list(APPEND OPENCV_LIBRARIES "${OPENCV_${module}}")
endforeach()

find_package(nlohmann_json 3.7 QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "nlohmann/json was not found. Run: sudo apt install nlohmann-json3-dev")
endif()

add_executable(edgefsl-runner runtime/main.cpp runtime/frames.cpp runtime/frozen.cpp)
target_compile_features(edgefsl-runner PRIVATE cxx_std_17)
target_compile_options(edgefsl-runner PRIVATE -Wall -Wextra)
target_include_directories(edgefsl-runner SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE}" "${OPENCV_INCLUDE}")
target_link_libraries(edgefsl-runner PRIVATE "${ONNXRUNTIME_LIBRARY}" ${OPENCV_LIBRARIES} nlohmann_json::nlohmann_json)
# An ONNX Runtime from conda brings a newer libstdc++ than the linker sees, and loads it at run time.
target_link_options(edgefsl-runner PRIVATE "LINKER:--allow-shlib-undefined")
set_target_properties(edgefsl-runner PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS edgefsl-runner)

enable_testing()
find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME runner_matches_python COMMAND Python3::Interpreter -m pytest -q tests/runtime/test_runner.py tests/imaging/test_bit_depth.py
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(runner_matches_python PROPERTIES ENVIRONMENT "EDGEFSL_RUNNER=$<TARGET_FILE:edgefsl-runner>")
endif()
