# The instrumented builds. The tests and the fuzzers share one, as it takes minutes to compile.

# Unoptimised but for the kernels, which compiles several times faster.
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG -gline-tables-only -fno-omit-frame-pointer")
add_compile_definitions(_GLIBCXX_ASSERTIONS)
set(CMAKE_CXX_COMPILE_OPTIONS_PIE -fPIC)  # as in the precompiled header
if(LOSSD_SANITIZE STREQUAL address)
  set(flags -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
elseif(LOSSD_SANITIZE STREQUAL thread)
  set(flags -fsanitize=thread)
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

# Most of what remains is the reading of these headers, so they are read once.
function(share_precompiled_headers)
  file(CONFIGURE OUTPUT headers.cc CONTENT "")
  add_library(lossd_headers OBJECT ${PROJECT_BINARY_DIR}/headers.cc)
  target_link_libraries(lossd_headers PRIVATE protobuf::libprotobuf spdlog::spdlog)
  target_precompile_headers(lossd_headers PRIVATE
    <filesystem> <future> <random> <fmt/format.h> <google/protobuf/generated_message_reflection.h>
    <google/protobuf/map_field_inl.h> <google/protobuf/message.h>)
  if(LOSSD_SANITIZE STREQUAL address)
    target_precompile_headers(lossd_headers PRIVATE <grpcpp/grpcpp.h> <spdlog/spdlog.h>)
  endif()
  foreach(target base client engine engine_tests messages rpc shard store stubs telemetry tests wire)
    if(TARGET lossd_${target})
      target_precompile_headers(lossd_${target} REUSE_FROM lossd_headers)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL share_precompiled_headers)
