// gpulane: moves data between GPUs, in one process, between processes and between hosts. docs/c.md is the manual.
// It is C99 and C++, and needs no header of CUDA's. cbindgen writes it from crates/c.
//
// These rules hold for every function, unless its comment says otherwise.
//
// Errors    It gives a status, and gpulane_last_error says why. NULL is an error for a pointer that is not optional.
// Handles   One that you are given is yours, until you pass it to its `destroy`, which also takes NULL. Each keeps alive
//           what it needs, so destroy them in any order. If a call fails, the handle that it was to give is NULL.
// Pointers  What you pass stays yours. gpulane is done with it when the call returns, but for a `buffer`, `input` or `output`.
// Buffers   Such a one is any memory: pageable, pinned, from cudaMalloc or a pool, VMM or managed. It must stay valid, and
//           you must not write it, or read it if it is a destination, until its operation has ended.
// Requests  `request` is optional. With it, the call returns at once, and you must pass the request to gpulane_wait until
//           it has ended. Without it, the call returns when the operation has ended, and gives no result.
// Streams   An operation starts after the work that is on `stream`, unless it has no bytes. GPULANE_NO_STREAM is none.
//           NULL is the default stream of the buffer's GPU, or for host memory of the thread's, if it has one. A stream must
//           be of a primary context, as the runtime's are.
// Teams     A collective on GPU memory with a stream and no request is queued on the stream, as in NCCL, and has ended
//           when the stream has passed it. Only that and a plan can be captured in a graph. To work in place, let `input`
//           and `output` be equal, or the smaller be this rank's part of the larger. A side that a rank does not use may be NULL.
// Structs   Zero one, and set its `struct_size` to its sizeof, also if the call fills it. Zeros are the defaults.
//           `options` is optional.
// Units     Sizes and offsets count bytes, and timeouts seconds. A wait with a timeout of 0 only tests. In a config or
//           a plan, 0 is the default.
// Threads   Any threads may use a handle at once, but only one at a time a request or a message.

#ifndef GPULANE_H
#define GPULANE_H

#include <stddef.h>
#include <stdint.h>

// The same type as CUstream and cudaStream_t.
typedef struct CUstream_st *gpulane_stream_t;

// As a stream: the operation follows none.
#define GPULANE_NO_STREAM ((gpulane_stream_t)(intptr_t)-1)

// The version of this header. Each release that adds to it raises the number.
#define GPULANE_API_VERSION 1

// In place of a GPU's number: there is none.
#define GPULANE_NO_GPU -1

// A config's flag: a transfer between GPUs fails rather than fall back to staging.
#define GPULANE_CONFIG_STRICT 1

// A config's flag: later memory from cudaMallocAsync goes zero copy between processes.
#define GPULANE_CONFIG_SHARE_POOL 2

// As a timeout: no limit. Any negative number means that.
#define GPULANE_FOREVER -1.0

// An option's flag: you vouch that the buffer is ordinary host memory, which saves asking the driver.
// It counts only with GPULANE_NO_STREAM and no layout.
#define GPULANE_OPTION_HOST_MEMORY 1

// An option's flag: once a put, get or batch has moved its bytes, the peer is sent the notification.
#define GPULANE_OPTION_NOTIFY 2

// What a call gives. Later releases may add errors.
typedef enum {
  GPULANE_OK = 0,
  // The call's own timeout has passed. That ends nothing, and the call can be made again.
  GPULANE_NOT_READY = 1,
  // Also a bad GPULANE_* variable, and bytes that are no address or key.
  GPULANE_ERROR_INVALID_ARGUMENT = 2,
  GPULANE_ERROR_LIMIT = 3,
  // There is no driver, or no such GPU.
  GPULANE_ERROR_NO_GPU = 4,
  GPULANE_ERROR_OUT_OF_MEMORY = 5,
  GPULANE_ERROR_CUDA = 6,
  GPULANE_ERROR_SYSTEM = 7,
  // No lane leads to the peer, or it has another key.
  GPULANE_ERROR_UNREACHABLE = 8,
  GPULANE_ERROR_VERSION = 9,
  // The peer or a rank has died, or the link has broken.
  GPULANE_ERROR_PEER_LOST = 10,
  GPULANE_ERROR_CLOSED = 11,
  // The other side of the transfer or collective has failed, or has declined the message.
  GPULANE_ERROR_ABORTED = 12,
  // A peer was later than a plan's or a team's timeout allows.
  GPULANE_ERROR_TIMEOUT = 13,
  GPULANE_ERROR_CANCELLED = 14,
  // The buffer cannot hold the message. A tagged one stays for the next receive.
  GPULANE_ERROR_TOO_SHORT = 15,
  // The region is gone, too short, or lacks the right.
  GPULANE_ERROR_REFUSED = 16,
  // Two ranks have made different calls.
  GPULANE_ERROR_MISMATCH = 17,
  // Strict mode forbids the fallback that the transfer needed.
  GPULANE_ERROR_SLOW_PATH = 18,
  // This process is a fork of one that had used gpulane.
  GPULANE_ERROR_FORKED = 19,
  // The process has called gpulane_finalize, or has begun to exit.
  GPULANE_ERROR_FINALIZED = 20,
  // A bug in gpulane. Please report its message.
  GPULANE_ERROR_INTERNAL = 21,
} gpulane_status_t;

