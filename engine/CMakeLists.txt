file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(lossd_engine STATIC ${sources})
target_link_libraries(lossd_engine PUBLIC lossd_kernels lossd_messages)
