//! Teams, from their start to their end.

use std::ffi::{c_char, c_int, c_void};

use gpulane::{Team, TeamBuilder};

use crate::arguments::{Extensible, Output, create, natural, required, text};
use crate::context::gpulane_context_t;
use crate::endpoint::gpulane_endpoint_t;
use crate::process::first_use;
use crate::status::{Result, call, destroy, gpulane_status_t, invalid};
use crate::stream::gpu_of;
use crate::topology::gpu_number;
use crate::worker::gpulane_worker_t;

/// Ranks that do collectives together. All must make the same calls in the same order. One that is refused for
/// this rank's arguments has not been made: the others still wait for it, and would take its next call for that.
pub struct gpulane_team_t {
    pub(crate) team: Team,
    job_ranks: Vec<c_int>,
}

/// A rank's place in its team.
#[repr(C)]
pub struct gpulane_team_info_t {
    pub struct_size: usize,
    pub rank: c_int,
    pub size: c_int,
    /// Its GPU, for cudaSetDevice, or GPULANE_NO_GPU.
    pub cuda_ordinal: c_int,
    /// Each rank's number in the job's first team. The array is gpulane's, and lasts as long as this team.
    pub job_ranks: *const c_int,
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_team_info_t {}

/// Copies the `size` bytes of each rank's `part` to every rank's `all`, in the order of the ranks, and gives 0 if it has
/// succeeded. It must neither throw nor jump out.
pub type gpulane_all_gather_fn = Option<
    unsafe extern "C" fn(part: *const c_void, all: *mut c_void, size: usize, user: *mut c_void) -> c_int,
>;

impl From<Team> for gpulane_team_t {
    fn from(team: Team) -> Self {
        Self { job_ranks: team.job_ranks().iter().map(|&rank| rank as c_int).collect(), team }
    }
}

fn form(
    context: Option<&gpulane_context_t>,
    team: Option<&mut *mut gpulane_team_t>,
    meet: impl FnOnce(TeamBuilder) -> Result<Team>,
) -> gpulane_status_t {
    let builder =
        || context.into_iter().fold(Team::builder(), |builder, context| builder.context(&context.0));
    call(|| create(team, "team", || first_use(|| meet(builder())).map(Into::into)))
}

/// An all-gather of unequal parts, by two of equal ones.
fn gather_unequal(
    own: &[u8],
    size: usize,
    gather: impl Fn(&[u8], &mut [u8]) -> c_int,
) -> std::result::Result<Vec<Vec<u8>>, String> {
    /// Far more than a rank's addresses.
    const LONGEST: usize = 1 << 20;
    let equal = |part: &[u8]| {
        let mut all = vec![0; part.len() * size];
        let code = gather(part, &mut all);
        if code == 0 { Ok(all) } else { Err(format!("it gave {code}")) }
    };
    let lengths = equal(&own.len().to_le_bytes())?;
    let lengths = Vec::from_iter(lengths.as_chunks().0.iter().map(|&bytes| usize::from_le_bytes(bytes)));
    let mut padded = own.to_vec();
    match lengths.iter().fold(own.len().max(1), |longest, &len| longest.max(len)) {
        longest @ ..=LONGEST => padded.resize(longest, 0),
        _ => return Err("it has changed the bytes".into()),
    }
    Ok(equal(&padded)?.chunks(padded.len()).zip(lengths).map(|(part, len)| part[..len].to_vec()).collect())
}

/// Makes a team of the ranks that `gpulane launch`, mpirun, srun or torchrun has started, or else of one. Every rank must
/// call it, and if one cannot start, it fails on all. Without the optional `context`, each rank gets a well-placed GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_from_env(
    context: Option<&gpulane_context_t>,
    team: Option<&mut *mut gpulane_team_t>,
) -> gpulane_status_t {
    form(context, team, |builder| Ok(builder.from_env()?))
}

/// The same for ranks that meet at "host:port", where rank 0 listens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_team_meet_at(
    context: Option<&gpulane_context_t>,
    at: *const c_char,
    rank: c_int,
    size: c_int,
    team: Option<&mut *mut gpulane_team_t>,
) -> gpulane_status_t {
    form(context, team, |builder| {
        // SAFETY: the caller's promise.
        Ok(builder.meet_at(unsafe { text(at, "at") }?, natural(rank, "rank")?, natural(size, "size")?)?)
    })
}

