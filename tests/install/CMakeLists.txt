# A project of its own, which tests/python/test_package.py builds against an installed lossd.
cmake_minimum_required(VERSION 3.25)
project(lossd_install_test LANGUAGES CXX)

find_package(lossd 0.1 REQUIRED)

add_executable(micro_batches micro_batches.cc)
target_link_libraries(micro_batches PRIVATE lossd::client)