// What gpulane_alloc gives.
typedef enum {
  // On the context's GPU, in arenas that peers keep mapped.
  GPULANE_MEMORY_CUDA = 0,
  GPULANE_MEMORY_HOST_PINNED = 1,
  // Host memory that this host's other processes can map.
  GPULANE_MEMORY_HOST_SHARED = 2,
} gpulane_memory_t;

// What a region allows its peers.
typedef enum {
  GPULANE_RIGHTS_NONE = 0,
  GPULANE_RIGHTS_READ = 1,
  GPULANE_RIGHTS_WRITE = 2,
  GPULANE_RIGHTS_READ_WRITE = 3,
} gpulane_rights_t;

typedef enum {
  GPULANE_ATOMIC_ADD = 0,
  GPULANE_ATOMIC_AND = 1,
  GPULANE_ATOMIC_OR = 2,
  GPULANE_ATOMIC_XOR = 3,
  GPULANE_ATOMIC_SWAP = 4,
  GPULANE_ATOMIC_COMPARE_SWAP = 5,
} gpulane_atomic_op_t;

// What block `n` of a table is.
typedef enum {
  // Block `n` of every region, as in the layers of a KV cache.
  GPULANE_BLOCKS_LAYERS = 0,
  // The nth, counting through the first region and then through the next.
  GPULANE_BLOCKS_FLAT = 1,
  // `sizes[n]` bytes at `offsets[n]` in the nth region. A region may be named many times.
  GPULANE_BLOCKS_LIST = 2,
} gpulane_numbering_t;

typedef enum {
  // A message. It matches the same tag in a plan of the peer's, and never an ordinary request.
  GPULANE_ITEM_SEND = 1,
  GPULANE_ITEM_RECV = 2,
  // An access to the peer's region, at `offset` or in `remote_layout`. The peer needs no plan.
  GPULANE_ITEM_PUT = 3,
  GPULANE_ITEM_GET = 4,
  // A peer's region for your own kernels, which number the windows in their order. It has no buffer.
  GPULANE_ITEM_WINDOW = 5,
} gpulane_item_kind_t;

// The type of a collective's elements.
typedef enum {
  GPULANE_INT8 = 0,
  GPULANE_UINT8 = 1,
  GPULANE_INT32 = 2,
  GPULANE_UINT32 = 3,
  GPULANE_INT64 = 4,
  GPULANE_UINT64 = 5,
  GPULANE_FLOAT16 = 6,
  GPULANE_FLOAT32 = 7,
  GPULANE_FLOAT64 = 8,
  GPULANE_BFLOAT16 = 9,
  GPULANE_INT16 = 10,
  GPULANE_UINT16 = 11,
} gpulane_data_type_t;

typedef enum {
  GPULANE_SUM = 0,
  GPULANE_PRODUCT = 1,
  GPULANE_MAX = 2,
  GPULANE_MIN = 3,
  GPULANE_AVERAGE = 4,
} gpulane_reduce_op_t;

// Numbered blocks of many regions, which are all on one GPU or all on the host.
typedef struct gpulane_block_table_t gpulane_block_table_t;

// One GPU's entry to the library, or the host's.
typedef struct gpulane_context_t gpulane_context_t;

// Keeps a plan's windows mapped for the kernels that are launched while it exists.
typedef struct gpulane_device_handle_t gpulane_device_handle_t;

