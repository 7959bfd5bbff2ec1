include(gguf.cmake)

# `common` carries the include paths: csrc for sources, and the build folder for what is generated.
add_library(common INTERFACE)
target_include_directories(common INTERFACE "${PROJECT_SOURCE_DIR}/csrc" "${PROJECT_BINARY_DIR}/generated")

add_library(bindings OBJECT bindings.cpp)
target_link_libraries(bindings PRIVATE common tvm_ffi::header)
target_compile_options(bindings PRIVATE -O1)
