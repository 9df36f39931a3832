find_package(GTest REQUIRED)
file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
add_executable(lossd_tests ${tests})
target_link_libraries(lossd_tests PRIVATE lossd_rpc lossd_client GTest::gmock GTest::gtest_main)
# Beside the CUDA backend, which it loads from there.
set_target_properties(lossd_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