// A connection to a peer's worker.
typedef struct gpulane_endpoint_t gpulane_endpoint_t;

// An ordered list of byte ranges within a buffer or a region. The two ends may cut the same bytes differently.
typedef struct gpulane_layout_t gpulane_layout_t;

// A port on which a worker takes connections.
typedef struct gpulane_listener_t gpulane_listener_t;

// A message that no other receive can take, and whose data has yet to be received.
typedef struct gpulane_message_t gpulane_message_t;

// Transfers that are matched and mapped once, and then started any number of times, also by a CUDA graph.
typedef struct gpulane_plan_t gpulane_plan_t;

// Memory that peers can reach with its key, and that block tables are made of.
typedef struct gpulane_region_t gpulane_region_t;

// An operation in flight.
typedef struct gpulane_request_t gpulane_request_t;

// Ranks that do collectives together. All must make the same calls in the same order. One that is refused for
// this rank's arguments has not been made: the others still wait for it, and would take its next call for that.
typedef struct gpulane_team_t gpulane_team_t;

// An address that peers connect to, with its queues of receives and of unexpected messages.
typedef struct gpulane_worker_t gpulane_worker_t;

// Some of a context's settings. The GPULANE_* variables override these, but for the key, and set the rest.
typedef struct {
  size_t struct_size;
  uint64_t flags;
  // A secret of 16 to 4,096 bytes. Peers on other hosts need the same.
  const void *key;
  size_t key_size;
  double connect_timeout;
  double team_timeout;
} gpulane_config_t;

// A GPU of the topology map. Those that CUDA shows come first, in its order.
typedef struct {
  size_t struct_size;
  // Its number in this process's map, or GPULANE_NO_GPU.
  int sys_device;
  // GPULANE_NO_GPU if CUDA does not show it here.
  int cuda_ordinal;
  char bus_id[24];
  char uuid[48];
  char name[96];
} gpulane_gpu_t;

// The way to another GPU or to a peer, and what a transfer there is estimated to cost.
typedef struct {
  size_t struct_size;
  // The peer's worker, as a result's `sender` names it.
  uint64_t peer;
  // The other GPU's number in the peer's map, and in ours. Either may be GPULANE_NO_GPU.
  int peer_sys_device;
  int sys_device;
  // A transfer takes `latency + size / bandwidth` seconds. The true bandwidth is likely to lie in the range.
  double latency;
  double bandwidth;
  double bandwidth_range[2];
  // "cuda_copy", "cuda_ipc", "shm" or "ucx", for an endpoint.
  char lane[16];
  // As nvidia-smi names it, such as "NV18", or "".
  char link[16];
  // Whether this GPU can map the other's memory, and if not, why.
  int reachable;
  char reason[252];
} gpulane_path_t;

// What a receive or an atomic has found. Fields that do not apply are zero.
typedef struct {
  size_t struct_size;
  // The message's bytes, its tag or id, and the worker that sent it.
  size_t size;
  uint64_t tag;
  uint64_t sender;
  // The word before the atomic.
  uint64_t value;
  // An active message's header. It is gpulane's, may not be aligned, and is freed with the message's handle.
  const void *header;
  size_t header_size;
} gpulane_result_t;

// What few transfers need.
typedef struct {
  size_t struct_size;
  uint64_t flags;
  // Moves only these ranges of the buffer.
  const gpulane_layout_t *layout;
  // The ranges of the region for a put or get, whose `offset` must then be 0.
  const gpulane_layout_t *remote_layout;
  // The bits of the tag that a receive does not compare.
  uint64_t ignored_tag_bits;
  // A tagged message of up to 4 KiB of host memory.
  uint64_t notification_tag;
  const void *notification;
  size_t notification_size;
} gpulane_options_t;

// What a peer needs to reach a region. It is plain data, to copy and send by any means. Its first `size` bytes are
// those of a key in Rust or Python.
typedef struct {
  uint32_t size;
  uint8_t bytes[124];
} gpulane_rkey_t;

