//! The same contract, for the libcuda that `gpulane run` gives a program whose GPUs are behind a server.

use gpulane_testkit::Test;

/// The starts of the names of the tests that it does not meet, by reason.
const LEFT_OUT: &[(&str, &[&str])] = &[
    (
        "remote memory is not shared between processes",
        &["sharing::", "peers::a_handle_opens", "memory::pointers_tell"],
    ),
    (
        "a remote GPU cannot reach this host's memory",
        &["kernels::a_kernel_writes_pinned", "memory::managed_"],
    ),
    (
        "the client has no virtual memory management",
        &[
            "memory::a_range_of_chunks",
            "peers::a_mapping_has",
            "streams::allocating_waits",
            "streams::a_waiting_copy",
        ],
    ),
    ("a remote pool has no rights of its own", &["peers::a_pool_has"]),
];

pub fn through_a_server(test: Test) -> Test {
    let is_listed = |starts: &[&str]| starts.iter().any(|start| test.name().starts_with(start));
    let reason = LEFT_OUT.iter().find(|(_, starts)| is_listed(starts)).map(|(reason, _)| *reason);
    test.remote(reason)
}
