# The Ascend back end, as two libraries: Huawei's compiler builds the kernels, and the host's builds the glue,
# because torch's headers need a newer C++ than Huawei's examples use. `pymmperf build` sets the variables.
cmake_minimum_required(VERSION 3.18)
project(pymmperf_ascend LANGUAGES CXX)

set(SOC_VERSION "" CACHE STRING "The chip, such as Ascend910B3")
set(TORCH_HOME "" CACHE PATH "The folder of the torch package")
set(TORCH_NPU_HOME "" CACHE PATH "The folder of the torch_npu package")
set(TORCH_CXX11_ABI 1 CACHE STRING "torch.compiled_with_cxx11_abi(), as 0 or 1")
set(TORCH_CXX_STANDARD 17 CACHE STRING "The C++ standard of torch's headers")
set(OUTPUT_FOLDER "${CMAKE_BINARY_DIR}" CACHE PATH "Where both libraries go")

list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_SOURCE_DIR}")
include(Architecture)
architecture_of("${SOC_VERSION}" architecture)
find_package(CANN REQUIRED)

get_filename_component(csrc "${CMAKE_CURRENT_SOURCE_DIR}/../csrc" ABSOLUTE)
file(GLOB kernel_sources "${csrc}/ascend/kernels/*.asc")
file(GLOB kernel_headers "${csrc}/ascend/kernels/*.h" "${csrc}/core/ascend_tiles.h")
set(kernel_library "${OUTPUT_FOLDER}/libpymmperf_ascend_kernels.so")
add_custom_command(OUTPUT "${kernel_library}"
  COMMAND "${CMAKE_COMMAND}" -E make_directory "${OUTPUT_FOLDER}"
  COMMAND "${CANN_COMPILER}" -shared -fPIC -O3 -std=c++17 --npu-arch=dav-${architecture} ${kernel_sources}
          -o "${kernel_library}"
  DEPENDS ${kernel_sources} ${kernel_headers}
  COMMENT "Compiling the AscendC kernels for dav-${architecture}"
  VERBATIM)
add_custom_target(kernels ALL DEPENDS "${kernel_library}")

file(GLOB glue_sources "${csrc}/ascend/*.cpp")
add_library(glue MODULE ${glue_sources} "${csrc}/core/ascend_tiling.cpp" "${csrc}/core/segments.cpp")
add_dependencies(glue kernels)
set_target_properties(glue PROPERTIES
  OUTPUT_NAME _ascend PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${OUTPUT_FOLDER}"
  CXX_STANDARD ${TORCH_CXX_STANDARD} CXX_VISIBILITY_PRESET hidden
  # torch, torch_npu and the runtime are loaded already, so only the kernels have to be found.
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN"
  # Parsing torch's headers is most of the build.
  UNITY_BUILD ON)
target_compile_options(glue PRIVATE -O2)
target_compile_definitions(glue PRIVATE
  PYMMPERF_NPU_ARCHITECTURE=${architecture} _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_include_directories(glue SYSTEM PRIVATE
  "${TORCH_HOME}/include" "${TORCH_HOME}/include/torch/csrc/api/include"
  "${TORCH_NPU_HOME}/include" "${TORCH_NPU_HOME}/include/third_party/acl/inc")
target_link_directories(glue PRIVATE "${OUTPUT_FOLDER}" "${TORCH_HOME}/lib" "${TORCH_NPU_HOME}/lib")
target_link_libraries(glue PRIVATE pymmperf_ascend_kernels c10 torch_cpu torch_npu "${CANN_RUNTIME}")
