file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lossd_base STATIC ${sources})
target_link_libraries(lossd_base PUBLIC fmt::fmt)
