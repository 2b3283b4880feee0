# Finds Huawei's compiler and the ACL runtime under CANN_HOME, which defaults to the variable that CANN's
# set_env.sh exports. Sets CANN_COMPILER and CANN_RUNTIME.
set(CANN_HOME "$ENV{ASCEND_HOME_PATH}" CACHE PATH "The CANN toolkit")
set(platform "${CANN_HOME}/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux")

# Nothing outside the toolkit, so that the compiler is the one whose version is in the stamp.
find_program(CANN_COMPILER bisheng NO_DEFAULT_PATH
  PATHS "${CANN_HOME}/bin" "${platform}/ccec_compiler/bin" "${CANN_HOME}/compiler/ccec_compiler/bin"
        "${CANN_HOME}/tools/bisheng_compiler/bin")
find_library(CANN_RUNTIME ascendcl NO_DEFAULT_PATH PATHS "${CANN_HOME}/lib64" "${platform}/lib64")

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CANN REQUIRED_VARS CANN_COMPILER CANN_RUNTIME
  REASON_FAILURE_MESSAGE "bisheng and libascendcl.so must both be under '${CANN_HOME}'. Install the CANN toolkit.")