// Where a table's blocks lie.
typedef struct {
  size_t struct_size;
  gpulane_numbering_t numbering;
  // Each region has `count` blocks of `size` bytes, from `offset` on and `stride` bytes apart, or else side by side.
  size_t count;
  size_t size;
  size_t offset;
  size_t stride;
  // If it is not 0, each block has so many pieces in a region, `pitch` bytes apart.
  size_t repeats;
  size_t pitch;
  // In place of all those, for GPULANE_BLOCKS_LIST.
  const size_t *offsets;
  const size_t *sizes;
} gpulane_blocks_t;

// A transfer or a window of a plan. The layouts are optional.
typedef struct {
  size_t struct_size;
  gpulane_item_kind_t kind;
  const gpulane_endpoint_t *endpoint;
  // On the worker's GPU.
  void *buffer;
  size_t size;
  const gpulane_layout_t *layout;
  uint64_t tag;
  const gpulane_rkey_t *rkey;
  size_t offset;
  const gpulane_layout_t *remote_layout;
} gpulane_item_t;

// Copies the `size` bytes of each rank's `part` to every rank's `all`, in the order of the ranks, and gives 0 if it has
// succeeded. It must neither throw nor jump out.
typedef int (*gpulane_all_gather_fn)(const void *part, void *all, size_t size, void *user);

// A rank's place in its team.
typedef struct {
  size_t struct_size;
  int rank;
  int size;
  // Its GPU, for cudaSetDevice, or GPULANE_NO_GPU.
  int cuda_ordinal;
  // Each rank's number in the job's first team. The array is gpulane's, and lasts as long as this team.
  const int *job_ranks;
} gpulane_team_info_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The GPULANE_API_VERSION of the library that is loaded.
int gpulane_get_version(void);

// Why this thread's last call that did not give GPULANE_OK did not, or "". The text is gpulane's, and lasts until
// the thread's next such call.
const char *gpulane_last_error(void);

// Opens the GPU with this CUDA ordinal, or GPULANE_NO_GPU, which needs no driver. `config` is optional. The first
// call for a GPU loads gpulane's kernels, which waits for the kernels that are running there.
gpulane_status_t gpulane_context_create(int cuda_ordinal, const gpulane_config_t *config,
    gpulane_context_t **context);

// Its workers, teams and memory stay valid.
gpulane_status_t gpulane_context_destroy(gpulane_context_t *context);

// Ends the use of gpulane in this process, which only a program that calls cudaDeviceReset needs: gpulane frees memory on
// threads of its own, even after its handles are gone, and this stops them. Let all operations end first, the peers' with
// this process too. Later calls give GPULANE_ERROR_FINALIZED, but destroying, deregistering and freeing still succeed.
gpulane_status_t gpulane_finalize(void);

// Counts the GPUs in this machine's map. Their sys_devices run from 0.
gpulane_status_t gpulane_gpu_count(const gpulane_context_t *context, int *count);

// Fills your `gpu` from this machine's map.
gpulane_status_t gpulane_gpu_query(const gpulane_context_t *context, int sys_device, gpulane_gpu_t *gpu);

// Fills your `path` for two sys_devices of this machine.
gpulane_status_t gpulane_pair_query(const gpulane_context_t *context, int source, int destination,
    gpulane_path_t *path);

// Fills your `path` for the way from the endpoint's context to its peer's.
gpulane_status_t gpulane_endpoint_query(const gpulane_endpoint_t *endpoint, gpulane_path_t *path);

// Fills your `gpu` with our entry for a sys_device of the peer's. If we have none, as for a GPU of another host, it
// gets only the bus id and the UUID.
gpulane_status_t gpulane_translate(const gpulane_endpoint_t *endpoint, int peer_sys_device, gpulane_gpu_t *gpu);

// Gives `size` bytes of zeros, which are yours until gpulane_free. GPU memory is zeroed on the default stream, and
// this waits for that. No call needs such memory, but it is the quickest to send for the first time.
gpulane_status_t gpulane_alloc(const gpulane_context_t *context, gpulane_memory_t kind, size_t size, void **buffer);

// Takes back what gpulane_alloc gave. The memory is reused only after the kernels that are queued now.
gpulane_status_t gpulane_free(void *buffer);

// Has the worker's peers close their mappings of the allocation around `buffer`. CUDA leaves it undefined to free
// mapped memory, so let this end before a cudaFree of memory that the worker has used. gpulane_free needs none.
gpulane_status_t gpulane_unmap(const gpulane_worker_t *worker, const void *buffer, size_t size,
    gpulane_request_t **request);

