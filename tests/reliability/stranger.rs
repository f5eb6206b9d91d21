//! A mock peer that speaks to a worker of the test's own through the real socket and ring, and breaks the rules.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpulane::{Context, Endpoint, Error, Worker};
use gpulane_testkit::Test;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};

use crate::common::*;
use crate::support::eventually;

/// The smallest ring: a header, then for each direction 256 slots and the data.
const HEADER: u64 = 4096;
const SLOTS: u64 = 256 * 64;
const RING: u64 = HEADER + 2 * (SLOTS + (64 << 10));
const BELL: &[u8] = &[3];

pub fn tests() -> Vec<Test> {
    vec![
        Test::no_driver("stranger::a_bad_frame_or_packet_ends_only_its_connection", bad_frames),
        Test::no_driver("stranger::a_bad_hello_is_turned_away", bad_hellos),
        Test::no_driver("stranger::silent_callers_are_bounded_and_hold_up_nobody", silent_callers),
    ]
}

fn call(worker: &Worker) -> OwnedFd {
    let socket = net::socket(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, None).unwrap();
    let name = format!("gpulane-{}", worker.address().unwrap().worker());
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
    socket
}

/// The worker may have hung up already.
fn send(socket: &OwnedFd, packet: &[u8], descriptors: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
    let _ = net::sendmsg(socket, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL);
}

fn memory(size: u64, seals: SealFlags) -> OwnedFd {
    let memory = fs::memfd_create("ring", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&memory, size).and_then(|()| fs::fcntl_add_seals(&memory, seals)).unwrap();
    memory
}

/// Of the wire protocol.
const VERSION: u8 = 2;

fn hello(version: u8) -> Vec<u8> {
    let address = Context::host().unwrap().worker().unwrap().address().unwrap();
    [&[1, version, 0][..], &[0; 16], &address.to_bytes()].concat()
}

/// A frame from its kind and its fields, each a value and a width in bytes.
fn frame(kind: u8, fields: &[(u64, usize)]) -> Vec<u8> {
    [kind]
        .into_iter()
        .chain(fields.iter().flat_map(|&(value, width)| value.to_le_bytes()[..width].to_vec()))
        .collect()
}

fn eager(channel: u64, header: u64) -> Vec<u8> {
    frame(1, &[(channel, 1), (header, 2), (0, 8)])
}

fn offer(op: u64, len: u64) -> Vec<u8> {
    frame(2, &[(0, 1), (0, 1), (0, 2), (0xffff, 2), (5, 8), (len, 8), (op, 8), (0, 8), (0, 8), (0, 8)])
}

struct Stranger {
    socket: OwnedFd,
    ring: OwnedFd,
    written: u64,
}

impl Stranger {
    /// Connects properly, and returns the worker's endpoint to it.
    fn visit(worker: &Worker) -> (Self, Endpoint) {
        let mut stranger = Self { socket: call(worker), ring: memory(RING, SealFlags::SHRINK), written: 0 };
        send(&stranger.socket, &hello(VERSION), &[stranger.ring.as_fd()]);
        stranger.write(&eager(0, 0));
        let (_, message) = ended(worker.recv(0, ())).unwrap();
        (stranger, worker.reply_to(&message).unwrap())
    }

    /// A frame that fits its slot.
    fn write(&mut self, frame: &[u8]) {
        rustix::io::pwrite(&self.ring, frame, HEADER + self.written * 64 + 8).unwrap();
        self.announce(frame.len() as u32);
    }

    fn announce(&mut self, len: u32) {
        let at = HEADER + self.written * 64;
        self.written += 1;
        // The frame's number goes last, as the call may write byte by byte.
        rustix::io::pwrite(&self.ring, &len.to_le_bytes(), at).unwrap();
        rustix::io::pwrite(&self.ring, &[self.written as u8], at + 4).unwrap();
        send(&self.socket, BELL, &[]);
    }

    /// The number of the op in the worker's first offer.
    fn offered(&self) -> u64 {
        let (ours, mut slot) = (HEADER + (RING - HEADER) / 2, [0; 64]);
        let mut read =
            |index: u64| rustix::io::pread(&self.ring, &mut slot, ours + index * 64).map(|_| slot).unwrap();
        let offer = (0..256).map(&mut read).find(|slot| slot[8] == 2).unwrap();
        u64::from_le_bytes(offer[31..39].try_into().unwrap())
    }
}

fn fetch(op: u64, from: u64, len: u64) -> Vec<u8> {
    frame(4, &[(3, 1), (0, 1), (0, 1), (0xffff, 2), (op, 8), (1, 8), (from, 8), (len, 8), (0, 8), (0, 8)])
}

