//! Collectives, with NCCL's counts and its rules for working in place.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use gpulane::{Collective, DataType, MemoryKind, RawBuffer, RecvBuffer, ReduceOp, Team};

use crate::arguments::{array, choose, natural, required};
use crate::options::{after, check_pointer};
use crate::request::{Place, gpulane_request_t, start};
use crate::status::{Result, gpulane_status_t, invalid};
use crate::stream::{gpu_of, gpulane_stream_t};
use crate::team::gpulane_team_t;

/// The type of a collective's elements.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_data_type_t {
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
}

#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_reduce_op_t {
    GPULANE_SUM = 0,
    GPULANE_PRODUCT = 1,
    GPULANE_MAX = 2,
    GPULANE_MIN = 3,
    GPULANE_AVERAGE = 4,
}

use gpulane_data_type_t::*;
use gpulane_reduce_op_t::*;

const TYPES: [(gpulane_data_type_t, DataType); 12] = [
    (GPULANE_INT8, DataType::I8),
    (GPULANE_UINT8, DataType::U8),
    (GPULANE_INT32, DataType::I32),
    (GPULANE_UINT32, DataType::U32),
    (GPULANE_INT64, DataType::I64),
    (GPULANE_UINT64, DataType::U64),
    (GPULANE_FLOAT16, DataType::F16),
    (GPULANE_FLOAT32, DataType::F32),
    (GPULANE_FLOAT64, DataType::F64),
    (GPULANE_BFLOAT16, DataType::Bf16),
    (GPULANE_INT16, DataType::I16),
    (GPULANE_UINT16, DataType::U16),
];

const OPS: [(gpulane_reduce_op_t, ReduceOp); 5] = [
    (GPULANE_SUM, ReduceOp::Sum),
    (GPULANE_PRODUCT, ReduceOp::Product),
    (GPULANE_MAX, ReduceOp::Max),
    (GPULANE_MIN, ReduceOp::Min),
    (GPULANE_AVERAGE, ReduceOp::Average),
];

type Sides = (Box<dyn RecvBuffer>, Box<dyn RecvBuffer>);

/// What all the calls have. Its pointers and its stream are as the header requires.
struct Call<'a> {
    team: &'a Team,
    data_type: DataType,
    stream: gpulane_stream_t,
    request: Place<'a>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// The header's rules hold for `stream`, and for the buffers that are given to [`run`](Self::run).
    unsafe fn new(
        team: Option<&'a gpulane_team_t>,
        data_type: MaybeUninit<gpulane_data_type_t>,
        stream: gpulane_stream_t,
        request: Place<'a>,
    ) -> Result<Self> {
        Ok(Self {
            team: &required(team, "team")?.team,
            data_type: choose(data_type, "type", &TYPES)?,
            stream,
            request,
        })
    }

    fn all(&self, count: usize) -> usize {
        count.saturating_mul(self.team.size())
    }

    /// The root's number, and `count` if this rank is the root.
    fn at_root(&self, root: c_int, count: usize) -> Result<(usize, usize)> {
        natural(root, "root").map(|root| (root, if root == self.team.rank() { count } else { 0 }))
    }

    /// Each side is a pointer and a number of elements.
    fn run(
        self,
        sides: [(*const c_void, usize); 2],
        collective: impl FnOnce(&'a Team, Sides) -> Collective<'a, Sides>,
    ) -> Result {
        let Self { team, data_type, stream, request } = self;
        let raw = |(ptr, count): (*const c_void, usize), name| -> Result<RawBuffer> {
            let too_many = || invalid(format_args!("`{name}` cannot have {count} elements"));
            let size = count.checked_mul(data_type.size()).ok_or_else(too_many)?;
            check_pointer(ptr, size, name)?;
            // SAFETY: the header has it last until the collective has ended, which without an owner is when it is released.
            Ok(unsafe { RawBuffer::new(ptr as u64, size) }?)
        };
        let (input, output, gpu) =
            (raw(sides[0], "input")?, raw(sides[1], "output")?, gpu_of(team.context()));
        let is_empty = sides.iter().all(|side| side.1 == 0);
        let on_gpu = match sides.iter().find(|side| is_empty && !side.0.is_null()) {
            // Ranks must agree on the place, though some have nothing to move.
            // SAFETY: it only tells what the memory is.
            Some(side) => unsafe { RawBuffer::new(side.0 as u64, 1) }?.ordinal().is_some(),
            None if is_empty => gpu.is_some() && !stream.is_none(),
            None => !(input.kind().is_host() && output.kind().is_host()),
        };
        if on_gpu && !request.is_given() {
            // SAFETY: the stream is alive during this call.
            if let Some(stream) = unsafe { stream.borrow(gpu) }? {
                let collective = collective(team, (Box::new(input), Box::new(output)));
                return Ok(collective.data_type(data_type).start_on(&stream)?);
            }
        }
        let side = |raw| -> Result<Box<dyn RecvBuffer>> {
            if on_gpu && is_empty {
                return Ok(Box::new(team.context().alloc_kind::<u8>(MemoryKind::Cuda, 0)?));
            }
            // SAFETY: the stream is alive during this call.
            unsafe { after(raw, stream) }
        };
        let collective = collective(team, (side(input)?, side(output)?)).data_type(data_type);
        if request.is_given() {
            request.give_pending(collective.start())
        } else {
            Ok(collective.wait().map(drop)?)
        }
    }
}

