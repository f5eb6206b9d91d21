// Each program prints what it finds, and must print the same on a local GPU and on a remote one.
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <fstream>
#include <string>

#define OK(call) \
    if (int code = (call)) printf("%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, code), exit(1)
#define SHOW(call) printf("%s: %s\n", #call, cudaGetErrorName(call)), (void)cudaGetLastError()

// As maps.py: a program that was meant to run without NVIDIA's driver fails at its end if it did not.
static struct Maps {
    ~Maps() {
        std::ifstream maps("/proc/self/maps");
        for (std::string line; getenv("GPULANE_REMOTE_PLAN") && getline(maps, line);) {
            auto has = [&](const char* text) { return line.find(text) != line.npos; };
            if (has("/dev/nvidia") || (has("/libcuda.so") && !has("/gpulane"))) puts(line.c_str()), fflush(stdout), _Exit(1);
        }
    }
} maps;
