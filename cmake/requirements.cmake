# Looks for everything that the build needs, so that one message names all that is missing.

# Each entry is a file, then the Debian package that has it.
set(required_programs
  pkg-config:pkg-config protoc:protobuf-compiler grpc_cpp_plugin:protobuf-compiler-grpc)
set(required_headers
  absl/cleanup/cleanup.h:libabsl-dev
  CLI/CLI.hpp:libcli11-dev
  fmt/format.h:libfmt-dev
  gloo/reduce.h:libgloo-dev
  google/protobuf/message.h:libprotobuf-dev
  grpcpp/grpcpp.h:libgrpc++-dev
  nlohmann/json.hpp:nlohmann-json3-dev
  oneapi/dnnl/dnnl.h:libdnnl-dev
  openssl/crypto.h:libssl-dev
  prometheus/exposer.h:prometheus-cpp-dev
  spdlog/spdlog.h:libspdlog-dev
  toml++/toml.h:libtomlplusplus-dev)

function(refuse_missing files packages)
  list(JOIN files ", " files)
  list(JOIN packages " " packages)
  message(FATAL_ERROR "lossd: cannot find ${files}. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${packages}\n")
endfunction()

# Before project(), which would stop with a message of its own.
function(require_compiler)
  find_program(compiler NAMES c++ g++ clang++ NO_CACHE)
  if(NOT compiler AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
    refuse_missing("a C++ compiler" build-essential)
  endif()
endfunction()

function(require_system_packages)
  foreach(entry IN LISTS required_programs required_headers)
    string(REGEX MATCH "(.+):(.+)" _ ${entry})
    set(file ${CMAKE_MATCH_1})
    set(package ${CMAKE_MATCH_2})
    unset(found)
    if(entry IN_LIST required_programs)
      find_program(found ${file} NO_CACHE)
    else()
      find_path(found ${file} NO_CACHE)
    endif()
    if(NOT found)
      list(APPEND files ${file})
      list(APPEND packages ${package})
    endif()
  endforeach()
  if(LOSSD_PYTHON AND NOT Python_Development.Module_FOUND)
    list(APPEND files Python.h)
    list(APPEND packages python3-dev)
  endif()
  if(files)
    refuse_missing("${files}" "${packages}")
  endif()
endfunction()

# Sets `variable` to the folder of an installed Python package, without importing it.
function(find_python_package variable name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml line REGEX "^requires = ")
    string(REGEX MATCH "\"[a-z-]*${variable}[^\"]*\"" requirement "${line}")
    message(FATAL_ERROR "lossd: cannot find the Python package ${name}. Run:\n"
                        "  ${Python_EXECUTABLE} -m pip install ${requirement}\n"
                        "A build with -DLOSSD_CUDA=OFF -DLOSSD_PYTHON=OFF needs no such package.")
  endif()
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
