file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(lossd-load ${sources})
find_package(nlohmann_json REQUIRED)
target_link_libraries(lossd-load PRIVATE lossd_client CLI11::CLI11 nlohmann_json::nlohmann_json
                                         OpenMP::OpenMP_CXX)
# Beside the CUDA backend, which it loads from there.
set_target_properties(lossd-load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS lossd-load RUNTIME DESTINATION lossd)
