// Regenerate the PTX with: scripts/build-ptx examples/stencil_3d/stencil.cu

// One step on the inside of a cube of `side` cells each way. A block takes a row, and the halo is only read.
extern "C" __global__ void stencil(const unsigned* now, unsigned* next, const unsigned* source, unsigned side) {
    unsigned plane = side * side, i = (blockIdx.y + 1) * plane + (blockIdx.x + 1) * side + threadIdx.x + 1;
    next[i] = *source + now[i] + 2 * now[i - 1] + 3 * now[i + 1] + 5 * now[i - side] + 7 * now[i + side] +
              11 * now[i - plane] + 13 * now[i + plane];
}
