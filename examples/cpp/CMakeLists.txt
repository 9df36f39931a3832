cmake_minimum_required(VERSION 3.25)
project(lossd_example LANGUAGES CXX)

find_package(lossd 0.1 REQUIRED)

add_executable(fit_head fit_head.cc)
target_link_libraries(fit_head PRIVATE lossd::client)
