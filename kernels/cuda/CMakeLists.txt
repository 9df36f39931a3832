# The CUDA backend is a library of its own that lossd loads at run time. It needs only the driver
# until its first product, which loads cuBLASLt.

# Newer GPUs compile the sm_90 PTX when they first load it, but only if their driver is as new as the
# toolkit that built it. So a build for other hosts brings machine code for them.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
if(LOSSD_BLACKWELL)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  message(WARNING "lossd: nvcc is older than CUDA 13, so this build is CPU-only")
  return()
endif()
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # unknown to CMake before 3.25.2
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo>")
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

find_python_package(cutlass cutlass_library)
add_library(lossd_hopper OBJECT hopper/kernels.cu)
target_include_directories(lossd_hopper SYSTEM PRIVATE ${cutlass}/source/include)
# wgmma needs sm_90a, which this CMake cannot name.
set_target_properties(lossd_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(lossd_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)

add_library(lossd_cuda MODULE
  backend.cc gemm.cc host_tasks.cc runtime.cc sharing.cc
  convert.cu hash.cu row_kernels.cu sum_rows.cu fp8/items.cu fp8/split.cu
  sets/dots.cu sets/items.cu sets/sort.cu sets/top.cu
  sparse/draw.cu sparse/product.cu sparse/sort.cu sparse/weigh.cu $<TARGET_OBJECTS:lossd_hopper>)
set_target_properties(lossd_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(lossd_cuda PRIVATE ${CMAKE_DL_LIBS})
target_link_options(lossd_cuda PRIVATE LINKER:--no-undefined)
