set(out ${CMAKE_CURRENT_BINARY_DIR})
add_custom_command(
  OUTPUT ${out}/ranks.pb.cc ${out}/ranks.pb.h
  COMMAND protobuf::protoc -I. -I${PROJECT_SOURCE_DIR}/proto --cpp_out=${out} ranks.proto
  DEPENDS ranks.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

find_library(GLOO gloo REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lossd_shard STATIC ${sources} ${out}/ranks.pb.cc)
set_source_files_properties(${out}/ranks.pb.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(lossd_shard SYSTEM PUBLIC ${out})
target_link_libraries(lossd_shard PUBLIC lossd_wire PRIVATE ${GLOO} OpenSSL::Crypto spdlog::spdlog)
