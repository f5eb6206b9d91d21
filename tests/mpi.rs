//! Under Open MPI's `mpirun`: the halo example with four ranks, and random collectives against MPI's own.

#[path = "collectives/cases.rs"]
mod cases;
#[path = "collectives/mpi_oracle.rs"]
mod mpi_oracle;

use std::path::PathBuf;
use std::process::{Command, Output};

use gpulane_testkit::{Network, Test, need_ucx, program, run, skip};

/// MPI's own messages stay in shared memory.
const WITHOUT_UCX: &str = "--mca pml ob1 --mca btl self,vader";
/// Open MPI takes UCX only for some hardware, unless told.
const WITH_UCX: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self";
const TWO_HOSTS: &str = "GPULANE_HOST_ID=host-$((OMPI_COMM_WORLD_RANK / 2))";

/// Set in the ranks of [`collectives_match`], to where they leave MPI's results.
const RESULTS: &str = "GPULANE_TEST_MPI_RESULTS";

fn main() {
    if let Some(folder) = std::env::var_os(RESULTS) {
        return mpi_oracle::compare(folder.as_ref());
    }
    let on_one_gpu = |size| {
        Test::any_gpu(format!("collectives_match_mpi_s::{size}_ranks"), move || collectives_match(size, 1))
    };
    let collectives = [1, 2, 3, 4, 5, 8, 13, 16].map(on_one_gpu).into_iter().chain([
        Test::simulated("collectives_match_mpi_s::on_a_dgx1", "dgx1-v100", || collectives_match(8, 1)),
        Test::any_gpu("collectives_match_mpi_s::5_ranks_in_2_namespaces", || collectives_match(5, 2)),
        Test::any_gpu("collectives_match_mpi_s::16_ranks_in_4_namespaces", || collectives_match(16, 4)),
    ]);
    run(collectives.map(|test| test.timeout(std::time::Duration::from_secs(300))).chain([
        Test::any_gpu("four_ranks_on_one_gpu_match_a_serial_run", || {
            assert_eq!(matches(WITHOUT_UCX, "").matches("by cuda_ipc").count(), 8)
        }),
        Test::simulated("four_ranks_get_four_gpus_with_peer_access", "dgx1-v100", || {
            let text = matches(WITHOUT_UCX, "");
            let gpus = text.lines().filter_map(|line| line.split_once(": ")).map(|(_, rest)| rest);
            assert_eq!(gpus.collect::<std::collections::HashSet<_>>().len(), 4);
            assert_eq!(text.matches("by cuda_ipc").count(), 8);
        }),
        Test::any_gpu("two_hosts_arrange_a_key_by_themselves", || on_two_hosts(WITHOUT_UCX)),
        Test::any_gpu("it_shares_a_process_with_an_mpi_that_uses_ucx", || {
            let components =
                Command::new("ompi_info").output().map(|output| output.stdout).unwrap_or_default();
            if !String::from_utf8_lossy(&components).contains("pml: ucx") {
                skip("this MPI was built without UCX");
            }
            on_two_hosts(WITH_UCX)
        }),
        Test::any_gpu("a_rank_that_cannot_start_fails_the_job", || {
            let output = mpirun(WITHOUT_UCX, "GPULANE_SPIN=$([ $OMPI_COMM_WORLD_RANK != 2 ] || echo soon)");
            assert!(
                !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("GPULANE_SPIN")
            );
        }),
    ]))
}

/// With several hosts, ranks on those then do the cases again. MPI's own stay here.
fn collectives_match(size: usize, hosts: usize) {
    let folder = tempfile::tempdir().unwrap();
    // Open MPI 4.1 saturates its vectorised sums of small integers, and wraps the rest.
    let flags = format!("-n {size} {WITHOUT_UCX} --mca op ^avx --mca mpi_yield_when_idle 1");
    let output = mpirun_program(
        &flags,
        &format!("{RESULTS}='{}'", folder.path().display()),
        std::env::current_exe().unwrap(),
    );
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(folder.path().read_dir().unwrap().count(), size);
    if hosts > 1 {
        let network = Network::new(hosts);
        let mut ranks = Vec::from_iter((0..size).map(|rank| {
            network.launch(rank % hosts).spawn(|parent| {
                let (at, rank, size, folder): (String, usize, usize, PathBuf) = parent.recv();
                mpi_oracle::compare_again(&gpulane::Team::builder().meet_at(at, rank, size).unwrap(), &folder)
            })
        }));
        let at = format!("{}:{}", network.ip(0), 29_400 + size);
        ranks.iter_mut().enumerate().for_each(|(rank, peer)| peer.send(&(&at, rank, size, folder.path())));
    }
}

fn mpirun(transports: &str, variables: &str) -> Output {
    mpirun_program(&format!("-n 4 {transports}"), variables, program("mpi_halo"))
}

fn mpirun_program(flags: &str, variables: &str, program: PathBuf) -> Output {
    let mut command = Command::new("mpirun");
    command.args("--oversubscribe --bind-to none --mca oob_tcp_if_include lo".split(' '));
    command.args(flags.split(' ')).args(["sh", "-c", &format!("{variables} exec \"$0\"")]).arg(program);
    // In a container the tests run as root.
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    command.output().unwrap_or_else(|error| skip(format!("cannot start mpirun: {error}")))
}

fn matches(transports: &str, variables: &str) -> String {
    let output = mpirun(transports, variables);
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    println!("{text}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && text.contains("4 of 4 ranks match"));
    text
}

fn on_two_hosts(transports: &str) {
    need_ucx();
    assert_eq!(matches(transports, TWO_HOSTS).matches("by ucx").count(), 4);
}
