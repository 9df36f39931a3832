# The instrumented builds. The tests and the fuzzers share one, as it takes minutes to compile.

# Unoptimised but for the kernels, which compiles several times faster.
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG -gline-tables-only -fno-omit-frame-pointer")
add_compile_definitions(_GLIBCXX_ASSERTIONS)
if(LOSSD_SANITIZE STREQUAL address)
  set(flags -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
elseif(LOSSD_SANITIZE STREQUAL thread)
  # With this macro, Protocol Buffers' headers give maps another layout than its library has.
  set(flags -fsanitize=thread -U__SANITIZE_THREAD__)
else()
  message(FATAL_ERROR "LOSSD_SANITIZE: got '${LOSSD_SANITIZE}', want address or thread")
endif()
add_compile_options(${flags})
add_link_options(${flags})

# oneDNN brings GCC's OpenMP, for which clang makes no parallel code. So our loops get one thread.
execute_process(COMMAND g++ -print-file-name=include OUTPUT_VARIABLE gcc_headers
                OUTPUT_STRIP_TRAILING_WHITESPACE)
add_library(OpenMP::OpenMP_CXX INTERFACE IMPORTED)
target_compile_options(OpenMP::OpenMP_CXX INTERFACE -idirafter${gcc_headers})
target_link_libraries(OpenMP::OpenMP_CXX INTERFACE gomp)
