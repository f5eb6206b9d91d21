! gpulane.h for Fortran 2018, on a 64-bit machine. That header has each call's meaning, and docs/c.md what differs here.
! Compile this file with your program, as no two compilers share a .mod file. crates/c/tests/generated writes it.
module gpulane
  use, intrinsic :: iso_c_binding
  implicit none

  integer(c_intptr_t), parameter :: GPULANE_NO_STREAM = -1
  integer(c_int), parameter :: GPULANE_API_VERSION = 1
  integer(c_int), parameter :: GPULANE_NO_GPU = -1
  integer(c_int64_t), parameter :: GPULANE_CONFIG_STRICT = 1
  integer(c_int64_t), parameter :: GPULANE_CONFIG_SHARE_POOL = 2
  real(c_double), parameter :: GPULANE_FOREVER = -1.0
  integer(c_int64_t), parameter :: GPULANE_OPTION_HOST_MEMORY = 1
  integer(c_int64_t), parameter :: GPULANE_OPTION_NOTIFY = 2

  integer(c_int), parameter :: GPULANE_OK = 0
  integer(c_int), parameter :: GPULANE_NOT_READY = 1
  integer(c_int), parameter :: GPULANE_ERROR_INVALID_ARGUMENT = 2
  integer(c_int), parameter :: GPULANE_ERROR_LIMIT = 3
  integer(c_int), parameter :: GPULANE_ERROR_NO_GPU = 4
  integer(c_int), parameter :: GPULANE_ERROR_OUT_OF_MEMORY = 5
  integer(c_int), parameter :: GPULANE_ERROR_CUDA = 6
  integer(c_int), parameter :: GPULANE_ERROR_SYSTEM = 7
  integer(c_int), parameter :: GPULANE_ERROR_UNREACHABLE = 8
  integer(c_int), parameter :: GPULANE_ERROR_VERSION = 9
  integer(c_int), parameter :: GPULANE_ERROR_PEER_LOST = 10
  integer(c_int), parameter :: GPULANE_ERROR_CLOSED = 11
  integer(c_int), parameter :: GPULANE_ERROR_ABORTED = 12
  integer(c_int), parameter :: GPULANE_ERROR_TIMEOUT = 13
  integer(c_int), parameter :: GPULANE_ERROR_CANCELLED = 14
  integer(c_int), parameter :: GPULANE_ERROR_TOO_SHORT = 15
  integer(c_int), parameter :: GPULANE_ERROR_REFUSED = 16
  integer(c_int), parameter :: GPULANE_ERROR_MISMATCH = 17
  integer(c_int), parameter :: GPULANE_ERROR_SLOW_PATH = 18
  integer(c_int), parameter :: GPULANE_ERROR_FORKED = 19
  integer(c_int), parameter :: GPULANE_ERROR_FINALIZED = 20
  integer(c_int), parameter :: GPULANE_ERROR_INTERNAL = 21

  integer(c_int), parameter :: GPULANE_MEMORY_CUDA = 0
  integer(c_int), parameter :: GPULANE_MEMORY_HOST_PINNED = 1
  integer(c_int), parameter :: GPULANE_MEMORY_HOST_SHARED = 2

  integer(c_int), parameter :: GPULANE_RIGHTS_NONE = 0
  integer(c_int), parameter :: GPULANE_RIGHTS_READ = 1
  integer(c_int), parameter :: GPULANE_RIGHTS_WRITE = 2
  integer(c_int), parameter :: GPULANE_RIGHTS_READ_WRITE = 3

  integer(c_int), parameter :: GPULANE_ATOMIC_ADD = 0
  integer(c_int), parameter :: GPULANE_ATOMIC_AND = 1
  integer(c_int), parameter :: GPULANE_ATOMIC_OR = 2
  integer(c_int), parameter :: GPULANE_ATOMIC_XOR = 3
  integer(c_int), parameter :: GPULANE_ATOMIC_SWAP = 4
  integer(c_int), parameter :: GPULANE_ATOMIC_COMPARE_SWAP = 5

  integer(c_int), parameter :: GPULANE_BLOCKS_LAYERS = 0
  integer(c_int), parameter :: GPULANE_BLOCKS_FLAT = 1
  integer(c_int), parameter :: GPULANE_BLOCKS_LIST = 2

  integer(c_int), parameter :: GPULANE_ITEM_SEND = 1
  integer(c_int), parameter :: GPULANE_ITEM_RECV = 2
  integer(c_int), parameter :: GPULANE_ITEM_PUT = 3
  integer(c_int), parameter :: GPULANE_ITEM_GET = 4
  integer(c_int), parameter :: GPULANE_ITEM_WINDOW = 5

  integer(c_int), parameter :: GPULANE_INT8 = 0
  integer(c_int), parameter :: GPULANE_UINT8 = 1
  integer(c_int), parameter :: GPULANE_INT32 = 2
  integer(c_int), parameter :: GPULANE_UINT32 = 3
  integer(c_int), parameter :: GPULANE_INT64 = 4
  integer(c_int), parameter :: GPULANE_UINT64 = 5
  integer(c_int), parameter :: GPULANE_FLOAT16 = 6
  integer(c_int), parameter :: GPULANE_FLOAT32 = 7
  integer(c_int), parameter :: GPULANE_FLOAT64 = 8
  integer(c_int), parameter :: GPULANE_BFLOAT16 = 9
  integer(c_int), parameter :: GPULANE_INT16 = 10
  integer(c_int), parameter :: GPULANE_UINT16 = 11

  integer(c_int), parameter :: GPULANE_SUM = 0
  integer(c_int), parameter :: GPULANE_PRODUCT = 1
  integer(c_int), parameter :: GPULANE_MAX = 2
  integer(c_int), parameter :: GPULANE_MIN = 3
  integer(c_int), parameter :: GPULANE_AVERAGE = 4

  type, bind(C) :: gpulane_block_table_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_context_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_device_handle_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_endpoint_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_layout_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_listener_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_message_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_plan_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_region_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_request_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_team_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_worker_t
    type(c_ptr) :: ptr = c_null_ptr
  end type

  type, bind(C) :: gpulane_config_t
    integer(c_size_t) :: struct_size = 48
    integer(c_int64_t) :: flags = 0
    type(c_ptr) :: key = c_null_ptr
    integer(c_size_t) :: key_size = 0
    real(c_double) :: connect_timeout = 0
    real(c_double) :: team_timeout = 0
  end type

  type, bind(C) :: gpulane_gpu_t
    integer(c_size_t) :: struct_size = 184
    integer(c_int) :: sys_device = 0
    integer(c_int) :: cuda_ordinal = 0
    character(kind=c_char) :: bus_id(24) = c_null_char
    character(kind=c_char) :: uuid(48) = c_null_char
    character(kind=c_char) :: name(96) = c_null_char
  end type

  type, bind(C) :: gpulane_path_t
    integer(c_size_t) :: struct_size = 344
    integer(c_int64_t) :: peer = 0
    integer(c_int) :: peer_sys_device = 0
    integer(c_int) :: sys_device = 0
    real(c_double) :: latency = 0
    real(c_double) :: bandwidth = 0
    real(c_double) :: bandwidth_range(2) = 0
    character(kind=c_char) :: lane(16) = c_null_char
    character(kind=c_char) :: link(16) = c_null_char
    integer(c_int) :: reachable = 0
    character(kind=c_char) :: reason(252) = c_null_char
  end type

  type, bind(C) :: gpulane_result_t
    integer(c_size_t) :: struct_size = 56
    integer(c_size_t) :: size = 0
    integer(c_int64_t) :: tag = 0
    integer(c_int64_t) :: sender = 0
    integer(c_int64_t) :: value = 0
    type(c_ptr) :: header = c_null_ptr
    integer(c_size_t) :: header_size = 0
  end type

  type, bind(C) :: gpulane_options_t
    integer(c_size_t) :: struct_size = 64
    integer(c_int64_t) :: flags = 0
    type(gpulane_layout_t) :: layout = gpulane_layout_t()
    type(gpulane_layout_t) :: remote_layout = gpulane_layout_t()
    integer(c_int64_t) :: ignored_tag_bits = 0
    integer(c_int64_t) :: notification_tag = 0
    type(c_ptr) :: notification = c_null_ptr
    integer(c_size_t) :: notification_size = 0
  end type

  type, bind(C) :: gpulane_rkey_t
    integer(c_int32_t) :: size = 0
    integer(c_int8_t) :: bytes(124) = 0
  end type

  type, bind(C) :: gpulane_blocks_t
    integer(c_size_t) :: struct_size = 80
    integer(c_int) :: numbering = 0
    integer(c_size_t) :: count = 0
    integer(c_size_t) :: size = 0
    integer(c_size_t) :: offset = 0
    integer(c_size_t) :: stride = 0
    integer(c_size_t) :: repeats = 0
    integer(c_size_t) :: pitch = 0
    type(c_ptr) :: offsets = c_null_ptr
    type(c_ptr) :: sizes = c_null_ptr
  end type

  type, bind(C) :: gpulane_item_t
    integer(c_size_t) :: struct_size = 80
    integer(c_int) :: kind = 0
    type(gpulane_endpoint_t) :: endpoint = gpulane_endpoint_t()
    type(c_ptr) :: buffer = c_null_ptr
    integer(c_size_t) :: size = 0
    type(gpulane_layout_t) :: layout = gpulane_layout_t()
    integer(c_int64_t) :: tag = 0
    type(c_ptr) :: rkey = c_null_ptr
    integer(c_size_t) :: offset = 0
    type(gpulane_layout_t) :: remote_layout = gpulane_layout_t()
  end type

  type, bind(C) :: gpulane_team_info_t
    integer(c_size_t) :: struct_size = 32
    integer(c_int) :: rank = 0
    integer(c_int) :: size = 0
    integer(c_int) :: cuda_ordinal = 0
    type(c_ptr) :: job_ranks = c_null_ptr
  end type

  interface
    function gpulane_get_version() bind(C)
      import
      integer(c_int) :: gpulane_get_version
    end function

    function gpulane_last_error() bind(C)
      import
      type(c_ptr) :: gpulane_last_error
    end function

    function gpulane_context_create(cuda_ordinal, config, context) bind(C)
      import
      integer(c_int) :: gpulane_context_create
      integer(c_int), value :: cuda_ordinal
      type(gpulane_config_t), intent(in), optional :: config
      type(gpulane_context_t), intent(inout), optional :: context
    end function

    function gpulane_context_destroy(context) bind(C)
      import
      integer(c_int) :: gpulane_context_destroy
      type(gpulane_context_t), value :: context
    end function

    function gpulane_finalize() bind(C)
      import
      integer(c_int) :: gpulane_finalize
    end function

    function gpulane_gpu_count(context, count) bind(C)
      import
      integer(c_int) :: gpulane_gpu_count
      type(gpulane_context_t), value :: context
      integer(c_int), intent(inout), optional :: count
    end function

    function gpulane_gpu_query(context, sys_device, gpu) bind(C)
      import
      integer(c_int) :: gpulane_gpu_query
      type(gpulane_context_t), value :: context
      integer(c_int), value :: sys_device
      type(gpulane_gpu_t), intent(inout), optional :: gpu
    end function

    function gpulane_pair_query(context, source, destination, path) bind(C)
      import
      integer(c_int) :: gpulane_pair_query
      type(gpulane_context_t), value :: context
      integer(c_int), value :: source
      integer(c_int), value :: destination
      type(gpulane_path_t), intent(inout), optional :: path
    end function

    function gpulane_endpoint_query(endpoint, path) bind(C)
      import
      integer(c_int) :: gpulane_endpoint_query
      type(gpulane_endpoint_t), value :: endpoint
      type(gpulane_path_t), intent(inout), optional :: path
    end function

    function gpulane_translate(endpoint, peer_sys_device, gpu) bind(C)
      import
      integer(c_int) :: gpulane_translate
      type(gpulane_endpoint_t), value :: endpoint
      integer(c_int), value :: peer_sys_device
      type(gpulane_gpu_t), intent(inout), optional :: gpu
    end function

    function gpulane_alloc(context, kind, size, buffer) bind(C)
      import
      integer(c_int) :: gpulane_alloc
      type(gpulane_context_t), value :: context
      integer(c_int), value :: kind
      integer(c_size_t), value :: size
      type(c_ptr), intent(inout), optional :: buffer
    end function

    function gpulane_free(buffer) bind(C)
      import
      integer(c_int) :: gpulane_free
      type(c_ptr), value :: buffer
    end function

    function gpulane_unmap(worker, buffer, size, request) bind(C)
      import
      integer(c_int) :: gpulane_unmap
      type(gpulane_worker_t), value :: worker
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_worker_create(context, worker) bind(C)
      import
      integer(c_int) :: gpulane_worker_create
      type(gpulane_context_t), value :: context
      type(gpulane_worker_t), intent(inout), optional :: worker
    end function

    function gpulane_worker_destroy(worker) bind(C)
      import
      integer(c_int) :: gpulane_worker_destroy
      type(gpulane_worker_t), value :: worker
    end function

    function gpulane_worker_address(worker, address, size) bind(C)
      import
      integer(c_int) :: gpulane_worker_address
      type(gpulane_worker_t), value :: worker
      type(c_ptr), intent(inout), optional :: address
      integer(c_size_t), intent(inout), optional :: size
    end function

    function gpulane_worker_progress(worker) bind(C)
      import
      integer(c_int) :: gpulane_worker_progress
      type(gpulane_worker_t), value :: worker
    end function

    function gpulane_listen(worker, at, port, listener) bind(C)
      import
      integer(c_int) :: gpulane_listen
      type(gpulane_worker_t), value :: worker
      character(kind=c_char), intent(in) :: at(*)
      integer(c_int), intent(inout), optional :: port
      type(gpulane_listener_t), intent(inout), optional :: listener
    end function

    function gpulane_listener_destroy(listener) bind(C)
      import
      integer(c_int) :: gpulane_listener_destroy
      type(gpulane_listener_t), value :: listener
    end function

    function gpulane_connect(worker, address, size, endpoint) bind(C)
      import
      integer(c_int) :: gpulane_connect
      type(gpulane_worker_t), value :: worker
      type(c_ptr), value :: address
      integer(c_size_t), value :: size
      type(gpulane_endpoint_t), intent(inout), optional :: endpoint
    end function

    function gpulane_connect_to(worker, at, endpoint) bind(C)
      import
      integer(c_int) :: gpulane_connect_to
      type(gpulane_worker_t), value :: worker
      character(kind=c_char), intent(in) :: at(*)
      type(gpulane_endpoint_t), intent(inout), optional :: endpoint
    end function

    function gpulane_accept(listener, timeout, endpoint) bind(C)
      import
      integer(c_int) :: gpulane_accept
      type(gpulane_listener_t), value :: listener
      real(c_double), value :: timeout
      type(gpulane_endpoint_t), intent(inout), optional :: endpoint
    end function

    function gpulane_endpoint_status(endpoint) bind(C)
      import
      integer(c_int) :: gpulane_endpoint_status
      type(gpulane_endpoint_t), value :: endpoint
    end function

    function gpulane_fence(endpoint) bind(C)
      import
      integer(c_int) :: gpulane_fence
      type(gpulane_endpoint_t), value :: endpoint
    end function

    function gpulane_flush(endpoint, request) bind(C)
      import
      integer(c_int) :: gpulane_flush
      type(gpulane_endpoint_t), value :: endpoint
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_close(endpoint, request) bind(C)
      import
      integer(c_int) :: gpulane_close
      type(gpulane_endpoint_t), value :: endpoint
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_endpoint_destroy(endpoint) bind(C)
      import
      integer(c_int) :: gpulane_endpoint_destroy
      type(gpulane_endpoint_t), value :: endpoint
    end function

    function gpulane_wait(request, timeout, result) bind(C)
      import
      integer(c_int) :: gpulane_wait
      type(gpulane_request_t), intent(inout), optional :: request
      real(c_double), value :: timeout
      type(gpulane_result_t), intent(inout), optional :: result
    end function

    function gpulane_wait_all(requests, count, timeout) bind(C)
      import
      integer(c_int) :: gpulane_wait_all
      type(gpulane_request_t), intent(inout) :: requests(*)
      integer(c_size_t), value :: count
      real(c_double), value :: timeout
    end function

    function gpulane_cancel(request) bind(C)
      import
      integer(c_int) :: gpulane_cancel
      type(gpulane_request_t), value :: request
    end function

    function gpulane_layout_strided(offset, width, rows, pitch, planes, plane_pitch, layout) bind(C)
      import
      integer(c_int) :: gpulane_layout_strided
      integer(c_size_t), value :: offset
      integer(c_size_t), value :: width
      integer(c_size_t), value :: rows
      integer(c_size_t), value :: pitch
      integer(c_size_t), value :: planes
      integer(c_size_t), value :: plane_pitch
      type(gpulane_layout_t), intent(inout), optional :: layout
    end function

    function gpulane_layout_pieces(offsets, sizes, count, layout) bind(C)
      import
      integer(c_int) :: gpulane_layout_pieces
      integer(c_size_t), intent(in) :: offsets(*)
      integer(c_size_t), intent(in) :: sizes(*)
      integer(c_size_t), value :: count
      type(gpulane_layout_t), intent(inout), optional :: layout
    end function

    function gpulane_layout_destroy(layout) bind(C)
      import
      integer(c_int) :: gpulane_layout_destroy
      type(gpulane_layout_t), value :: layout
    end function

    function gpulane_send(endpoint, tag, buffer, size, stream, options, request) bind(C)
      import
      integer(c_int) :: gpulane_send
      type(gpulane_endpoint_t), value :: endpoint
      integer(c_int64_t), value :: tag
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_recv(worker, from, tag, buffer, size, stream, options, request) bind(C)
      import
      integer(c_int) :: gpulane_recv
      type(gpulane_worker_t), value :: worker
      type(gpulane_endpoint_t), value :: from
      integer(c_int64_t), value :: tag
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_send_am(endpoint, id, header, header_size, buffer, size, stream, options, request) bind(C)
      import
      integer(c_int) :: gpulane_send_am
      type(gpulane_endpoint_t), value :: endpoint
      integer(c_int64_t), value :: id
      type(c_ptr), value :: header
      integer(c_size_t), value :: header_size
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_claim(worker, from, tag, options, timeout, result, message) bind(C)
      import
      integer(c_int) :: gpulane_claim
      type(gpulane_worker_t), value :: worker
      type(gpulane_endpoint_t), value :: from
      integer(c_int64_t), value :: tag
      type(gpulane_options_t), intent(in), optional :: options
      real(c_double), value :: timeout
      type(gpulane_result_t), intent(inout), optional :: result
      type(gpulane_message_t), intent(inout), optional :: message
    end function

    function gpulane_claim_am(worker, from, id, options, timeout, result, message) bind(C)
      import
      integer(c_int) :: gpulane_claim_am
      type(gpulane_worker_t), value :: worker
      type(gpulane_endpoint_t), value :: from
      integer(c_int64_t), value :: id
      type(gpulane_options_t), intent(in), optional :: options
      real(c_double), value :: timeout
      type(gpulane_result_t), intent(inout), optional :: result
      type(gpulane_message_t), intent(inout), optional :: message
    end function

    function gpulane_message_reply_endpoint(message, endpoint) bind(C)
      import
      integer(c_int) :: gpulane_message_reply_endpoint
      type(gpulane_message_t), value :: message
      type(gpulane_endpoint_t), intent(inout), optional :: endpoint
    end function

    function gpulane_message_recv(message, buffer, size, stream, options, request) bind(C)
      import
      integer(c_int) :: gpulane_message_recv
      type(gpulane_message_t), intent(inout), optional :: message
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_message_destroy(message) bind(C)
      import
      integer(c_int) :: gpulane_message_destroy
      type(gpulane_message_t), value :: message
    end function

    function gpulane_register(worker, buffer, size, rights, rkey, region) bind(C)
      import
      integer(c_int) :: gpulane_register
      type(gpulane_worker_t), value :: worker
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      integer(c_int), value :: rights
      type(gpulane_rkey_t), intent(inout), optional :: rkey
      type(gpulane_region_t), intent(inout), optional :: region
    end function

    function gpulane_deregister(region, request) bind(C)
      import
      integer(c_int) :: gpulane_deregister
      type(gpulane_region_t), value :: region
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_put(endpoint, buffer, size, rkey, offset, stream, options, request) bind(C)
      import
      integer(c_int) :: gpulane_put
      type(gpulane_endpoint_t), value :: endpoint
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      type(gpulane_rkey_t), intent(in), optional :: rkey
      integer(c_size_t), value :: offset
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_get(endpoint, buffer, size, rkey, offset, stream, options, request) bind(C)
      import
      integer(c_int) :: gpulane_get
      type(gpulane_endpoint_t), value :: endpoint
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: size
      type(gpulane_rkey_t), intent(in), optional :: rkey
      integer(c_size_t), value :: offset
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_atomic(endpoint, op, operand, expected, size, rkey, offset, request) bind(C)
      import
      integer(c_int) :: gpulane_atomic
      type(gpulane_endpoint_t), value :: endpoint
      integer(c_int), value :: op
      integer(c_int64_t), value :: operand
      integer(c_int64_t), value :: expected
      integer(c_size_t), value :: size
      type(gpulane_rkey_t), intent(in), optional :: rkey
      integer(c_size_t), value :: offset
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_block_table_local(regions, count, blocks, table) bind(C)
      import
      integer(c_int) :: gpulane_block_table_local
      type(gpulane_region_t), intent(in) :: regions(*)
      integer(c_size_t), value :: count
      type(gpulane_blocks_t), intent(in), optional :: blocks
      type(gpulane_block_table_t), intent(inout), optional :: table
    end function

    function gpulane_block_table_remote(rkeys, count, blocks, table) bind(C)
      import
      integer(c_int) :: gpulane_block_table_remote
      type(gpulane_rkey_t), intent(in) :: rkeys(*)
      integer(c_size_t), value :: count
      type(gpulane_blocks_t), intent(in), optional :: blocks
      type(gpulane_block_table_t), intent(inout), optional :: table
    end function

    function gpulane_block_table_destroy(table) bind(C)
      import
      integer(c_int) :: gpulane_block_table_destroy
      type(gpulane_block_table_t), value :: table
    end function

    function gpulane_put_batch(endpoint, local, local_blocks, remote, remote_blocks, count, stream, options, &
        request) bind(C)
      import
      integer(c_int) :: gpulane_put_batch
      type(gpulane_endpoint_t), value :: endpoint
      type(gpulane_block_table_t), value :: local
      integer(c_int32_t), intent(in) :: local_blocks(*)
      type(gpulane_block_table_t), value :: remote
      integer(c_int32_t), intent(in) :: remote_blocks(*)
      integer(c_size_t), value :: count
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_get_batch(endpoint, local, local_blocks, remote, remote_blocks, count, stream, options, &
        request) bind(C)
      import
      integer(c_int) :: gpulane_get_batch
      type(gpulane_endpoint_t), value :: endpoint
      type(gpulane_block_table_t), value :: local
      integer(c_int32_t), intent(in) :: local_blocks(*)
      type(gpulane_block_table_t), value :: remote
      integer(c_int32_t), intent(in) :: remote_blocks(*)
      integer(c_size_t), value :: count
      integer(c_intptr_t), value :: stream
      type(gpulane_options_t), intent(in), optional :: options
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_plan_create(worker, items, count, timeout, plan) bind(C)
      import
      integer(c_int) :: gpulane_plan_create
      type(gpulane_worker_t), value :: worker
      type(gpulane_item_t), intent(in) :: items(*)
      integer(c_size_t), value :: count
      real(c_double), value :: timeout
      type(gpulane_plan_t), intent(inout), optional :: plan
    end function

    function gpulane_plan_start(plan, stream) bind(C)
      import
      integer(c_int) :: gpulane_plan_start
      type(gpulane_plan_t), value :: plan
      integer(c_intptr_t), value :: stream
    end function

    function gpulane_plan_wait(plan, timeout) bind(C)
      import
      integer(c_int) :: gpulane_plan_wait
      type(gpulane_plan_t), value :: plan
      real(c_double), value :: timeout
    end function

    function gpulane_plan_status(plan) bind(C)
      import
      integer(c_int) :: gpulane_plan_status
      type(gpulane_plan_t), value :: plan
    end function

    function gpulane_plan_destroy(plan) bind(C)
      import
      integer(c_int) :: gpulane_plan_destroy
      type(gpulane_plan_t), value :: plan
    end function

    function gpulane_device_handle_create(plan, stream, argument, size, handle) bind(C)
      import
      integer(c_int) :: gpulane_device_handle_create
      type(gpulane_plan_t), value :: plan
      integer(c_intptr_t), value :: stream
      type(c_ptr), value :: argument
      integer(c_size_t), value :: size
      type(gpulane_device_handle_t), intent(inout), optional :: handle
    end function

    function gpulane_device_handle_destroy(handle) bind(C)
      import
      integer(c_int) :: gpulane_device_handle_destroy
      type(gpulane_device_handle_t), value :: handle
    end function

    function gpulane_team_from_env(context, team) bind(C)
      import
      integer(c_int) :: gpulane_team_from_env
      type(gpulane_context_t), value :: context
      type(gpulane_team_t), intent(inout), optional :: team
    end function

    function gpulane_team_meet_at(context, at, rank, size, team) bind(C)
      import
      integer(c_int) :: gpulane_team_meet_at
      type(gpulane_context_t), value :: context
      character(kind=c_char), intent(in) :: at(*)
      integer(c_int), value :: rank
      integer(c_int), value :: size
      type(gpulane_team_t), intent(inout), optional :: team
    end function

    function gpulane_team_from_all_gather(context, rank, size, all_gather, user, share_key, team) bind(C)
      import
      integer(c_int) :: gpulane_team_from_all_gather
      type(gpulane_context_t), value :: context
      integer(c_int), value :: rank
      integer(c_int), value :: size
      type(c_funptr), value :: all_gather
      type(c_ptr), value :: user
      integer(c_int), value :: share_key
      type(gpulane_team_t), intent(inout), optional :: team
    end function

    function gpulane_team_query(team, info) bind(C)
      import
      integer(c_int) :: gpulane_team_query
      type(gpulane_team_t), value :: team
      type(gpulane_team_info_t), intent(inout), optional :: info
    end function

    function gpulane_team_context(team, context) bind(C)
      import
      integer(c_int) :: gpulane_team_context
      type(gpulane_team_t), value :: team
      type(gpulane_context_t), intent(inout), optional :: context
    end function

    function gpulane_team_worker(team, worker) bind(C)
      import
      integer(c_int) :: gpulane_team_worker
      type(gpulane_team_t), value :: team
      type(gpulane_worker_t), intent(inout), optional :: worker
    end function

    function gpulane_team_peer(team, rank, endpoint) bind(C)
      import
      integer(c_int) :: gpulane_team_peer
      type(gpulane_team_t), value :: team
      integer(c_int), value :: rank
      type(gpulane_endpoint_t), intent(inout), optional :: endpoint
    end function

    function gpulane_team_status(team) bind(C)
      import
      integer(c_int) :: gpulane_team_status
      type(gpulane_team_t), value :: team
    end function

    function gpulane_team_split(team, color, key, new_team) bind(C)
      import
      integer(c_int) :: gpulane_team_split
      type(gpulane_team_t), value :: team
      integer(c_int), value :: color
      integer(c_int), value :: key
      type(gpulane_team_t), intent(inout), optional :: new_team
    end function

    function gpulane_team_shrink(team, new_team) bind(C)
      import
      integer(c_int) :: gpulane_team_shrink
      type(gpulane_team_t), value :: team
      type(gpulane_team_t), intent(inout), optional :: new_team
    end function

    function gpulane_team_destroy(team) bind(C)
      import
      integer(c_int) :: gpulane_team_destroy
      type(gpulane_team_t), value :: team
    end function

    function gpulane_barrier(team, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_barrier
      type(gpulane_team_t), value :: team
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_broadcast(team, input, output, count, type, root, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_broadcast
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_int), value :: root
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_reduce(team, input, output, count, type, op, root, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_reduce
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_int), value :: op
      integer(c_int), value :: root
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_all_reduce(team, input, output, count, type, op, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_all_reduce
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_int), value :: op
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_reduce_scatter(team, input, output, count, type, op, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_reduce_scatter
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_int), value :: op
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_all_gather(team, input, output, count, type, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_all_gather
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_gather(team, input, output, count, type, root, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_gather
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_int), value :: root
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_scatter(team, input, output, count, type, root, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_scatter
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_int), value :: root
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_all_to_all(team, input, output, count, type, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_all_to_all
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      type(c_ptr), value :: output
      integer(c_size_t), value :: count
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function

    function gpulane_all_to_all_v(team, input, send_counts, output, recv_counts, type, stream, request) bind(C)
      import
      integer(c_int) :: gpulane_all_to_all_v
      type(gpulane_team_t), value :: team
      type(c_ptr), value :: input
      integer(c_size_t), intent(in) :: send_counts(*)
      type(c_ptr), value :: output
      integer(c_size_t), intent(in) :: recv_counts(*)
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
      type(gpulane_request_t), intent(inout), optional :: request
    end function
  end interface

contains

  ! The text in a field such as a GPU's name.
  function gpulane_string(field) result(text)
    character(kind=c_char), intent(in) :: field(*)
    character(:), allocatable :: text
    text = ''
    do while (field(len(text) + 1) /= c_null_char)
      text = text // field(len(text) + 1)
    end do
  end function

  ! The text of gpulane_last_error.
  function gpulane_error_message() result(text)
    character(:), allocatable :: text
    character(kind=c_char), pointer, contiguous :: chars(:)
    call c_f_pointer(gpulane_last_error(), chars, [huge(0)])
    text = gpulane_string(chars)
  end function
end module
