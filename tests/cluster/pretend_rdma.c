/* Stands in front of the real libucp, and has it seem to have CUDA and an RDMA device. Data still goes by TCP.
 *
 * PRETEND_PEERMEM=1: the device can register GPU memory.
 * PRETEND_FABRIC=1: endpoints use the device.
 *
 * As UCX 1.18 does, it aborts if it is progressed with GPU memory in flight and no CUDA context. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define DRIVER(name) dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name)

enum { HOST, CUDA };

struct context_attr { uint64_t mask, request_size; unsigned thread_mode; uint64_t memory_types; };
struct map_params { uint64_t mask; void *address; size_t length; unsigned flags, prot, memory_type; };
struct request_param { uint32_t mask, flags; void *unused[5]; unsigned memory_type; void *info; };

/* For the test to read. */
int gpu_sends, gpu_fetches, started_in_a_context;

static void *gpu_request;

static int pretends(const char *name) { return getenv(name) && *getenv(name) == '1'; }

static int has_context(void) {
    void *context = NULL;
    return ((int (*)(void **))DRIVER("cuCtxGetCurrent"))(&context) == 0 && context;
}

int8_t ucp_context_query(void *context, struct context_attr *attr) {
    int8_t status = REAL(ucp_context_query)(context, attr);
    attr->memory_types |= 1 << CUDA;
    started_in_a_context |= has_context();
    return status;
}

/* Prints UCX's own text, with an RDMA transport in place of the one that is `named`. */
static void print_renamed(void (*print)(void *, FILE *), void *object, const char *named, FILE *stream) {
    char *text, *rest, *found;
    size_t len;
    FILE *copy = open_memstream(&text, &len);
    print(object, copy);
    fclose(copy);
    for (rest = text; (found = strstr(rest, named)); rest = strchr(found, '/'))
        fprintf(stream, "%.*src_verbs", (int)(found - rest), rest);
    fputs(rest, stream);
    free(text);
}

void ucp_context_print_info(void *context, FILE *stream) {
    REAL(ucp_context_print_info)(context, stream);
    print_renamed(REAL(ucp_context_print_info), context, "self/memory", stream);
}

void ucp_ep_print_info(void *ep, FILE *stream) {
    if (pretends("PRETEND_FABRIC"))
        print_renamed(REAL(ucp_ep_print_info), ep, "tcp/lo", stream);
    else
        REAL(ucp_ep_print_info)(ep, stream);
}

/* The memory domain of the transport `self` registers host memory, and no other. */
int8_t ucp_mem_map(void *context, const struct map_params *params, void **memory) {
    static char page[4096];
    struct map_params on_host = {params->mask, page, sizeof page, 0, 0, HOST};
    int is_gpu = params->mask & 1 << 4 && params->memory_type == CUDA;
    return REAL(ucp_mem_map)(context, is_gpu && pretends("PRETEND_PEERMEM") ? &on_host : params, memory);
}

void *ucp_am_send_nbx(void *ep, unsigned id, const void *header, size_t header_len, const void *data, size_t len,
                      const struct request_param *param) {
    if (param->memory_type != CUDA)
        return REAL(ucp_am_send_nbx)(ep, id, header, header_len, data, len, param);
    struct request_param on_host = *param;
    void *copy = malloc(len);
    on_host.memory_type = HOST;
    if (((int (*)(void *, const void *, size_t))DRIVER("cuMemcpyDtoH_v2"))(copy, data, len))
        abort();
    gpu_sends++;
    return gpu_request = REAL(ucp_am_send_nbx)(ep, id, header, header_len, copy, len, &on_host);
}

/* One receive into GPU memory at a time. */
static struct { void *request, *host, *gpu; size_t len; } fetch;

static void land(void) {
    if (((int (*)(void *, const void *, size_t))DRIVER("cuMemcpyHtoD_v2"))(fetch.gpu, fetch.host, fetch.len))
        abort();
    fetch.request = NULL;
    gpu_fetches++;
}

void *ucp_am_recv_data_nbx(void *worker, void *parcel, void *into, size_t len, const struct request_param *param) {
    if (param->memory_type != CUDA)
        return REAL(ucp_am_recv_data_nbx)(worker, parcel, into, len, param);
    struct request_param on_host = *param;
    on_host.memory_type = HOST;
    fetch.host = malloc(len), fetch.gpu = into, fetch.len = len;
    if (!(fetch.request = REAL(ucp_am_recv_data_nbx)(worker, parcel, fetch.host, len, &on_host)))
        land();
    return fetch.request;
}

void ucp_request_free(void *request) {
    if (request == fetch.request)
        land();
    if (request == gpu_request)
        gpu_request = NULL;
    REAL(ucp_request_free)(request);
}

unsigned ucp_worker_progress(void *worker) {
    if (gpu_request && !has_context()) {
        fputs("progressed with GPU memory in flight and no CUDA context\n", stderr);
        abort();
    }
    return REAL(ucp_worker_progress)(worker);
}