// Makes a worker, which takes buffers of any GPU and of the host.
gpulane_status_t gpulane_worker_create(const gpulane_context_t *context, gpulane_worker_t **worker);

// The worker lives on until its endpoints, listeners, regions and requests are gone too.
gpulane_status_t gpulane_worker_destroy(gpulane_worker_t *worker);

// Gives the bytes that a peer passes to gpulane_connect. They are gpulane's, and last as long as this handle.
gpulane_status_t gpulane_worker_address(const gpulane_worker_t *worker, const void **address, size_t *size);

// Does what can be done without waiting. No program needs it, as waits and a background thread do the same.
gpulane_status_t gpulane_worker_progress(const gpulane_worker_t *worker);

// Listens at "host:port". Port 0 takes a free one, and the optional `port` gets its number.
gpulane_status_t gpulane_listen(const gpulane_worker_t *worker, const char *at, int *port,
    gpulane_listener_t **listener);

// Closes the port. The endpoints that it has accepted go on.
gpulane_status_t gpulane_listener_destroy(gpulane_listener_t *listener);

// Connects to the worker with this address, which need not accept.
gpulane_status_t gpulane_connect(const gpulane_worker_t *worker, const void *address, size_t size,
    gpulane_endpoint_t **endpoint);

// Connects to the listener at "host:port".
gpulane_status_t gpulane_connect_to(const gpulane_worker_t *worker, const char *at, gpulane_endpoint_t **endpoint);

// Waits for the listener's next connection.
gpulane_status_t gpulane_accept(const gpulane_listener_t *listener, double timeout, gpulane_endpoint_t **endpoint);

// Fails with the reason if the connection has ended, or if the peer has closed or destroyed its endpoint.
gpulane_status_t gpulane_endpoint_status(const gpulane_endpoint_t *endpoint);

// Holds back later operations on the endpoint until its earlier puts, gets and atomics are complete.
gpulane_status_t gpulane_fence(const gpulane_endpoint_t *endpoint);

// A fence that ends once the earlier messages have reached the peer's worker too.
gpulane_status_t gpulane_flush(const gpulane_endpoint_t *endpoint, gpulane_request_t **request);

// Ends the connection once all that was sent on it has reached the peer. Cancelling the request ends it at once, and
// fails the requests of both sides. The handle is still yours to destroy.
gpulane_status_t gpulane_close(const gpulane_endpoint_t *endpoint, gpulane_request_t **request);

// With its last handle, the connection ends as soon as its requests and plans have.
gpulane_status_t gpulane_endpoint_destroy(gpulane_endpoint_t *endpoint);

// Waits for `*request`, and gives its status. Once it has ended, even in failure, this frees it and sets it to NULL,
// and its buffer is yours again. On GPULANE_NOT_READY it goes on. A NULL `*request` has ended. `result` is optional.
gpulane_status_t gpulane_wait(gpulane_request_t **request, double timeout, gpulane_result_t *result);

// Waits as gpulane_wait does for all of them. If one fails, and was not just cancelled, it cancels the others. It gives
// a failure only once all have ended, and on GPULANE_NOT_READY it has freed none. It gives no results.
gpulane_status_t gpulane_wait_all(gpulane_request_t **requests, size_t count, double timeout);

// Makes the request end soon, with GPULANE_ERROR_CANCELLED unless it is too late for that. You must still wait for it,
// which lasts while a stopped peer could touch its buffer. A cancelled send, put or atomic may have taken effect, a
// put even with the buffer's later bytes. Collectives are not cancelled. NULL has ended.
gpulane_status_t gpulane_cancel(gpulane_request_t *request);

// Makes `rows` ranges of `width` bytes, the first at `offset` and each `pitch` bytes after the one before. All of them
// come `planes` times, `plane_pitch` bytes apart: give 1 and 0 for two dimensions.
gpulane_status_t gpulane_layout_strided(size_t offset, size_t width, size_t rows, size_t pitch, size_t planes,
    size_t plane_pitch, gpulane_layout_t **layout);

// Makes a layout of any ranges, up to 1,048,576.
gpulane_status_t gpulane_layout_pieces(const size_t *offsets, const size_t *sizes, size_t count,
    gpulane_layout_t **layout);

// The requests and plans that use it go on.
gpulane_status_t gpulane_layout_destroy(gpulane_layout_t *layout);

