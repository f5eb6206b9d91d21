// Regenerate the PTX with: scripts/build-ptx examples/prefill_decode/model.cu

// Stands in for a layer of a model. It takes `micros`, and fills the i-th of these blocks with `seed + i`.
extern "C" __global__ void attend(unsigned* layer, const unsigned* blocks, unsigned seed, unsigned micros) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < 1000ull * micros);
    layer[blocks[blockIdx.x] * blockDim.x + threadIdx.x] = seed + blockIdx.x;
}
