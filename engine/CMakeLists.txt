set(out ${CMAKE_CURRENT_BINARY_DIR})
add_custom_command(
  OUTPUT ${out}/share.pb.cc ${out}/share.pb.h
  COMMAND protobuf::protoc -I. -I${PROJECT_SOURCE_DIR}/proto --cpp_out=${out} share.proto
  DEPENDS sequence_group/share.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/sequence_group)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(lossd_engine STATIC ${sources} ${out}/share.pb.cc)
target_include_directories(lossd_engine SYSTEM PRIVATE ${out})
target_link_libraries(lossd_engine PUBLIC lossd_kernels lossd_messages)
