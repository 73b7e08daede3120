# Included at the top of llama.cpp's CMake project while llama-cpp-python builds.
# llama-cpp-python forces the `common` library on in the CMake cache; a normal variable
# shadows that entry. localspec never loads it, and it is most of the compile time.
set(LLAMA_BUILD_COMMON OFF)
