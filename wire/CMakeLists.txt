file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lossd_wire STATIC ${sources})
target_link_libraries(lossd_wire PUBLIC lossd_engine)
