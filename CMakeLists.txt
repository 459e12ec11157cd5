cmake_minimum_required(VERSION 3.18...3.30)
project(aquaserve LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(SOURCES aquaserve/kernels/cpu/csrc)

find_package(Threads REQUIRED)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# Symbols stay, so that profiles name the kernels.
nanobind_add_module(_native NOSTRIP ${SOURCES}/module.cpp ${SOURCES}/pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# One wheel serves every CPU: the kernels are built for each instruction set, and one is chosen at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT ${SOURCES}/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa})
  target_compile_options(${isa} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mbmi2 -mtune=skylake)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 ${AVX512} -mavx512bf16 -mavx512vnni)
endif()

install(TARGETS _native LIBRARY DESTINATION aquaserve/kernels/cpu)