// Sends a tagged message. Up to 8 KiB of host memory end once they are on their way. Any other send ends only when the
// peer has received it, so two peers must not both wait for a send before they post a receive.
gpulane_status_t gpulane_send(const gpulane_endpoint_t *endpoint, uint64_t tag, const void *buffer, size_t size,
    gpulane_stream_t stream, const gpulane_options_t *options, gpulane_request_t **request);

// Receives the next message with this tag, which may be shorter than the buffer. It takes any peer's, unless the
// optional `from` names one of the worker's endpoints. Only then does it fail if that peer is lost.
gpulane_status_t gpulane_recv(const gpulane_worker_t *worker, const gpulane_endpoint_t *from, uint64_t tag,
    void *buffer, size_t size, gpulane_stream_t stream, const gpulane_options_t *options,
    gpulane_request_t **request);

// Sends an active message: a header of up to 4 KiB of host memory, which the peer reads before it chooses where the
// payload goes. It ends as gpulane_send does. Ids match as tags do, in a space of their own.
gpulane_status_t gpulane_send_am(const gpulane_endpoint_t *endpoint, uint64_t id, const void *header,
    size_t header_size, const void *buffer, size_t size, gpulane_stream_t stream, const gpulane_options_t *options,
    gpulane_request_t **request);

// Waits for the message that gpulane_recv would take, and gives it to you. The optional `result` has its size.
gpulane_status_t gpulane_claim(const gpulane_worker_t *worker, const gpulane_endpoint_t *from, uint64_t tag,
    const gpulane_options_t *options, double timeout, gpulane_result_t *result, gpulane_message_t **message);

// The same for an active message. The optional `result` has its header too.
gpulane_status_t gpulane_claim_am(const gpulane_worker_t *worker, const gpulane_endpoint_t *from, uint64_t id,
    const gpulane_options_t *options, double timeout, gpulane_result_t *result, gpulane_message_t **message);

// Gives an endpoint to the message's sender.
gpulane_status_t gpulane_message_reply_endpoint(const gpulane_message_t *message, gpulane_endpoint_t **endpoint);

// Receives the data of `*message`. It frees that, with its header, and sets it to NULL, unless it finds an argument
// wrong before.
gpulane_status_t gpulane_message_recv(gpulane_message_t **message, void *buffer, size_t size,
    gpulane_stream_t stream, const gpulane_options_t *options, gpulane_request_t **request);

// Leaves a tagged message to the next receive, or declines an active message's payload.
gpulane_status_t gpulane_message_destroy(gpulane_message_t *message);

// Lets peers reach the buffer, and fills your optional `rkey`. The buffer stays yours to use, and must stay valid
// until gpulane_deregister has ended. Nothing orders your accesses with the peers' but messages and notifications.
gpulane_status_t gpulane_register(const gpulane_worker_t *worker, void *buffer, size_t size, gpulane_rights_t rights,
    gpulane_rkey_t *rkey, gpulane_region_t **region);

// Revokes the key and frees the handle. It ends once no peer and no batch can touch the buffer.
gpulane_status_t gpulane_deregister(gpulane_region_t *region, gpulane_request_t **request);

// Writes the buffer `offset` bytes into the peer's region. Once it has ended, the bytes are there.
gpulane_status_t gpulane_put(const gpulane_endpoint_t *endpoint, const void *buffer, size_t size,
    const gpulane_rkey_t *rkey, size_t offset, gpulane_stream_t stream, const gpulane_options_t *options,
    gpulane_request_t **request);

// Fills the buffer from `offset` bytes into the peer's region.
gpulane_status_t gpulane_get(const gpulane_endpoint_t *endpoint, void *buffer, size_t size,
    const gpulane_rkey_t *rkey, size_t offset, gpulane_stream_t stream, const gpulane_options_t *options,
    gpulane_request_t **request);

// Changes an aligned word of 4 or 8 bytes in the peer's region, and its request's result has the earlier value. Both
// numbers must fit the word, without a sign. `expected` is only for GPULANE_ATOMIC_COMPARE_SWAP.
gpulane_status_t gpulane_atomic(const gpulane_endpoint_t *endpoint, gpulane_atomic_op_t op, uint64_t operand,
    uint64_t expected, size_t size, const gpulane_rkey_t *rkey, size_t offset, gpulane_request_t **request);

