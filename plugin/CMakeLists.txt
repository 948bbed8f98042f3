# cmake -S plugin -B build -DTENSORRT_INCLUDE_DIR=/path/to/include && cmake --build build -j
cmake_minimum_required(VERSION 3.22)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # PTX, which the driver compiles for any GPU from Turing on. Name yours to spare that wait.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual CACHE STRING "GPU generations, such as 120 or 90-virtual")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release or Debug")
endif()
project(grid_sample_5d LANGUAGES CXX CUDA)
option(GS5D_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

find_package(CUDAToolkit 12.0 REQUIRED)
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h
  HINTS ENV LABKIT_TENSORRT_HEADERS PATHS /usr/local/tensorrt PATH_SUFFIXES include)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(kernels OBJECT
  src/interface.cu src/kernels_fp32.cu src/kernels_fp16.cu src/kernels_bf16.cu)
target_include_directories(kernels PRIVATE include)

function(add_gs5d_library name)
  add_library(${name} SHARED $<TARGET_OBJECTS:kernels> ${ARGN})
  target_include_directories(${name} PUBLIC include)
  # The CUDA runtime is linked in, and hidden so that it cannot be taken for the program's.
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS ${name})
endfunction()

add_gs5d_library(grid_sample_5d)
install(FILES include/grid_sample_5d.h TYPE INCLUDE)
if(TENSORRT_INCLUDE_DIR)
  if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
    message(FATAL_ERROR "${TENSORRT_INCLUDE_DIR} has no NvInferRuntime.h")
  endif()
  add_gs5d_library(grid_sample_5d_plugin src/plugin.cpp)
  target_include_directories(grid_sample_5d_plugin SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
else()
  message(WARNING "TensorRT's headers were not found, so only the kernel is built. "
                  "Set TENSORRT_INCLUDE_DIR for the plugin.")
endif()

if(GS5D_TESTS)
  enable_testing()
  add_executable(kernel_test tests/kernel_test.cpp)
  target_link_libraries(kernel_test grid_sample_5d CUDA::cudart_static)
  add_test(kernel kernel_test)
  set_tests_properties(kernel PROPERTIES SKIP_RETURN_CODE 77)
  if(TENSORRT_INCLUDE_DIR)
    add_executable(life_cycle_test tests/life_cycle_test.cpp)
    target_include_directories(life_cycle_test SYSTEM PRIVATE include ${TENSORRT_INCLUDE_DIR})
    target_link_libraries(life_cycle_test CUDA::cudart_static ${CMAKE_DL_LIBS})
    add_test(NAME life_cycle COMMAND life_cycle_test $<TARGET_FILE:grid_sample_5d_plugin>)
    set_tests_properties(life_cycle PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endif()
