set(out ${CMAKE_CURRENT_BINARY_DIR})
add_custom_command(
  OUTPUT ${out}/ranks.pb.cc ${out}/ranks.pb.h
  COMMAND protobuf::protoc -I. -I${PROJECT_SOURCE_DIR}/proto --cpp_out=${out} ranks.proto
  DEPENDS ranks.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

# gloo.cc says why this is a plugin.
find_library(GLOO gloo REQUIRED)
add_library(lossd_gloo MODULE gloo/plugin.cc)
target_link_libraries(lossd_gloo PRIVATE ${GLOO})
set_target_properties(lossd_gloo PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "nccl.cc$")
add_library(lossd_shard STATIC ${sources} ${out}/ranks.pb.cc)
set_source_files_properties(${out}/ranks.pb.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(lossd_shard SYSTEM PUBLIC ${out})
target_link_libraries(lossd_shard PUBLIC lossd_wire PRIVATE OpenSSL::Crypto spdlog::spdlog)
target_compile_definitions(lossd_shard PRIVATE LOSSD_TO_LIBRARIES="${to_libraries}")
add_dependencies(lossd_shard lossd_gloo)

# NCCL is loaded at run time, so only its header is needed: the system's, or the one in pip's package.
if(TARGET lossd_cuda)
  get_directory_property(cuda_headers DIRECTORY ${PROJECT_SOURCE_DIR}/kernels/cuda
                         DEFINITION CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia.nccl as n; print(n.__path__[0])"
                  OUTPUT_VARIABLE nccl_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(nccl_headers nccl.h HINTS ${cuda_headers} ${nccl_package}/include NO_CACHE)
  if(NOT nccl_headers)
    message(WARNING "lossd: found no nccl.h, so this build cannot shard over GPUs. Run:\n"
                    "  ${Python_EXECUTABLE} -m pip install nvidia-nccl-cu13")
  endif()
endif()
if(nccl_headers)
  target_sources(lossd_shard PRIVATE nccl.cc)
  set_source_files_properties(nccl.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(lossd_shard SYSTEM PRIVATE ${cuda_headers} ${nccl_headers})
else()
  target_sources(lossd_shard PRIVATE without_nccl.cc)
endif()
