cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(lossd VERSION ${version} LANGUAGES CXX)

option(LOSSD_CUDA "Build the CUDA backend if nvcc is found" ON)
option(LOSSD_PYTHON "Build the Python module" ON)
option(LOSSD_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)
add_compile_definitions(LOSSD_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR})

find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Protobuf REQUIRED)
find_package(spdlog REQUIRED)
find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
find_program(GRPC_PLUGIN grpc_cpp_plugin REQUIRED)
find_library(DNNL dnnl REQUIRED)

# Sets `variable` to the folder of an installed Python package, without importing it.
function(find_python_package variable name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(bench/load)
if(LOSSD_TESTS)
  add_subdirectory(tests/cpp)
endif()
