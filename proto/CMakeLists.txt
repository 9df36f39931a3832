set(out ${CMAKE_CURRENT_BINARY_DIR})
set(names tensor step losses telemetry service)
list(TRANSFORM names REPLACE ".+" "lossd/v1/\\0.proto" OUTPUT_VARIABLE protos)
list(TRANSFORM names REPLACE ".+" "${out}/lossd/v1/\\0.pb.cc" OUTPUT_VARIABLE messages)
list(TRANSFORM names REPLACE ".+" "${out}/lossd/v1/\\0.pb.h" OUTPUT_VARIABLE headers)
set(stubs ${out}/lossd/v1/service.grpc.pb.cc)

add_custom_command(
  OUTPUT ${messages} ${headers}
  COMMAND protobuf::protoc -I. --cpp_out=${out} ${protos}
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
add_custom_command(
  OUTPUT ${stubs} ${out}/lossd/v1/service.grpc.pb.h
  COMMAND protobuf::protoc -I. --grpc_out=${out} --plugin=protoc-gen-grpc=${GRPC_PLUGIN}
          lossd/v1/service.proto
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

# Apart, so that the engine links without gRPC.
add_library(lossd_messages STATIC ${messages})
target_include_directories(lossd_messages SYSTEM PUBLIC ${out})
target_link_libraries(lossd_messages PUBLIC protobuf::libprotobuf)

add_library(lossd_stubs STATIC ${stubs})
target_link_libraries(lossd_stubs PUBLIC lossd_messages lossd::grpc)
