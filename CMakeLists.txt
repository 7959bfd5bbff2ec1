cmake_minimum_required(VERSION 3.24)
project(quant_conformance LANGUAGES NONE)

if(WIN32)
  message(FATAL_ERROR "quant-conformance needs Linux, as it runs kernels in forked processes. On Windows, use WSL 2.")
endif()

# An environment variable of the same name sets each option, which is how they get through pip.
function(conformance_option name default help)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" PARENT_SCOPE)
  endif()
  set(${name} "${default}" CACHE STRING "${help}")
endfunction()

conformance_option(CONFORMANCE_CPU AUTO "Build the CPU kernels: ON, OFF, or AUTO for where there is a C++20 compiler")
conformance_option(CONFORMANCE_CUDA AUTO "Build the CUDA kernels: ON, OFF, or AUTO for where there is nvcc and a GPU")
conformance_option(CONFORMANCE_SANITIZE OFF "Build the CPU kernels with ASan and UBSan")

install(FILES suites.yaml DESTINATION conformance/data)
install(DIRECTORY suites DESTINATION conformance/data)
install(DIRECTORY known_failures DESTINATION conformance/data OPTIONAL)
install(DIRECTORY benchmarks DESTINATION conformance/data FILES_MATCHING PATTERN "*.yaml")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CheckLanguage)
include(CheckSourceCompiles)

# CMake remembers a search that failed, and would overlook a compiler that has been installed since.
macro(find_compiler language)
  if(NOT CMAKE_${language}_COMPILER)
    unset(CMAKE_${language}_COMPILER CACHE)
  endif()
  check_language(${language})
endmacro()

if(CONFORMANCE_CUDA STREQUAL "AUTO")
  execute_process(COMMAND nvidia-smi -L OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(gpus MATCHES "GPU [0-9]")
    find_compiler(CUDA)
  endif()
  if(NOT (gpus MATCHES "GPU [0-9]" AND CMAKE_CUDA_COMPILER))
    set(CONFORMANCE_CUDA OFF)
    message(STATUS "No nvcc or no GPU, so no CUDA kernels. CONFORMANCE_CUDA=ON asks for them.")
  endif()
endif()
if(NOT CONFORMANCE_CPU AND NOT CONFORMANCE_CUDA)
  return()
endif()

find_compiler(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  check_source_compiles(CXX "#include <bit>\nint main() { return !requires { std::bit_ceil(1u); }; }" has_cxx20)
endif()
if(NOT CMAKE_CXX_COMPILER OR NOT has_cxx20)
  foreach(option CONFORMANCE_CPU CONFORMANCE_CUDA)
    if(${option} AND NOT ${option} STREQUAL "AUTO")
      message(FATAL_ERROR "${option}=${${option}} needs a C++20 compiler, and none was found. Install one, such as g++ 12, "
                          "or name one in CXX. With ${option}=OFF, the harness installs without these kernels.")
    endif()
  endforeach()
  message(WARNING "No C++20 compiler, so no kernels: the backends native and native-cuda will be unavailable.")
  return()
endif()

find_package(Python COMPONENTS Interpreter REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

add_subdirectory(csrc/common)

# Makes `lib/<name>.so` in the build folder, and installs it in the package, from sources that define common/ops.h.
function(conformance_library name)
  add_library(${name} MODULE ${ARGN} $<TARGET_OBJECTS:bindings>)
  target_link_libraries(${name} PRIVATE common tvm_ffi::shared)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
  install(TARGETS ${name} LIBRARY DESTINATION conformance_kernels/lib)
endfunction()

if(CONFORMANCE_CPU)
  add_subdirectory(csrc/cpu)
endif()

if(CONFORMANCE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  add_subdirectory(csrc/cuda)
endif()
