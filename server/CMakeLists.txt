find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(tomlplusplus REQUIRED)

add_subdirectory(telemetry)
add_subdirectory(shard)

foreach(part cli rpc store)
  file(GLOB_RECURSE ${part} CONFIGURE_DEPENDS ${part}/*.cc)
endforeach()

add_library(lossd_store STATIC ${store})
target_link_libraries(lossd_store PUBLIC lossd_wire PRIVATE nlohmann_json::nlohmann_json)

add_library(lossd_rpc STATIC ${rpc})
target_link_libraries(lossd_rpc PUBLIC lossd_shard lossd_store lossd_stubs lossd_telemetry
                      PRIVATE OpenSSL::SSL ${GRPC_REFLECTION})

add_library(lossd_cli STATIC ${cli})
target_link_libraries(lossd_cli PUBLIC lossd_rpc lossd_client CLI11::CLI11
                      PRIVATE tomlplusplus::tomlplusplus)

add_executable(lossd main.cc)
target_link_libraries(lossd PRIVATE lossd_cli)
set_target_properties(lossd PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
