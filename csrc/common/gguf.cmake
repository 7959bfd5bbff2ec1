# The target qc_gguf: link it to include common/gguf.h, whose codebooks come from the gguf package.
include_guard(GLOBAL)
find_package(Python REQUIRED COMPONENTS Interpreter)

set(codebook_script "${CMAKE_CURRENT_LIST_DIR}/gguf_codebooks.py")
set(codebook_header "${CMAKE_BINARY_DIR}/generated/gguf_codebooks.h")
add_custom_command(
  OUTPUT "${codebook_header}"
  COMMAND Python::Interpreter "${codebook_script}" "${codebook_header}"
  DEPENDS "${codebook_script}"
  COMMENT "Reading the GGUF codebooks")
add_custom_target(qc_gguf_codebooks DEPENDS "${codebook_header}")

add_library(qc_gguf INTERFACE)
add_dependencies(qc_gguf qc_gguf_codebooks)
target_include_directories(qc_gguf INTERFACE "${CMAKE_BINARY_DIR}/generated")
