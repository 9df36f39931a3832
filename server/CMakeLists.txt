file(GLOB formulas CONFIGURE_DEPENDS losses/*.cc)
file(GLOB engine CONFIGURE_DEPENDS engine/*.cc)
add_library(lossd_engine STATIC ${formulas} ${engine})
target_link_libraries(lossd_engine PUBLIC lossd_kernels lossd_messages)

add_subdirectory(telemetry)

add_library(lossd_wire STATIC rpc/wire.cc)
target_link_libraries(lossd_wire PUBLIC lossd_engine)

add_library(lossd_rpc STATIC rpc/leases.cc rpc/server.cc rpc/service.cc rpc/worker.cc)
target_link_libraries(lossd_rpc PUBLIC lossd_wire lossd_stubs spdlog::spdlog ${GRPC_REFLECTION})

add_executable(lossd main.cc)
target_link_libraries(lossd PRIVATE lossd_rpc lossd_client CLI11::CLI11)
set_target_properties(lossd PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS lossd RUNTIME DESTINATION lossd)