/// The same through your all-gather, which gets `user` and runs only during this call, on this thread. If `share_key` is
/// not 0, and the ranks are on several hosts with no key, rank 0 sends a new one through it. gpulane_mpi.h has it for MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_team_from_all_gather(
    context: Option<&gpulane_context_t>,
    rank: c_int,
    size: c_int,
    all_gather: gpulane_all_gather_fn,
    user: *mut c_void,
    share_key: c_int,
    team: Option<&mut *mut gpulane_team_t>,
) -> gpulane_status_t {
    form(context, team, |builder| {
        if size == 0 {
            return Err(invalid(
                "the team has no ranks. With MPI, that means that it is not running, or that the \
                                communicator is MPI_COMM_NULL or an intercommunicator",
            ));
        }
        let (rank, size, function) =
            (natural(rank, "rank")?, natural(size, "size")?, required(all_gather, "all_gather")?);
        // SAFETY: the caller's promise. `all` has room for each rank's part.
        let gather = |part: &[u8], all: &mut [u8]| unsafe {
            function(part.as_ptr().cast(), all.as_mut_ptr().cast(), part.len(), user)
        };
        Ok(builder
            .share_key(share_key != 0)
            .from_all_gather(rank, size, |own| gather_unequal(own, size, gather))?)
    })
}

/// Fills your `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_team_query(
    team: Option<&gpulane_team_t>,
    info: *mut gpulane_team_info_t,
) -> gpulane_status_t {
    call(|| {
        let gpulane_team_t { team, job_ranks } = required(team, "team")?;
        let (rank, size, cuda_ordinal) =
            (team.rank() as c_int, team.size() as c_int, gpu_number(gpu_of(team.context())));
        let found =
            gpulane_team_info_t { struct_size: 0, rank, size, cuda_ordinal, job_ranks: job_ranks.as_ptr() };
        // SAFETY: the caller's promise.
        unsafe { Output::required(info, "info") }.map(|info| info.fill(found))
    })
}

/// Gives a new handle to this rank's context.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_context(
    team: Option<&gpulane_team_t>,
    context: Option<&mut *mut gpulane_context_t>,
) -> gpulane_status_t {
    call(|| {
        create(context, "context", || Ok(gpulane_context_t(required(team, "team")?.team.context().clone())))
    })
}

/// Gives a new handle to this rank's worker, for your own messages, regions and plans. No collective uses it.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_worker(
    team: Option<&gpulane_team_t>,
    worker: Option<&mut *mut gpulane_worker_t>,
) -> gpulane_status_t {
    call(|| create(worker, "worker", || Ok(required(team, "team")?.team.worker().clone().into())))
}

/// Gives a new handle to that worker's endpoint to a rank, which may be this one. The first call connects.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_peer(
    team: Option<&gpulane_team_t>,
    rank: c_int,
    endpoint: Option<&mut *mut gpulane_endpoint_t>,
) -> gpulane_status_t {
    let peer = || Ok(gpulane_endpoint_t(required(team, "team")?.team.peer(natural(rank, "rank")?)?.clone()));
    call(|| create(endpoint, "endpoint", peer))
}

/// Fails with the cause if one of this rank's collectives has failed, which is for good. Call it after synchronising a
/// stream that had collectives, before you trust their results.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_status(team: Option<&gpulane_team_t>) -> gpulane_status_t {
    call(|| Ok(required(team, "team")?.team.status()?))
}

/// Makes a team of the ranks that give the same `color`, in the order of their `key`s. Every rank must call it. One whose
/// `color` is negative gets NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_split(
    team: Option<&gpulane_team_t>,
    color: c_int,
    key: c_int,
    new_team: Option<&mut *mut gpulane_team_t>,
) -> gpulane_status_t {
    call(|| {
        let new_team = required(new_team, "new_team")?;
        *new_team = std::ptr::null_mut();
        let team = &required(team, "team")?.team;
        let part = team.split(u64::try_from(color).unwrap_or(u64::MAX - team.rank() as u64), key.into())?;
        if color < 0 { Ok(()) } else { create(Some(new_team), "new_team", || Ok(part.into())) }
    })
}

/// Makes a team of the ranks that are alive and call this. The old one has then failed, and is still yours to destroy.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_shrink(
    team: Option<&gpulane_team_t>,
    new_team: Option<&mut *mut gpulane_team_t>,
) -> gpulane_status_t {
    call(|| create(new_team, "new_team", || Ok(required(team, "team")?.team.shrink()?.into())))
}

/// Leaves the team, and does not wait. What this rank has started goes on, so wait for its requests and streams before you
/// free their buffers. Destroy the graphs that have its collectives first.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_team_destroy(team: Option<Box<gpulane_team_t>>) -> gpulane_status_t {
    destroy(team)
}
