# Included at the top of llama.cpp's CMake project to build an engine for any CPU of one architecture.
include("${CMAKE_CURRENT_LIST_DIR}/library-only.cmake")

# Without OpenMP and OpenSSL, the wheel needs only the system's C and C++ libraries.
foreach(option LLAVA_BUILD LLAMA_OPENSSL GGML_OPENMP GGML_NATIVE GGML_CCACHE GGML_AVX GGML_AVX2 GGML_BMI2 GGML_FMA GGML_F16C)
    set(${option} OFF CACHE BOOL "" FORCE)
endforeach()
set(GGML_SSE42 ON CACHE BOOL "" FORCE) # read only on x86, where NumPy's wheels need it too

if(CMAKE_AR MATCHES "zig(\\.exe)?$") # one program is all of its tools
    foreach(language C CXX)
        set(CMAKE_${language}_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
        set(CMAKE_${language}_ARCHIVE_FINISH "")
    endforeach()
    if(WIN32) # unless something is marked for export, a DLL exports its C library too, which then clashes
        file(WRITE "${CMAKE_BINARY_DIR}/exports.h" "#define visibility(how) dllexport\n")
        add_compile_options("-include${CMAKE_BINARY_DIR}/exports.h")
    endif()
endif()
