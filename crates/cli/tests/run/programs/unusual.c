// Allocates twice in the way that its argument names, and prints the two results. The memory on the host is 128 MiB.
//
// With STAND_IN it is instead a library in which those calls succeed and do nothing, as the simulated driver lacks them.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define UNUSUAL(X) \
    X(cuArrayCreate_v2) X(cuArray3DCreate_v2) X(cuMipmappedArrayCreate) X(cuGraphCreate) X(cuGraphAddMemAllocNode) \
    X(cuMemCreate) X(cuMemPoolCreate) X(cuMemAllocFromPoolAsync)

#ifdef STAND_IN
#define SUCCEED(name) int name(void) { return 0; }
UNUSUAL(SUCCEED)
#else
#define DECLARE(name) int name(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
UNUSUAL(DECLARE) DECLARE(cuInit) DECLARE(cuDevicePrimaryCtxRetain) DECLARE(cuCtxSetCurrent)
#define AT(place) ((uintptr_t) & (place))

enum { MIB = 1 << 20, PINNED = 1, DEVICE = 1, HOST_NUMA = 3, BYTE_FORMAT = 1 };

// A CUmemPoolProps, which starts as a CUmemAllocationProp does.
struct Properties { int kind, handle_types, place, id; char rest[72]; };

static int allocate(const char *how) {
    struct { size_t width, height; int format, channels; } flat = {64, 64, BYTE_FORMAT, 1};
    struct { size_t width, height, depth; int format, channels, flags; } deep = {64, 64, 64, BYTE_FORMAT, 1, 0};
    struct { struct Properties pool; void *access; size_t count, bytes, address; } node = {{PINNED, 0, DEVICE}, .bytes = MIB};
    struct Properties host = {PINNED, 0, HOST_NUMA};
    uintptr_t out = 0, owner = 1;
    if (!strcmp(how, "array")) return cuArrayCreate_v2(AT(out), AT(flat), 0, 0, 0);
    if (!strcmp(how, "3d-array")) return cuArray3DCreate_v2(AT(out), AT(deep), 0, 0, 0);
    if (!strcmp(how, "mipmap")) return cuMipmappedArrayCreate(AT(out), AT(deep), 2, 0, 0);
    if (!strcmp(how, "graph-node")) {
        int code = cuGraphCreate(AT(owner), 0, 0, 0, 0);
        return code ? code : cuGraphAddMemAllocNode(AT(out), owner, 0, 0, AT(node));
    }
    if (!strcmp(how, "host")) return cuMemCreate(AT(out), 128 * MIB, AT(host), 0, 0);
    int code = cuMemPoolCreate(AT(owner), AT(host), 0, 0, 0);
    return code ? code : cuMemAllocFromPoolAsync(AT(out), 128 * MIB, owner, 0, 0);
}

int main(int count, char **words) {
    uintptr_t context;
    if (cuInit(0, 0, 0, 0, 0) || cuDevicePrimaryCtxRetain(AT(context), 0, 0, 0, 0)) return 1;
    cuCtxSetCurrent(context, 0, 0, 0, 0);
    int first = allocate(words[1]);
    printf("%d %d\n", first, allocate(words[1]));
    return 0;
}
#endif