// Makes a table of your regions, of which up to 2,048 may differ. Once one is deregistered, the table's batches fail.
gpulane_status_t gpulane_block_table_local(gpulane_region_t *const *regions, size_t count,
    const gpulane_blocks_t *blocks, gpulane_block_table_t **table);

// The same for the regions of one peer.
gpulane_status_t gpulane_block_table_remote(const gpulane_rkey_t *rkeys, size_t count,
    const gpulane_blocks_t *blocks, gpulane_block_table_t **table);

// The batches that use it go on.
gpulane_status_t gpulane_block_table_destroy(gpulane_block_table_t *table);

// Writes block `local_blocks[i]` into block `remote_blocks[i]`, for up to 1,048,576 pairs. All are checked before a byte
// moves. The local blocks are its buffer, and the two lists are yours again when the call returns.
gpulane_status_t gpulane_put_batch(const gpulane_endpoint_t *endpoint, const gpulane_block_table_t *local,
    const uint32_t *local_blocks, const gpulane_block_table_t *remote, const uint32_t *remote_blocks, size_t count,
    gpulane_stream_t stream, const gpulane_options_t *options, gpulane_request_t **request);

// The same the other way.
gpulane_status_t gpulane_get_batch(const gpulane_endpoint_t *endpoint, const gpulane_block_table_t *local,
    const uint32_t *local_blocks, const gpulane_block_table_t *remote, const uint32_t *remote_blocks, size_t count,
    gpulane_stream_t stream, const gpulane_options_t *options, gpulane_request_t **request);

// Makes a plan of up to 1,024 items, and does not wait for its peers. `timeout` bounds the matching and each wait on the
// GPU; 0 is GPULANE_STREAM_TIMEOUT's 60 s. The items' buffers must stay valid until the plan is destroyed, and its
// graphs have ended. Their endpoints and layouts may be destroyed at once.
gpulane_status_t gpulane_plan_create(const gpulane_worker_t *worker, const gpulane_item_t *items, size_t count,
    double timeout, gpulane_plan_t **plan);

// Starts it once, in the order of `stream`. If that is capturing, each launch of the graph starts it. With
// GPULANE_NO_STREAM it follows only its earlier starts. The first start waits for the peers' plans. Each start ends when
// its receives, puts and gets have landed and its send buffers may be reused.
gpulane_status_t gpulane_plan_start(const gpulane_plan_t *plan, gpulane_stream_t stream);

// Waits until it is matched, and its starts so far and the kernels of its destroyed device handles have ended. Launches
// of graphs do not count.
gpulane_status_t gpulane_plan_wait(const gpulane_plan_t *plan, double timeout);

// Fails with the cause if the plan has failed, which is for good. A stream goes on after a failure, and its kernels see
// whatever the buffers hold. So call this after synchronising, before you trust their results.
gpulane_status_t gpulane_plan_status(const gpulane_plan_t *plan);

// First waits as gpulane_plan_wait does, if it has been started. Graphs that have captured it go on working.
gpulane_status_t gpulane_plan_destroy(gpulane_plan_t *plan);

// Fills your `argument`, a gpulane::DeviceHandle of gpulane_device.cuh, for kernels on `stream`. Launch them, and then destroy
// `handle`, with no capture beginning or ending in between. The stream must last until then.
gpulane_status_t gpulane_device_handle_create(const gpulane_plan_t *plan, gpulane_stream_t stream, void *argument,
    size_t size, gpulane_device_handle_t **handle);

// The kernels that have been launched, and the graph that has captured them, keep the windows.
gpulane_status_t gpulane_device_handle_destroy(gpulane_device_handle_t *handle);

// Makes a team of the ranks that `gpulane launch`, mpirun, srun or torchrun has started, or else of one. Every rank must
// call it, and if one cannot start, it fails on all. Without the optional `context`, each rank gets a well-placed GPU.
gpulane_status_t gpulane_team_from_env(const gpulane_context_t *context, gpulane_team_t **team);

// The same for ranks that meet at "host:port", where rank 0 listens.
gpulane_status_t gpulane_team_meet_at(const gpulane_context_t *context, const char *at, int rank, int size,
    gpulane_team_t **team);

