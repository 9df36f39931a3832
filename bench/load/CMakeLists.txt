file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main.cc$")
add_library(lossd_load STATIC ${sources})
find_package(nlohmann_json REQUIRED)
target_link_libraries(lossd_load PUBLIC lossd_client CLI11::CLI11 nlohmann_json::nlohmann_json
                                 PRIVATE OpenMP::OpenMP_CXX)

add_executable(lossd-load main.cc)
target_link_libraries(lossd-load PRIVATE lossd_load)
# Beside the CUDA backend, which it loads from there.
set_target_properties(lossd-load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
