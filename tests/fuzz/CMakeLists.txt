foreach(name checkpoint chunks request settings)
  if(LOSSD_SANITIZE STREQUAL address)
    add_executable(fuzz_${name} ${name}.cc)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  else()
    add_library(fuzz_${name} OBJECT EXCLUDE_FROM_ALL ${name}.cc)  # for clang-tidy
  endif()
  target_link_libraries(fuzz_${name} PRIVATE lossd_rpc lossd_client)
endforeach()

# One file of lossd_cli, whose others are slow to compile.
if(LOSSD_SANITIZE STREQUAL address)
  find_package(tomlplusplus REQUIRED)
  target_sources(fuzz_settings PRIVATE ${PROJECT_SOURCE_DIR}/server/cli/config.cc)
  target_link_libraries(fuzz_settings PRIVATE tomlplusplus::tomlplusplus)
endif()