// The same through your all-gather, which gets `user` and runs only during this call, on this thread. If `share_key` is
// not 0, and the ranks are on several hosts with no key, rank 0 sends a new one through it. gpulane_mpi.h has it for MPI.
gpulane_status_t gpulane_team_from_all_gather(const gpulane_context_t *context, int rank, int size,
    gpulane_all_gather_fn all_gather, void *user, int share_key, gpulane_team_t **team);

// Fills your `info`.
gpulane_status_t gpulane_team_query(const gpulane_team_t *team, gpulane_team_info_t *info);

// Gives a new handle to this rank's context.
gpulane_status_t gpulane_team_context(const gpulane_team_t *team, gpulane_context_t **context);

// Gives a new handle to this rank's worker, for your own messages, regions and plans. No collective uses it.
gpulane_status_t gpulane_team_worker(const gpulane_team_t *team, gpulane_worker_t **worker);

// Gives a new handle to that worker's endpoint to a rank, which may be this one. The first call connects.
gpulane_status_t gpulane_team_peer(const gpulane_team_t *team, int rank, gpulane_endpoint_t **endpoint);

// Fails with the cause if one of this rank's collectives has failed, which is for good. Call it after synchronising a
// stream that had collectives, before you trust their results.
gpulane_status_t gpulane_team_status(const gpulane_team_t *team);

// Makes a team of the ranks that give the same `color`, in the order of their `key`s. Every rank must call it. One whose
// `color` is negative gets NULL.
gpulane_status_t gpulane_team_split(const gpulane_team_t *team, int color, int key, gpulane_team_t **new_team);

// Makes a team of the ranks that are alive and call this. The old one has then failed, and is still yours to destroy.
gpulane_status_t gpulane_team_shrink(const gpulane_team_t *team, gpulane_team_t **new_team);

// Leaves the team, and does not wait. What this rank has started goes on, so wait for its requests and streams before you
// free their buffers. Destroy the graphs that have its collectives first.
gpulane_status_t gpulane_team_destroy(gpulane_team_t *team);

// Ends once every rank has started it. It is on the GPU if the team has one, unless `stream` is GPULANE_NO_STREAM.
// There it takes no request.
gpulane_status_t gpulane_barrier(const gpulane_team_t *team, gpulane_stream_t stream, gpulane_request_t **request);

// Copies the root's `count` elements of input to every rank's output.
gpulane_status_t gpulane_broadcast(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, int root, gpulane_stream_t stream, gpulane_request_t **request);

// Combines the ranks' inputs, element by element, into the root's output.
gpulane_status_t gpulane_reduce(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, gpulane_reduce_op_t op, int root, gpulane_stream_t stream,
    gpulane_request_t **request);

// The same into every rank's output. All get the same bits.
gpulane_status_t gpulane_all_reduce(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, gpulane_reduce_op_t op, gpulane_stream_t stream, gpulane_request_t **request);

// Combines inputs that have a part of `count` elements for each rank, and gives each rank its part of the result.
gpulane_status_t gpulane_reduce_scatter(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, gpulane_reduce_op_t op, gpulane_stream_t stream, gpulane_request_t **request);

// Copies each rank's `count` elements to its part of every rank's output.
gpulane_status_t gpulane_all_gather(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, gpulane_stream_t stream, gpulane_request_t **request);

// The same into the root's output alone.
gpulane_status_t gpulane_gather(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, int root, gpulane_stream_t stream, gpulane_request_t **request);

// Copies each part of `count` elements in the root's input to its rank's output.
gpulane_status_t gpulane_scatter(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, int root, gpulane_stream_t stream, gpulane_request_t **request);

// Copies part `j` of rank `i`'s input to part `i` of rank `j`'s output. A part has `count` elements.
gpulane_status_t gpulane_all_to_all(const gpulane_team_t *team, const void *input, void *output, size_t count,
    gpulane_data_type_t type, gpulane_stream_t stream, gpulane_request_t **request);

// The same with unequal parts, which lie back to back. Each list has a number of elements for each rank. A rank that
// moves nothing must still show where the others' data is: by a pointer, or if both are NULL, by GPULANE_NO_STREAM for the host.
gpulane_status_t gpulane_all_to_all_v(const gpulane_team_t *team, const void *input, const size_t *send_counts,
    void *output, const size_t *recv_counts, gpulane_data_type_t type, gpulane_stream_t stream,
    gpulane_request_t **request);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPULANE_H */
