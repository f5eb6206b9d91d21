//! Lists of pieces and strides, with each operation.

use std::ops::Range;

use gpulane::topology::Protocol;
use gpulane::{Error, Layout, Rights};
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Kind, Side, Way, assert_same, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(
        &Way::all(),
        "pieces",
        named![
            tags_take_any_shape,
            active_messages_take_any_shape,
            puts_and_gets_take_any_shape,
            short_messages_and_reads_fill_the_first_pieces,
            a_layout_that_does_not_fit_is_refused
        ],
    )
}

/// The bytes that each shape picks, from a buffer of `EXTENT`. It is too much for a shared GPU to stage on the host.
const LEN: usize = 300_000;
const EXTENT: usize = 500_000;

struct Shape {
    name: &'static str,
    layout: Layout,
    ranges: Vec<Range<usize>>,
}

impl Shape {
    fn all() -> [Self; 4] {
        let rows = |start: usize, width: usize, count: usize, pitch: usize| {
            (0..count).map(move |row| start + row * pitch..start + row * pitch + width)
        };
        let list = vec![400_001..499_999, 7..8, 50..50, 9..200_009, 300_000..300_001];
        let planes = (0..5).flat_map(|plane| rows(1 + plane * 99_001, 3000, 20, 4096));
        let solid = Layout::strided(1, 3000, 20, 4096).and_then(|plane| plane.repeated(5, 99_001));
        [
            ("range", Layout::range(5..5 + LEN), rows(5, LEN, 1, 0).collect()),
            ("list", Layout::pieces(list.clone()), list),
            ("2D", Layout::strided(3, 1000, 300, 1501), rows(3, 1000, 300, 1501).collect()),
            ("3D", solid, planes.collect()),
        ]
        .map(|(name, layout, ranges)| Self { name, layout: layout.unwrap(), ranges })
    }

    fn gather(&self, bytes: &[u8]) -> Vec<u8> {
        self.ranges.iter().map(|range| &bytes[range.clone()]).collect::<Vec<_>>().concat()
    }

    /// A buffer of zeros that has received `bytes`.
    fn scatter(&self, mut bytes: &[u8]) -> Vec<u8> {
        let mut whole = vec![0; EXTENT];
        for range in &self.ranges {
            whole[range.clone()].copy_from_slice(bytes.split_off(..range.len()).unwrap());
        }
        whole
    }
}

/// Each pair of kinds meets a scattered source, a scattered destination and both. The layouts are made once.
fn each_case(side: &Side, run: impl Fn(Kind, Kind, &Shape, &Shape, &[u8]) -> Vec<u8>) {
    let (shapes, data) = (Shape::all(), pattern(EXTENT, 9));
    for (n, (from, to)) in side.kind_pairs().into_iter().enumerate() {
        let (a, b) = (&shapes[1 + n % 3], &shapes[1 + n / 3 % 3]);
        for (source, sink) in [(a, &shapes[0]), (&shapes[0], a), (a, b)] {
            let got = run(from, to, source, sink, &data);
            assert_same(&got, &sink.scatter(&source.gather(&data)), (from, source.name, to, sink.name));
        }
    }
}

fn tags_take_any_shape(side: &Side) {
    each_case(side, |from, to, source, sink, data| {
        let receive = side.peer.recv(1, sink.layout.over(side.zeros(to, EXTENT)));
        side.peer.send(1, source.layout.over(side.holding(from, data))).wait().unwrap();
        let (buffer, message) = receive.wait().unwrap();
        let is_one_copy = side.way.maps && from == Kind::CUDA && to == Kind::CUDA;
        assert!(!is_one_copy || message.protocol() == Protocol::ZeroCopy, "{message:?}");
        buffer.into_inner().bytes()
    });
}

fn active_messages_take_any_shape(side: &Side) {
    each_case(side, |from, to, source, sink, data| {
        let send = side.peer.send_am(1, b"pieces", source.layout.over(side.holding(from, data)));
        let receive = side.peer.recv_am(1).wait().unwrap().receive(sink.layout.over(side.zeros(to, EXTENT)));
        send.wait().unwrap();
        receive.wait().unwrap().0.into_inner().bytes()
    });
}

fn puts_and_gets_take_any_shape(side: &Side) {
    each_case(side, |from, to, source, sink, data| {
        let region = side.worker.register(side.zeros(to, EXTENT), Rights::READ_WRITE).unwrap();
        let key = side.swap_keys(region.key());
        side.peer.put(source.layout.over(side.holding(from, data)), &key, &sink.layout).wait().unwrap();
        let back =
            side.peer.get(source.layout.over(side.zeros(from, EXTENT)), &key, &sink.layout).wait().unwrap();
        assert_same(&back.into_inner().bytes(), &source.scatter(&source.gather(data)), (from, to, "get"));
        side.barrier();
        region.deregister().wait().unwrap().bytes()
    });
}

fn short_messages_and_reads_fill_the_first_pieces(side: &Side) {
    let (source, sink) = (Layout::pieces([4..6, 0..1]).unwrap(), Layout::pieces([6..7, 1..5]).unwrap());
    for kind in Kind::ALL {
        let send = side.peer.send(1, source.over(side.holding(kind, b"abcdefgh")));
        let (buffer, _) = side.peer.recv(1, sink.over(side.holding(kind, b"........"))).wait().unwrap();
        assert_eq!(buffer.into_inner().bytes(), b".fa...e.");
        let writes = [send.wait().unwrap(), source.over(side.holding(kind, b"ABCDEFGH"))]
            .map(|part| side.peer.write(part));
        let buffer = side.peer.read_exact(sink.over(side.holding(kind, b"........"))).wait().unwrap();
        assert_eq!(buffer.into_inner().bytes(), b".faEF.e.");
        assert_eq!(side.peer.read_exact(vec![0u8]).wait().unwrap(), b"A");
        writes.into_iter().for_each(|write| drop(write.wait().unwrap()));
    }
}

fn a_layout_that_does_not_fit_is_refused(side: &Side) {
    let layout = Layout::strided(0, 4, 2, 8).unwrap();
    let failure = side.peer.send(1, layout.over(side.zeros(Kind::CUDA, 11))).wait().err().unwrap();
    assert_eq!(failure.to_string(), "the layout reaches byte 12 of a buffer of 11 bytes");
    let region = side.worker.register(vec![0u8; 12], Rights::WRITE).unwrap();
    let put = side.peer.put(vec![0u8; 9], &side.swap_keys(region.key()), &layout);
    assert_error!(put.wait().unwrap_err().error(), Error::InvalidArgument { .. });
}
