add_library(lossd_kernels STATIC
  arrays.cc backend.cc split_gemm.cc
  cpu/backend.cc cpu/fp8.cc cpu/gemm.cc cpu/hash.cc cpu/row_kernels.cc cpu/sets.cc
  cpu/sparse.cc cpu/sum_rows.cc)
target_compile_options(lossd_kernels PRIVATE $<IF:$<BOOL:${LOSSD_SANITIZE}>,-O1,-O3> -fno-math-errno -fno-trapping-math)
target_link_libraries(lossd_kernels PUBLIC lossd_base PRIVATE OpenMP::OpenMP_CXX ${DNNL} ${CMAKE_DL_LIBS})

if(LOSSD_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(LOSSD_CUDA AND CMAKE_CUDA_COMPILER)
  add_subdirectory(cuda)
else()
  message(STATUS "lossd: no nvcc, so this build is CPU-only")
endif()
