file(GLOB formulas CONFIGURE_DEPENDS losses/*.cc)
file(GLOB engine CONFIGURE_DEPENDS engine/*.cc)
add_library(lossd_engine STATIC ${formulas} ${engine})
target_link_libraries(lossd_engine PUBLIC lossd_kernels lossd_messages)

add_subdirectory(telemetry)

find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(tomlplusplus REQUIRED)

foreach(part checkpoint cli rpc wire)
  file(GLOB ${part} CONFIGURE_DEPENDS ${part}/*.cc)
endforeach()

add_library(lossd_wire STATIC ${wire})
target_link_libraries(lossd_wire PUBLIC lossd_engine)

add_subdirectory(shard)

add_library(lossd_checkpoint STATIC ${checkpoint})
target_link_libraries(lossd_checkpoint PUBLIC lossd_kernels PRIVATE nlohmann_json::nlohmann_json)

add_library(lossd_rpc STATIC ${rpc})
target_link_libraries(lossd_rpc PUBLIC lossd_checkpoint lossd_shard lossd_stubs lossd_telemetry lossd_wire
                      PRIVATE OpenSSL::Crypto ${GRPC_REFLECTION})

add_library(lossd_cli STATIC ${cli})
target_link_libraries(lossd_cli PUBLIC lossd_rpc lossd_client CLI11::CLI11
                      PRIVATE tomlplusplus::tomlplusplus)

add_executable(lossd main.cc)
target_link_libraries(lossd PRIVATE lossd_cli)
set_target_properties(lossd PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
