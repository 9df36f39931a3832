# Defines lossd::grpc, the system's gRPC for C++, if pkg-config knows it. Projects that use an
# installed lossd run this too.
#
# pkg-config takes over a second for each query, as it walks every path through the graph of
# Abseil's libraries. pkg_check_modules would make dozens of queries, so this makes one and caches it.

find_package(PkgConfig QUIET)
if(NOT LOSSD_GRPC_FLAGS AND PKG_CONFIG_FOUND)
  # As in pkg_check_modules, gRPC may be under a prefix that CMake was given.
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND /lib/pkgconfig OUTPUT_VARIABLE lossd_pkgconfig_folders)
  list(JOIN lossd_pkgconfig_folders : lossd_pkgconfig_folders)
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env "PKG_CONFIG_PATH=$ENV{PKG_CONFIG_PATH}:${lossd_pkgconfig_folders}"
            ${PKG_CONFIG_EXECUTABLE} --cflags --libs grpc++
    OUTPUT_VARIABLE lossd_grpc_flags)
  separate_arguments(lossd_grpc_flags UNIX_COMMAND "${lossd_grpc_flags}")
  list(REMOVE_DUPLICATES lossd_grpc_flags)
  set(LOSSD_GRPC_FLAGS "${lossd_grpc_flags}" CACHE INTERNAL "pkg-config's flags for grpc++")
endif()

if(LOSSD_GRPC_FLAGS AND NOT TARGET lossd::grpc)
  add_library(lossd::grpc INTERFACE IMPORTED)
  foreach(lossd_flag IN LISTS LOSSD_GRPC_FLAGS)
    if(lossd_flag MATCHES "^-I(.+)")
      target_include_directories(lossd::grpc INTERFACE ${CMAKE_MATCH_1})
    elseif(lossd_flag MATCHES "^-(l|L|Wl,)")
      target_link_libraries(lossd::grpc INTERFACE ${lossd_flag})
    else()
      target_compile_options(lossd::grpc INTERFACE ${lossd_flag})
    endif()
  endforeach()
endif()
