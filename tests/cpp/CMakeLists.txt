find_package(GTest REQUIRED)
file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
add_executable(lossd_tests ${tests})
target_link_libraries(lossd_tests PRIVATE lossd_rpc lossd_client GTest::gmock GTest::gtest_main)
# The tests' own code takes far longer to optimise than to run.
target_compile_options(lossd_tests PRIVATE -O0)
# Beside the CUDA backend, which it loads from there.
set_target_properties(lossd_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

foreach(version 22602 22700)
  add_library(fake_nccl_${version} MODULE fake_nccl.cc)
  target_compile_definitions(fake_nccl_${version} PRIVATE FAKE_VERSION=${version})
  set_target_properties(fake_nccl_${version} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_dependencies(lossd_tests fake_nccl_${version})
endforeach()

# tsan.supp says what TSan cannot see.
if(LOSSD_SANITIZE STREQUAL thread)
  add_executable(lossd_engine_tests engine_test.cc fp8_test.cc kernels_test.cc planner_test.cc
                                    threads_test.cc ${PROJECT_SOURCE_DIR}/client/cpp/calls.cc)
  target_link_libraries(lossd_engine_tests PRIVATE lossd_store GTest::gmock GTest::gtest_main)
  add_executable(lossd_client_tests client_threads_test.cc)
  target_link_libraries(lossd_client_tests PRIVATE lossd_rpc lossd_client GTest::gmock GTest::gtest_main)
  set_target_properties(lossd_engine_tests lossd_client_tests
                        PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
