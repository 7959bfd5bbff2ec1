# Writes generated/gguf_codebooks.h, which common/gguf.h needs, from the gguf package.
set(script "${CMAKE_CURRENT_LIST_DIR}/gguf_codebooks.py")
set(header "${PROJECT_BINARY_DIR}/generated/gguf_codebooks.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
execute_process(COMMAND "${Python_EXECUTABLE}" "${script}" "${header}.new" COMMAND_ERROR_IS_FATAL ANY)
file(COPY_FILE "${header}.new" "${header}" ONLY_IF_DIFFERENT)
