//! The little of UCX's C interface that the lane uses, as of UCX 1.12.
//!
//! UCX reads only the fields that a structure's mask names, and later versions only append fields.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Handle = *mut c_void;
/// `ucs_status_t` is a packed enum.
pub type Status = i8;
/// A request, null for success, or a negative status.
pub type StatusPtr = *mut c_void;

pub const API_VERSION: (c_uint, c_uint) = (1, 12);

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr, $enum:ident $(.$bits:tt)?;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(all(test, feature = "bundled-ucx"))]
        #[test]
        fn constants_match_the_generated_bindings() {
            $(assert_eq!($name as i64, ucx1_sys::$enum::$name$(.$bits)? as i64, stringify!($name));)*
        }
    };
}

macro_rules! structures {
    ($($name:ident = $theirs:ident { $($field:ident: $type:ty),* })*) => {
        $(
            #[repr(C)]
            #[derive(zerocopy::FromZeros)]
            pub struct $name { $(pub $field: $type),* }
        )*

        #[cfg(all(test, feature = "bundled-ucx"))]
        #[test]
        fn structures_match_the_generated_bindings() {
            use std::mem::offset_of;
            $(
                assert_eq!(size_of::<$name>(), size_of::<ucx1_sys::$theirs>(), stringify!($name));
                $(assert_eq!(offset_of!($name, $field), offset_of!(ucx1_sys::$theirs, $field), stringify!($field));)*
            )*
        }
    };
}

constants! {
    UCS_OK: Status = 0, ucs_status_t;
    UCS_INPROGRESS: Status = 1, ucs_status_t;
    UCS_ERR_LAST: Status = -100, ucs_status_t;
    UCS_THREAD_MODE_SERIALIZED: c_uint = 1, ucs_thread_mode_t;
    UCS_MEMORY_TYPE_HOST: c_uint = 0, ucs_memory_type;
    UCS_MEMORY_TYPE_CUDA: c_uint = 1, ucs_memory_type;
    UCP_PARAM_FIELD_FEATURES: u64 = 1, ucp_params_field.0;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4, ucp_feature.0;
    UCP_FEATURE_AM: u64 = 1 << 6, ucp_feature.0;
    UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2, ucp_context_attr_field.0;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1, ucp_mem_map_params_field.0;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1, ucp_mem_map_params_field.0;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4, ucp_mem_map_params_field.0;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1, ucp_worker_params_field.0;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1, ucp_ep_params_field.0;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1, ucp_ep_params_field.0;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2, ucp_ep_params_field.0;
    UCP_ERR_HANDLING_MODE_PEER: c_uint = 1, ucp_err_handling_mode_t;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1, ucp_ep_close_flags_t.0;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1, ucp_am_handler_param_field.0;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1, ucp_am_handler_param_field.0;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2, ucp_am_handler_param_field.0;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3, ucp_am_handler_param_field.0;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1, ucp_am_cb_flags.0;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1, ucp_send_am_flags.0;
    UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2, ucp_send_am_flags.0;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17, ucp_am_recv_attr_t;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4, ucp_op_attr_t;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6, ucp_op_attr_t;
    UCP_OP_ATTR_FLAG_FAST_CMPL: u32 = 1 << 17, ucp_op_attr_t;
}

pub type OnMessage =
    unsafe extern "C" fn(*mut c_void, *const u8, usize, *mut c_void, usize, *const AmRecvParam) -> Status;
pub type OnError = unsafe extern "C" fn(*mut c_void, Handle, Status);

// Pointers that stay null are declared as `usize`.
structures! {
    Params = ucp_params_t {
        field_mask: u64, features: u64, request_size: usize, request_init: usize, request_cleanup: usize,
        tag_sender_mask: u64, mt_workers_shared: c_int, estimated_num_eps: usize, estimated_num_ppn: usize, name: usize
    }
    ContextAttr = ucp_context_attr_t {
        field_mask: u64, request_size: usize, thread_mode: c_uint, memory_types: u64, name: [u8; 32]
    }
    MemMapParams = ucp_mem_map_params_t {
        field_mask: u64, address: usize, length: usize, flags: c_uint, prot: c_uint, memory_type: c_uint
    }
    WorkerParams = ucp_worker_params_t {
        field_mask: u64, thread_mode: c_uint, cpu_mask: [u64; 16], events: c_uint, user_data: usize, event_fd: c_int,
        flags: u64, name: usize, am_alignment: usize, client_id: u64
    }
    ErrHandler = ucp_err_handler_t { cb: Option<OnError>, arg: *mut c_void }
    EpParams = ucp_ep_params_t {
        field_mask: u64, address: *const u8, err_mode: c_uint, err_handler: ErrHandler, user_data: usize, flags: c_uint,
        sockaddr: [usize; 2], conn_request: usize, name: usize
    }
    AmHandlerParam = ucp_am_handler_param_t {
        field_mask: u64, id: c_uint, flags: u32, cb: Option<OnMessage>, arg: *mut c_void
    }
    AmRecvParam = ucp_am_recv_param_t { recv_attr: u64, reply_ep: usize }
    RequestParam = ucp_request_param_t {
        op_attr_mask: u32, flags: u32, request: usize, cb: usize, datatype: u64, user_data: usize, reply_buffer: usize,
        memory_type: c_uint, recv_info: usize
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            /// Fails with the name of a function that is missing.
            ///
            /// # Safety
            /// `library` is libucp, and is never unloaded.
            pub unsafe fn find(library: &libloading::os::unix::Library) -> Result<Self, &'static str> {
                // SAFETY: the types are those of UCX's headers.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucs_status_string(Status) -> *const c_char;
    ucs_memtype_cache_lookup(*const c_void, usize, *mut c_void) -> Status;
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const Params, Handle, *mut Handle) -> Status;
    ucp_context_query(Handle, *mut ContextAttr) -> Status;
    ucp_context_print_info(Handle, *mut libc::FILE);
    ucp_cleanup(Handle);
    ucp_mem_map(Handle, *const MemMapParams, *mut Handle) -> Status;
    ucp_mem_unmap(Handle, Handle) -> Status;
    ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> Status;
    ucp_rkey_buffer_release(*mut u8);
    ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> Status;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_set_am_recv_handler(Handle, *const AmHandlerParam) -> Status;
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_arm(Handle) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_ep_create(Handle, *const EpParams, *mut Handle) -> Status;
    ucp_ep_print_info(Handle, *mut libc::FILE);
    ucp_ep_close_nbx(Handle, *const RequestParam) -> StatusPtr;
    ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, *const RequestParam) -> StatusPtr;
    ucp_am_recv_data_nbx(Handle, *mut c_void, *mut u8, usize, *const RequestParam) -> StatusPtr;
    ucp_am_data_release(Handle, *mut c_void);
    ucp_request_check_status(*mut c_void) -> Status;
    ucp_request_free(*mut c_void);
}
