# What shortens the build. None of it changes the flags of code that is installed.
# -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON compiles each file alone.

# Depend mode spares a miss the extra run of the preprocessor. The sloppiness is what ccache asks for
# with precompiled headers.
find_program(CCACHE ccache)
foreach(language CXX CUDA)
  if(CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER
     AND NOT DEFINED ENV{CMAKE_${language}_COMPILER_LAUNCHER})
    set(CMAKE_${language}_COMPILER_LAUNCHER env CCACHE_DEPEND=1
        CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  endif()
endforeach()

# Runs once all targets exist.
function(share_work_between_files)
  # These spend most of their time on the templates of gRPC, Protocol Buffers, CLI11 and GoogleTest,
  # which a precompiled header would parse once but still compile for each file. So each target is
  # one translation unit, and a name in an anonymous namespace must be unique within its target.
  foreach(name base cli client load rpc shard soak store telemetry tests wire)
    if(TARGET lossd_${name})
      set_target_properties(lossd_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
      # GCC takes the included sources for headers, where an anonymous namespace would be a fault.
      target_compile_options(lossd_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
    endif()
  endforeach()

  # The engine is edited most, and its files are light once these are parsed.
  target_precompile_headers(lossd_engine PRIVATE
    <algorithm> <cmath> <functional> <mutex> <numeric> <optional> <span> <fmt/core.h>
    <lossd/v1/losses.pb.h> <lossd/v1/step.pb.h> <lossd/v1/telemetry.pb.h>)
  # Or clang would refuse a cached one whose headers have since been generated again.
  target_compile_options(lossd_engine PRIVATE
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()

if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  cmake_language(DEFER CALL share_work_between_files)
endif()