/// Ends once every rank has started it. It is on the GPU if the team has one, unless `stream` is GPULANE_NO_STREAM.
/// There it takes no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_barrier(
    team: Option<&gpulane_team_t>,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        let team = &required(team, "team")?.team;
        // SAFETY: the caller's promise.
        match gpu_of(team.context()).map(|gpu| unsafe { stream.borrow(Some(gpu)) }).transpose()?.flatten() {
            Some(_) if request.is_given() => {
                Err(invalid("a barrier takes a stream or a request, and not both"))
            }
            Some(stream) => Ok(team.barrier().start_on(&stream)?),
            None => request.give_pending(team.barrier().start()),
        }
    })
}

/// Copies the root's `count` elements of input to every rank's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_broadcast(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    root: c_int,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let call = unsafe { Call::new(team, r#type, stream, request) }?;
        let (root, given) = call.at_root(root, count)?;
        call.run([(input, given), (output, count)], |team, sides| team.broadcast(sides, root))
    })
}

/// Combines the ranks' inputs, element by element, into the root's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_reduce(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    op: MaybeUninit<gpulane_reduce_op_t>,
    root: c_int,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let (call, op) = (unsafe { Call::new(team, r#type, stream, request) }?, choose(op, "op", &OPS)?);
        let (root, taken) = call.at_root(root, count)?;
        call.run([(input, count), (output, taken)], |team, sides| team.reduce(sides, op, root))
    })
}

/// The same into every rank's output. All get the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_all_reduce(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    op: MaybeUninit<gpulane_reduce_op_t>,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let (call, op) = (unsafe { Call::new(team, r#type, stream, request) }?, choose(op, "op", &OPS)?);
        call.run([(input, count), (output, count)], |team, sides| team.all_reduce(sides, op))
    })
}

/// Combines inputs that have a part of `count` elements for each rank, and gives each rank its part of the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_reduce_scatter(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    op: MaybeUninit<gpulane_reduce_op_t>,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let (call, op) = (unsafe { Call::new(team, r#type, stream, request) }?, choose(op, "op", &OPS)?);
        let sides = [(input, call.all(count)), (output, count)];
        call.run(sides, |team, sides| team.reduce_scatter(sides, op))
    })
}

/// Copies each rank's `count` elements to its part of every rank's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_all_gather(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let call = unsafe { Call::new(team, r#type, stream, request) }?;
        let sides = [(input, count), (output, call.all(count))];
        call.run(sides, Team::all_gather)
    })
}

/// The same into the root's output alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_gather(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    root: c_int,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let call = unsafe { Call::new(team, r#type, stream, request) }?;
        let (root, taken) = call.at_root(root, call.all(count))?;
        call.run([(input, count), (output, taken)], |team, sides| team.gather(sides, root))
    })
}

/// Copies each part of `count` elements in the root's input to its rank's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_scatter(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    root: c_int,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let call = unsafe { Call::new(team, r#type, stream, request) }?;
        let (root, given) = call.at_root(root, call.all(count))?;
        call.run([(input, given), (output, count)], |team, sides| team.scatter(sides, root))
    })
}

/// Copies part `j` of rank `i`'s input to part `i` of rank `j`'s output. A part has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_all_to_all(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    start(request, |request| {
        // SAFETY: the caller's promise.
        let call = unsafe { Call::new(team, r#type, stream, request) }?;
        let sides = [(input, call.all(count)), (output, call.all(count))];
        call.run(sides, Team::all_to_all)
    })
}

/// The same with unequal parts, which lie back to back. Each list has a number of elements for each rank. A rank that
/// moves nothing must still show where the others' data is: by a pointer, or if both are NULL, by GPULANE_NO_STREAM for the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_all_to_all_v(
    team: Option<&gpulane_team_t>,
    input: *const c_void,
    send_counts: *const usize,
    output: *mut c_void,
    recv_counts: *const usize,
    r#type: MaybeUninit<gpulane_data_type_t>,
    stream: gpulane_stream_t,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    start(request, |request| unsafe {
        let call = Call::new(team, r#type, stream, request)?;
        let sent = array(send_counts, call.team.size(), "send_counts", Team::MAX_SIZE)?;
        let received = array(recv_counts, call.team.size(), "recv_counts", Team::MAX_SIZE)?;
        let total = |counts: &[usize]| counts.iter().fold(0, |total, &count| count.saturating_add(total));
        let sides = [(input, total(sent)), (output, total(received))];
        call.run(sides, |team, sides| team.all_to_all_v(sides, sent, received))
    })
}
