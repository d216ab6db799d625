/* A libcuda.so.1 with the calls that Triton's launcher makes. It computes nothing.
 *
 * It refuses what an H100's driver would: a grid, block or shared-memory size past the GPU's
 * limits, and a tensor map that breaks the rules of cuTensorMapEncodeTiled. The reason comes back
 * as the error's text. environment.py builds it, and kernels.py loads it under --no-data.
 */
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>

enum { MAX_THREADS = 1024, MAX_GRID_YZ = 65535, DEFAULT_SHARED = 48 * 1024, MAX_SHARED = 227 * 1024 };

/* A loaded kernel. It has only the most shared memory that a launch may ask for. */
struct CUfunc_st {
    unsigned allowed_shared;
};

/* The reason for this thread's latest failure, which cuGetErrorString gives. */
static _Thread_local const char *reason = "unknown error";

#define REQUIRE(condition, otherwise) \
    if (!(condition)) return reason = otherwise, CUDA_ERROR_INVALID_VALUE

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    REQUIRE(function && parameters && !extra, "a launch lacks its function or its parameters");
    REQUIRE(config->gridDimX <= INT32_MAX, "a grid's first dimension is over 2^31 - 1");
    REQUIRE(config->gridDimY <= MAX_GRID_YZ && config->gridDimZ <= MAX_GRID_YZ, "a grid's dimension is over 65535");
    REQUIRE(config->blockDimX <= MAX_THREADS, "a block has over 1024 threads");
    REQUIRE(config->sharedMemBytes <= function->allowed_shared, "a launch asks for too much shared memory");
    REQUIRE(config->hStream, "a launch is on no stream");
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    REQUIRE(rank >= 1 && rank <= 5, "a tensor map's rank is not from 1 to 5");
    REQUIRE((uintptr_t)address % 16 == 0, "a tensor map's address is not a multiple of 16");
    for (cuuint32_t axis = 0; axis < rank; axis++) {
        REQUIRE(shape[axis] >= 1 && shape[axis] <= 1ull << 32, "a tensor map's dimension is not from 1 to 2^32");
        REQUIRE(box[axis] >= 1 && box[axis] <= 256, "a tensor map's box is not from 1 to 256 wide");
        REQUIRE(axis == 0 || strides[axis - 1] % 16 == 0, "a tensor map's stride is not a multiple of 16");
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    (*function)->allowed_shared = DEFAULT_SHARED;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->allowed_shared = value;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = MAX_SHARED; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

/* Accepts any pointer. Only Python knows which tensors are device memory, so kernels.py checks. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = reason, CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)image, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = NULL, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = NULL, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
