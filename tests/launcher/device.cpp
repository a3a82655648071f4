// Stands in for a Blackwell GPU: it describes itself, and notes each GEMM that it is asked to run.
// build.py binds whatever else would reach the GPU to `succeed`.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>
#include <unordered_set>

extern "C" {

// launcher.py sets these.
int device_major, device_minor, device_processors;
void (*on_launch)(char const* kernel);

long succeed() { return 0; }

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* answer, cudaDeviceAttr question, int) {
  if (question == cudaDevAttrComputeCapabilityMajor) *answer = device_major;
  else if (question == cudaDevAttrComputeCapabilityMinor) *answer = device_minor;
  else if (question == cudaDevAttrMultiProcessorCount) *answer = device_processors;
  else return cudaErrorNotSupported;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* answer) {
  *answer = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

char const* cudaGetErrorString(cudaError_t) { return "device.cpp has no answer to this"; }

CUresult cuGetErrorString(CUresult, char const** message) {
  *message = "device.cpp refuses this, as cuda.h says that the driver would";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static char only;
  *context = reinterpret_cast<CUcontext>(&only);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext, unsigned long long* id) {
  *id = 0;
  return CUDA_SUCCESS;
}

// A function's handle is its name.
CUresult cuModuleGetFunction(CUfunction* handle, CUmodule, char const* name) {
  static std::unordered_set<std::string> known;
  *handle = (CUfunction)known.emplace(name).first->c_str();
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(CUlaunchConfig const* launch, CUfunction handle, void**, void**) {
  for (unsigned blocks : {launch->gridDimY, launch->gridDimZ})
    if (blocks == 0 || blocks >= 1 << 16) return CUDA_ERROR_INVALID_VALUE;
  on_launch((char const*)handle);
  return CUDA_SUCCESS;
}

// A TMA descriptor, held to the sizes and strides that cuda.h documents.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType dtype, cuuint32_t axes, void*,
                                cuuint64_t const* shape, cuuint64_t const* byte_strides,
                                cuuint32_t const* tile, cuuint32_t const*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  auto const refused = CUDA_ERROR_INVALID_VALUE;
  if (axes == 0 || axes > 5) return refused;
  unsigned stride_step = 16;
  if (dtype == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B && shape[0] % 2) return refused;
  if (dtype == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B) {
    if (shape[0] % 128 || tile[0] != 128) return refused;
    stride_step = 32;
  }
  for (unsigned axis = 0; axis < axes; ++axis)
    if ((shape[axis] - 1) >> 32 || (tile[axis] - 1) >> 8) return refused;  // 0 wraps around
  for (unsigned axis = 0; axis + 1 < axes; ++axis)
    if (byte_strides[axis] % stride_step || byte_strides[axis] >> 40) return refused;
  return CUDA_SUCCESS;
}
}