fn bad_frames() {
    const LEN: u64 = 100_000;
    type Misdeed = fn(&mut Stranger);
    let cases: [(&str, Misdeed); 17] = [
        ("an empty frame", |peer| peer.write(&[])),
        ("an unknown kind", |peer| peer.write(&[200; 9])),
        ("cut short", |peer| peer.write(&offer(1, 1)[..20])),
        ("above the size limit", |peer| peer.announce(u32::MAX)),
        ("an unknown Channel", |peer| peer.write(&eager(9, 0))),
        ("a header that is too long", |peer| peer.write(&eager(1, 4097))),
        ("the wrong length", |peer| peer.write(&offer(1, u64::MAX))),
        ("a name of its own", |peer| (0..2).for_each(|_| peer.write(&offer(1, 8)))),
        ("outside the offer", |peer| peer.write(&fetch(peer.offered(), LEN - 1, 2))),
        ("outside the offer", |peer| (0..2).for_each(|_| peer.write(&fetch(peer.offered(), 0, 1)))),
        ("more than was offered", |peer| peer.write(&frame(9, &[(0, 1), (peer.offered(), 8), (LEN + 1, 8)]))),
        ("data that was not asked for", |peer| {
            peer.write(&frame(7, &[(0, 1), (peer.offered(), 8), (0, 8), (0, 8)]))
        }),
        ("a push that was not asked for", |peer| peer.write(&frame(5, &[(peer.offered(), 8)]))),
        ("it was not shown", |peer| peer.write(&frame(8, &[(0, 1), (1, 8)]))),
        ("a layout that is malformed", |peer| {
            peer.write(&frame(11, &[(1, 1), (u64::MAX, 8)]));
            peer.write(&frame(12, &[(8, 1), (1, 8), (1, 8), (0, 8), (8, 8)]))
        }),
        ("more messages than it had credit for", |peer| (1..200).for_each(|op| peer.write(&offer(op, 8)))),
        ("an unexpected packet", |peer| send(&peer.socket, &[99], &[])),
    ];
    let worker = Context::builder().receive_window(64 << 10).host().unwrap().worker().unwrap();
    let bystander = Bystander::of(&worker);
    for (expected, misbehave) in cases {
        let (mut stranger, endpoint) = Stranger::visit(&worker);
        let (sending, waiting) = (endpoint.send(1, vec![0u8; LEN as usize]), endpoint.recv_am(1));
        misbehave(&mut stranger);
        for error in [error_of(sending), error_of(waiting)] {
            assert_error!((expected, &error), (_, Error::Protocol { reason, .. }) if reason.contains(expected));
        }
        assert!(worker.probe(5).is_none(), "an offer outlived its connection");
        bystander.answers();
    }
}

fn bad_hellos() {
    const OTHER_VERSION: &[u8] = &[2, 0, VERSION, 0];
    const UNUSABLE: &[u8] = &[2, 2];
    let worker = Context::host().unwrap().worker().unwrap();
    let (bystander, sealed) = (Bystander::of(&worker), |size| Some(memory(size, SealFlags::SHRINK)));
    let cases = [
        (hello(VERSION - 1), sealed(RING), OTHER_VERSION),
        (b"GET /".into(), None, UNUSABLE),
        (hello(VERSION)[..40].into(), sealed(RING), UNUSABLE),
        (hello(VERSION), None, UNUSABLE),
        // It could be shrunk later, and reading it would then raise SIGBUS.
        (hello(VERSION), Some(memory(RING, SealFlags::empty())), UNUSABLE),
        (hello(VERSION), sealed(RING - 4096), UNUSABLE),
        (hello(VERSION), sealed(1 << 40), UNUSABLE),
        (hello(VERSION), Some(std::fs::File::open("/dev/null").unwrap().into()), UNUSABLE),
    ];
    for (index, (packet, ring, expected)) in cases.into_iter().enumerate() {
        let (socket, mut answer) = (call(&worker), [0; 16]);
        send(&socket, &packet, ring.as_ref().map(AsFd::as_fd).as_slice());
        let (len, _) = net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
        assert_eq!(&answer[..len], expected, "case {index}");
        bystander.answers();
    }
}

fn silent_callers() {
    let worker = Context::host().unwrap().worker().unwrap();
    let callers: Vec<_> = (0..400).map(|_| call(&worker)).collect();
    Bystander::of(&worker).answers();
    let is_open = |socket: &&OwnedFd| net::recv(socket, &mut [0], RecvFlags::DONTWAIT).is_err();
    assert!(callers.iter().filter(is_open).count() <= 256);

    let impatient = Context::builder().connect_timeout(BRIEF).host().unwrap().worker().unwrap();
    let caller = call(&impatient);
    eventually("a silent caller was dropped", || !is_open(&&caller));
}
