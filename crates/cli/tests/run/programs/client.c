// An unmodified CUDA program, which reaches the driver in the way that its first argument names:
//   linked, dlsym, proc1 (cuGetProcAddress) or proc2 (cuGetProcAddress_v2).
// Its second argument is what it does:
//   list      prints each GPU's UUID and name, then runs the rest of the arguments as a command
//   allocate  prints whether each way to allocate gives managed memory
//   per-thread does so through the per-thread-stream functions
//   create    prints the memory in use as a block of cuMemCreate loses its handle, its mapping and a retained handle
//   capture   allocates while a graph is captured
//   old-abi   prints what CUDA 2's cuMemAlloc returns
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef int (*Function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

#define LINKED_FUNCTIONS(X) \
    X(cuInit) X(cuDeviceGetCount) X(cuDeviceGetUuid_v2) X(cuDeviceGetName) X(cuDevicePrimaryCtxRetain) \
    X(cuCtxSetCurrent) X(cuPointerGetAttribute) X(cuDeviceGetDefaultMemPool) X(cuMemGetInfo_v2) \
    X(cuMemAlloc) X(cuMemAlloc_v2) X(cuMemAllocPitch_v2) X(cuMemFree_v2) X(cuMemAllocAsync) \
    X(cuMemAllocAsync_ptsz) X(cuMemAllocFromPoolAsync) X(cuMemAllocFromPoolAsync_ptsz) X(cuMemFreeAsync) \
    X(cuMemFreeAsync_ptsz) X(cuMemCreate) X(cuMemAddressReserve) X(cuMemMap) X(cuMemUnmap) X(cuMemRelease) \
    X(cuMemRetainAllocationHandle) X(cuStreamCreate) X(cuStreamBeginCapture_v2) X(cuStreamEndCapture)

#ifdef LINKED
#define DECLARE(name) int name(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
LINKED_FUNCTIONS(DECLARE)
#endif

static const char *way;

// `name` and `suffix` together are the exported symbol, and `version` selects it in cuGetProcAddress.
static Function find(const char *name, const char *suffix, int version) {
    char symbol[64];
    snprintf(symbol, sizeof symbol, "%s%s", name, suffix);
#ifdef LINKED
#define MATCH(name) if (!strcmp(symbol, #name)) return name;
    LINKED_FUNCTIONS(MATCH)
    abort();
#endif
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!strcmp(way, "dlsym")) return (Function)dlsym(driver, symbol);

    // As the CUDA runtime does, ask cuGetProcAddress for itself first.
    int second = !strcmp(way, "proc2"), status;
    int (*get)(const char *, void *, int, uint64_t, int *) =
        dlsym(driver, second ? "cuGetProcAddress_v2" : "cuGetProcAddress");
    Function found = NULL;
    get("cuGetProcAddress", &get, second ? 12000 : 11030, 0, &status);
    get(name, &found, version, strcmp(suffix, "_ptsz") ? 0 : 2, &status);
    return found;
}

static void call(const char *name, const char *suffix, const uintptr_t *a) {
    int code = find(name, suffix, 12000)(a[0], a[1], a[2], a[3], a[4]);
    if (code) {
        fprintf(stderr, "%s%s returned %d\n", name, suffix, code);
        exit(1);
    }
}

#define CALL(name, suffix, ...) call(#name, suffix, (uintptr_t[5]){__VA_ARGS__})
#define AT(place) ((uintptr_t) & (place))

static void list(void) {
    int count;
    CALL(cuDeviceGetCount, "", AT(count));
    for (int device = 0; device < count; device++) {
        unsigned char uuid[16];
        char name[256];
        CALL(cuDeviceGetUuid, "_v2", AT(uuid), device);
        CALL(cuDeviceGetName, "", AT(name), sizeof name, device);
        for (int i = 0; i < 16; i++) printf("%02x", uuid[i]);
        printf(" %s\n", name);
    }
}

static void print_in_use(void) {
    size_t available, total;
    CALL(cuMemGetInfo, "_v2", AT(available), AT(total));
    printf("%zu of %zu MiB\n", (total - available) >> 20, total >> 20);
}

static void allocate(const char *suffix) {
    enum { MIB = 1 << 20, IS_MANAGED = 8 };
    uintptr_t block[4], pitch, pool;
    CALL(cuDeviceGetDefaultMemPool, "", AT(pool), 0);
    CALL(cuMemAlloc, "_v2", AT(block[0]), MIB);
    CALL(cuMemAllocPitch, "_v2", AT(block[1]), AT(pitch), 1000, 2048, 4);
    CALL(cuMemAllocAsync, suffix, AT(block[2]), 4 * MIB, 0);
    CALL(cuMemAllocFromPoolAsync, suffix, AT(block[3]), 8 * MIB, pool, 0);
    for (int i = 0; i < 4; i++) {
        unsigned managed = 0;
        CALL(cuPointerGetAttribute, "", AT(managed), IS_MANAGED, block[i]);
        printf("%s ", managed ? "managed" : "device");
    }
    print_in_use();
    for (int i = 0; i < 2; i++) CALL(cuMemFree, "_v2", block[i]);
    for (int i = 2; i < 4; i++) CALL(cuMemFreeAsync, suffix, block[i], 0);
    print_in_use();
}

static void create(void) {
    enum { BYTES = 8 << 20, PINNED = 1, DEVICE = 1 };
    uint64_t properties[4] = {PINNED, DEVICE};
    uintptr_t handle, address;
    CALL(cuMemCreate, "", AT(handle), BYTES, AT(properties));
    CALL(cuMemAddressReserve, "", AT(address), BYTES);
    CALL(cuMemMap, "", address, BYTES, 0, handle);
    CALL(cuMemRelease, "", handle);
    print_in_use();
    CALL(cuMemRetainAllocationHandle, "", AT(handle), address);
    CALL(cuMemUnmap, "", address, BYTES);
    print_in_use();
    CALL(cuMemRelease, "", handle);
    print_in_use();
}

static void capture(void) {
    uintptr_t stream, block, graph;
    CALL(cuStreamCreate, "", AT(stream));
    CALL(cuStreamBeginCapture, "_v2", stream);
    CALL(cuMemAllocAsync, "", AT(block), 1 << 20, stream);
    CALL(cuStreamEndCapture, "", stream, AT(graph));
}

int main(int count, char **words) {
    way = words[1];
    CALL(cuInit, "", 0);
    if (!strcmp(words[2], "list")) {
        list();
        fflush(stdout);
        return count > 3 ? execvp(words[3], words + 3) : 0;
    }
    uintptr_t context;
    CALL(cuDevicePrimaryCtxRetain, "", AT(context), 0);
    CALL(cuCtxSetCurrent, "", context);
    if (!strcmp(words[2], "old-abi")) {
        uint32_t address[2] = {0, 7};
        int code = find("cuMemAlloc", "", 2000)(AT(address), 64, 0, 0, 0);
        printf("%d %u\n", code, address[1]);
    } else if (!strcmp(words[2], "create")) {
        create();
    } else if (!strcmp(words[2], "capture")) {
        capture();
    } else {
        allocate(strcmp(words[2], "per-thread") ? "" : "_ptsz");
    }
    return 0;
}
