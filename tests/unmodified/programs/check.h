// Each program prints what it finds, and must print the same on a local GPU and on a remote one.
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>

#define OK(call) \
    if (int code = (call)) printf("%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, code), exit(1)
#define SHOW(call) printf("%s: %s\n", #call, cudaGetErrorName(call)), (void)cudaGetLastError()
