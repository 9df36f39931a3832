add_executable(lossd_soak forms.cc main.cc menu.cc trainer.cc)
target_link_libraries(lossd_soak PRIVATE lossd_cli lossd_load ${CMAKE_DL_LIBS})
# Beside the CUDA backend, which it loads from there.
set_target_properties(lossd_soak PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
