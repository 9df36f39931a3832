find_package(nlohmann_json REQUIRED)
find_package(prometheus-cpp REQUIRED)

add_library(lossd_telemetry STATIC bad_steps.cc calls.cc endpoint.cc families.cc gauges.cc
                                   logging.cc process.cc runs.cc telemetry.cc)
target_link_libraries(lossd_telemetry PUBLIC lossd_messages spdlog::spdlog
                      PRIVATE lossd_engine prometheus-cpp::pull nlohmann_json::nlohmann_json)
