# Included at the top of llama.cpp's CMake project to build an engine for any CPU of one architecture.
include("${CMAKE_CURRENT_LIST_DIR}/library-only.cmake")

# Without OpenMP and OpenSSL, the wheel needs only the system's C and C++ libraries.
foreach(option LLAVA_BUILD LLAMA_OPENSSL GGML_OPENMP GGML_NATIVE GGML_CCACHE GGML_AVX GGML_AVX2 GGML_BMI2 GGML_FMA GGML_F16C)
    set(${option} OFF CACHE BOOL "" FORCE)
endforeach()
set(GGML_SSE42 ON CACHE BOOL "" FORCE) # read only on x86, where NumPy's wheels need it too
