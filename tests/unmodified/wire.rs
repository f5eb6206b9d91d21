//! A session against a client that does not keep to the protocol.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use gpulane_remote_protocol::agent::{Grant, Plan};
use gpulane_remote_protocol::wire::{GRANULE, Notice, Rows, put_frame, read_frame};
use gpulane_remote_protocol::{Id, proof};
use gpulane_testkit::{Server, Test, program};

use crate::rig::*;

pub fn tests() -> Vec<Test> {
    tests!(simulated "h100-1":
        a_connection_without_the_key_is_refused,
        handles_ranges_and_lengths_are_checked,
        random_calls_do_not_end_the_session,
    )
}

const START: u64 = 0x1100_0000_0000;

fn grant(server: &Server) -> (Grant, UnixStream) {
    let plan = Plan {
        program: program("gpulane").into(),
        environment: vec![],
        gpus: vec![],
        driver_version: 0,
        debug: false,
    };
    plan.start_agent(&format!("{}/0", server.at)).unwrap()
}

struct Client {
    calls: TcpStream,
    _rest: (TcpStream, UnixStream, Server),
}

fn words<T: bytemuck::Pod>(values: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(values).into()
}

impl Client {
    /// With context 1, and one granule at [`START`].
    fn new() -> Self {
        let server = serve(&["--quota", "64MiB"]);
        let (grant, agent) = grant(&server);
        let [calls, answers] = [proof::CALLS, proof::ANSWERS].map(|role| grant.connect(0, role).unwrap());
        let client = Self { calls, _rest: (answers, agent, server) };
        assert_eq!(client.call(Id::reserve as u32, 0, &words(&[START, 1 << 30])), 0);
        assert_eq!(client.call(Id::create_context as u32, 0, &words(&[1u32, 0, 1, 0])), 0);
        assert_eq!(client.call(Id::map as u32, 1, &words(&[START, GRANULE])), 0);
        client
    }

    fn call(&self, id: u32, context: u32, body: &[u8]) -> u32 {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, id, context, 1, body);
        (&self.calls).write_all(&bytes).unwrap();
        let mut notices = std::iter::repeat_with(|| read_frame(&mut &self.calls, &mut bytes).unwrap());
        notices.find(|notice| notice.kind == Notice::Reply as u32).unwrap().subject
    }
}

fn a_connection_without_the_key_is_refused() {
    let server = serve(&[]);
    let (mut grant, _agent) = grant(&server);
    grant.key[0] ^= 1;
    assert!(grant.connect(0, proof::CALLS).is_err());
    grant.key[0] ^= 1;
    grant.connect(0, proof::CALLS).unwrap();
}

fn handles_ranges_and_lengths_are_checked() {
    let client = Client::new();
    let copy = |rows: Rows, rest: &[u8]| [&words(&[0u64]), &words(&[rows]), rest].concat();
    let module = |image: &[u8]| [&[0; 44][..], &words(&[image.len() as u32]), image].concat();
    let cases = [
        (Id::upload, copy(Rows::flat(START, 1), &[1, 0, 0, 0, 9]), 0),
        (Id::upload, copy(Rows::flat(START, 2), &[1, 0, 0, 0, 9]), 1),
        (Id::upload, copy(Rows::flat(START, 2), &[2, 0, 0, 0, 9]), 1),
        (Id::upload, copy(Rows::flat(START + GRANULE, 1), &[1, 0, 0, 0, 9]), 1),
        (Id::download, copy(Rows::flat(START + GRANULE - 1, 2), &[0; 4]), 1),
        (Id::download, copy(Rows { address: START, width: 1, height: 3, pitch: 1 << 63 }, &[0; 4]), 1),
        (Id::download, copy(Rows::flat(0x7f00_0000_0000, 8), &[0; 4]), 1),
        (Id::map, words(&[START, GRANULE]), 208),
        (Id::map, words(&[START - GRANULE, GRANULE]), 1),
        (Id::map, words(&[START + GRANULE, 32 * GRANULE]), 2),
        (Id::cuEventCreate, [words(&[5u64]), vec![0; 4]].concat(), 0),
        (Id::cuStreamSynchronize, words(&[5u64]), 400),
        (Id::cuEventQuery, words(&[5u64]), 0),
        (Id::cuEventQuery, words(&[5u64, 0]), 1),
        (Id::load_module, module(&words(&[0x0010_0001_BA55_ED50_u64, 1000])), 200),
        (Id::load_module, module(&words(&[0x1_4662_43B1_u64, 0x7000, 0])), 200),
    ];
    for (index, (id, body, expected)) in cases.iter().enumerate() {
        assert_eq!(client.call(*id as u32, 1, body), *expected, "case {index}, {id:?}");
    }
    assert_eq!([client.call(9999, 1, &[]), client.call(Id::cuCtxSynchronize as u32, 7, &[])], [801, 709]);
}

fn random_calls_do_not_end_the_session() {
    // These make a stream wait for what this client never does.
    let holding = [Id::host_function, Id::fetch, Id::cuStreamWaitValue32_v2, Id::cuStreamWaitValue64_v2];
    let ids: Vec<_> =
        Id::ALL.iter().filter(|id| !holding.contains(id) && **id != Id::destroy_context).collect();
    let (client, mut random, mut passed) =
        (Client::new(), fastrand::Rng::with_seed(1), std::collections::HashSet::new());
    for _ in 0..30_000 {
        let (id, mut body) = (*ids[random.usize(..ids.len())], Vec::new());
        for _ in 0..random.usize(..9) {
            let value = [0, 0, 1, 2, 8, START, START + GRANULE, u64::MAX, random.u64(..)][random.usize(..9)];
            body.extend(&value.to_le_bytes()[..[4, 8, 8][random.usize(..3)]]);
        }
        passed.extend((client.call(id as u32, 1, &body) == 0).then_some(id));
    }
    assert!(passed.len() > 15, "only {passed:?} were understood");
}
