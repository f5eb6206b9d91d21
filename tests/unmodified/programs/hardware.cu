// What only a real GPU has: variables, printf, clusters, the properties, and cuBLAS.
#include <cassert>
#include <cooperative_groups.h>
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cub/cub.cuh>
#include <cuda.h>

#include "check.h"

struct Wide {
    char tag;
    double scale;
    float* inner;
    int padding[300];
};

__constant__ int offset;
__device__ int counter;

__global__ void greet(Wide wide) {
    counter += offset + wide.padding[299];
    printf("a kernel sees %c, %g and %g\n", wide.tag, wide.scale, wide.inner[1]);
}

__global__ void together() {
    atomicAdd(&counter, 1);
    cooperative_groups::this_grid().sync();
    if (cooperative_groups::this_grid().thread_rank() == 0) printf("the grid counts %d\n", counter);
}

__global__ void clustered() {
    if (blockIdx.x == 0) printf("a cluster has %u blocks\n", cooperative_groups::this_cluster().num_blocks());
}

__global__ void store(float* place, float value) { *place = value; }

__global__ void fail() { assert(offset < 0); }

static void show_properties() {
    cudaDeviceProp p;
    cudaFuncAttributes f;
    int grid, block;
    OK(cudaGetDeviceProperties(&p, 0));
    printf("%s %zu %zu %d %d.%d %d %d %d %zu %d %d %zu %zu %d %d %u\n", p.name, p.totalGlobalMem, p.sharedMemPerBlock, p.maxGridSize[2],
           p.major, p.minor, p.multiProcessorCount, p.maxTexture3DAlt[2], p.maxSurfaceCubemapLayered[1], p.surfaceAlignment, p.pciBusID,
           p.l2CacheSize, p.sharedMemPerBlockOptin, p.reservedSharedMemPerBlock, p.memoryPoolsSupported, p.clusterLaunch, p.gpuPciDeviceID);
    OK(cudaFuncGetAttributes(&f, greet));
    OK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, greet));
    printf("%zu %zu %d %d %d %d; %d blocks of %d\n", f.constSizeBytes, f.localSizeBytes, f.maxThreadsPerBlock, f.numRegs, f.binaryVersion,
           f.maxDynamicSharedSizeBytes, grid, block);
}

static void show(const char* what, const float* device) {
    float c[4];
    OK(cublasGetVector(4, sizeof(float), device, 1, c, 1));
    printf("%s: %g %g %g %g\n", what, c[0], c[1], c[2], c[3]);
}

static void multiply(float* a) {
    float *c = a + 64, alpha = 2, beta = 0, dot;
    cublasHandle_t blas;
    OK(cublasCreate(&blas));
    OK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, &alpha, a, 2, a, 2, &beta, c, 2));
    show("sgemm", c);
    OK(cublasSdot(blas, 4, a, 1, c, 1, &dot));
    printf("dot: %g\n", dot);
    float norm, sum, *list[] = {a, c}, **lists = (float**)(a + 128);
    int largest;
    OK(cublasSnrm2(blas, 4, a, 1, &norm));
    OK(cublasSasum(blas, 4, a, 1, &sum));
    OK(cublasIsamax(blas, 4, a, 1, &largest));
    printf("norm, sum and largest: %g %g %d\n", norm, sum, largest);
    OK(cudaMemcpy(lists, list, sizeof list, cudaMemcpyDefault));
    OK(cublasSgemmBatched(blas, CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 2, &alpha, lists, 2, lists, 2, &beta, lists + 1, 2, 1));
    OK(cublasSscal(blas, 4, &alpha, c, 1));
    show("a batch, scaled", c);
    OK(cublasSetPointerMode(blas, CUBLAS_POINTER_MODE_DEVICE));
    OK(cublasSaxpy(blas, 4, a + 2, a, 1, c, 1));
    show("axpy by a scalar of the GPU", c);

    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layout;
    cublasLtEpilogue_t bias = CUBLASLT_EPILOGUE_BIAS;
    OK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &bias, sizeof bias));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &a, sizeof a));
    OK(cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 2, 2, 2));
    OK(cublasLtMatmul((cublasLtHandle_t)blas, operation, &alpha, a, layout, a, layout, &beta, c, layout, c, layout, nullptr, nullptr, 0, 0));
    show("with a bias", c);
    OK(cublasDestroy(blas));
}

static void update_a_graph(float* device) {
    cudaStream_t stream;
    cudaGraph_t graphs[2];
    cudaGraphExec_t executable;
    cudaGraphExecUpdateResultInfo outcome;
    OK(cudaStreamCreate(&stream));
    for (int index : {0, 1}) {
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        store<<<1, 1, 0, stream>>>(device, 5 + index);
        OK(cudaStreamEndCapture(stream, &graphs[index]));
    }
    OK(cudaGraphInstantiate(&executable, graphs[0]));
    OK(cudaGraphExecUpdate(executable, graphs[1], &outcome));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamAddCallback(stream, [](cudaStream_t, cudaError_t status, void*) { printf("a callback gets %d\n", status); }, nullptr, 0));
    show("after the updated graph", device);
}

// A map holds its address, which differs between the two runs, so that is not shown.
static void encode_a_tensor_map(float* device) {
    decltype(&cuTensorMapEncodeTiled) encode;
    OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault));
    CUtensorMap map;
    cuuint64_t sides[] = {64, 32}, stride = 256;
    cuuint32_t tile[] = {16, 8}, steps[] = {1, 1};
    OK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, device, sides, &stride, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    printf("a tensor map: %d", map.opaque[0] == (cuuint64_t)device);
    for (int word = 1; word < 8; word++) printf(" %lx", (unsigned long)map.opaque[word]);
    puts("");
}

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    show_properties();
    float values[] = {1, 2, 3, 4}, *device;
    OK(cudaMalloc(&device, 1 << 20));
    OK(cudaMemcpy(device, values, sizeof values, cudaMemcpyDefault));
    Wide wide{'x', 0.5, device};
    int number = wide.padding[299] = 20, *address;
    OK(cudaMemcpyToSymbol(offset, &number, sizeof number));
    greet<<<1, 1>>>(wide);
    OK(cudaMemcpyFromSymbol(&number, counter, sizeof number));
    printf("the variable is %d\n", number);
    OK(cudaGetSymbolAddress((void**)&address, counter));
    OK(cudaMemset(address, 0, sizeof number));
    OK(cudaLaunchCooperativeKernel((void*)together, 8, 32, nullptr));
    OK(cudaDeviceSynchronize());

    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config{4, 1, 0, 0, &attribute, 1};
    OK(cudaLaunchKernelEx(&config, clustered));
    size_t room = 1 << 19;
    OK(cub::DeviceScan::InclusiveSum(device + 1024, room, device, device + 64, 4));
    show("CUB's sums", device + 64);
    multiply(device);
    update_a_graph(device + 64);
    encode_a_tensor_map(device);

    fail<<<1, 1>>>();
    SHOW(cudaDeviceSynchronize());
}
