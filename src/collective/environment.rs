//! What launchers tell a rank in its environment.

use std::num::NonZeroU16;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// Where a job that names no port gets one from its id. They lie below the ports that Linux hands out.
const JOB_PORTS: std::ops::Range<u16> = 20_000..30_000;

/// The variables for the rank, the size and the number of ranks on this host. torchrun's come first, as it is often
/// started by srun, and then Open MPI's for the same reason.
const LAUNCHERS: [[&str; 3]; 3] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
];
/// What is the same for the ranks of a job, and tells it from the next. Each launcher has its own.
const JOB_IDS: [&[&str]; 3] = [
    &["TORCHELASTIC_RUN_ID", "GPULANE_LAUNCH_ID"],
    &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    &["SLURM_JOB_ID", "SLURM_STEP_ID"],
];

#[derive(Debug, PartialEq)]
pub struct Launched {
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    /// Where rank 0 listens.
    pub at: String,
    pub job: u64,
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn number<T: FromStr>(&self, name: &'static str) -> Result<Option<T>> {
        let bad = |value| Error::Config { name, value, expected: "a whole number in range".into() };
        self.0(name).map(|text| text.trim().parse().map_err(|_| bad(text))).transpose()
    }
}

/// A process that no launcher has started is a job of one.
pub fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Launched> {
    let variables = Variables(variable);
    // A batch script has a task number too, but is no step.
    let is_set = |&[rank, size, _]: &[&str; 3]| {
        variable(size).is_some() || (rank == "RANK" && variable(rank).is_some())
    };
    let Some(launcher) = LAUNCHERS.iter().position(is_set) else {
        return Ok(Launched { rank: 0, size: 1, local_rank: None, at: String::new(), job: 0 });
    };
    let [rank_name, size_name, local_name] = LAUNCHERS[launcher];
    let (Some(rank), Some(size)) = (variables.number(rank_name)?, variables.number::<usize>(size_name)?)
    else {
        return Err(Error::invalid(format!("set both {rank_name} and {size_name}, or neither")));
    };
    let ids =
        Vec::from_iter(JOB_IDS[launcher].iter().map(|name| variable(name).unwrap_or_default())).join("\n");
    let job = Sha256::digest(ids).iter().take(8).fold(0, |job, &byte| job << 8 | u64::from(byte));
    let is_one_host = size == 1 || variable(local_name).is_some_and(|local| local.trim() == size.to_string());
    let first_node =
        || variable("SLURM_STEP_NODELIST").filter(|_| launcher == 2).map(|list| first_host(&list));
    let address = || {
        let host =
            if is_one_host { Some("127.0.0.1".into()) } else { variable("MASTER_ADDR").or_else(first_node) };
        let host = host.ok_or_else(|| {
            Error::invalid(
                "set MASTER_ADDR to the host of rank 0, at every rank (with mpirun: -x MASTER_ADDR=HOST)",
            )
        })?;
        // PyTorch's own store listens at MASTER_PORT.
        let port = variables
            .number::<NonZeroU16>("MASTER_PORT")?
            .map(|port| port.get().checked_add(1).unwrap_or(u16::MAX - 1));
        let port = port.unwrap_or(JOB_PORTS.start + (job % JOB_PORTS.len() as u64) as u16);
        let host = host.trim().trim_matches(['[', ']']);
        Ok::<_, Error>(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    };
    let at = variable("GPULANE_TEAM_ADDR").map_or_else(address, |at| Ok(at.trim().into()))?;
    let local_rank = if launcher == 0 { variables.number("LOCAL_RANK")? } else { None };
    Ok(Launched { rank, size, local_rank, at, job })
}

/// The first host of a Slurm list, such as `gpu[07-09,12]-ib,login`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    for (index, piece) in list.split(['[', ']']).enumerate() {
        let is_range = index % 2 == 1;
        let first = piece.split(|each| each == ',' || (is_range && each == '-')).next().unwrap_or_default();
        host += first;
        if !is_range && first.len() < piece.len() {
            break;
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launched(text: &str) -> Result<Launched> {
        let pairs = Vec::from_iter(text.split(' ').filter_map(|pair| pair.split_once('=')));
        read(&|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn each_launchers_variables_give_a_rank_and_a_place_to_meet() {
        let place =
            |text: &str| launched(text).map(|job| (job.rank, job.size, job.local_rank, job.at)).unwrap();
        let torchrun =
            "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=29500";
        assert_eq!(
            place(&format!("{torchrun} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2")),
            (5, 8, Some(1), "[::1]:29501".into())
        );
        assert_eq!(place(&format!("{torchrun} GPULANE_TEAM_ADDR=a:1")).3, "a:1");
        let (rank, size, _, at) = place(
            "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=n[07-08]",
        );
        assert!((rank, size) == (3, 4) && at.starts_with("n07:2"), "{at}");
        let mpirun =
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=";
        let [first, second] = ["7", "8"].map(|id| launched(&format!("{mpirun}{id}")).unwrap());
        assert!(first.at.starts_with("127.0.0.1:2") && first.at != second.at && first.job != second.job);
        assert_eq!(launched("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap().size, 1);
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        let refusal = |text| launched(text).unwrap_err().to_string();
        assert!(refusal("RANK=0").contains("WORLD_SIZE"));
        assert!(refusal("RANK=x WORLD_SIZE=2").contains("RANK is \"x\""));
        assert!(refusal("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000").contains("MASTER_PORT"));
        assert!(
            refusal("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2")
                .contains("MASTER_ADDR")
        );
    }

    #[test]
    fn a_slurm_list_gives_its_first_host() {
        let lists = ["a", "a-1,b", "gpu[07-09,12]-ib,login", "r[1,3]n[2-4],x[1-2]"];
        assert_eq!(lists.map(first_host), ["a", "a-1", "gpu07-ib", "r1n2"]);
    }
}
