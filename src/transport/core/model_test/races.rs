//! Orders of events that the model does not produce, and that real threads meet too rarely for a test.

use super::super::{Collected, OpBuffer, Origin};
use super::node::Node;
use crate::Context;
use crate::memory::RecvBuffer;
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::Channel;

#[test]
fn a_stream_is_kept_if_its_writer_closes_while_its_reader_connects() {
    let context = Context::builder().host().unwrap();
    let (mut writer, mut reader) = (Node::new(&context, 1), Node::new(&context, 2));
    let (wire, [ours, theirs]) = Node::wire([&writer, &reader], Carrier::Socket, usize::MAX);
    let early = writer.join(ours, reader.address.clone(), Carrier::Socket, 0, Origin::Dialled);
    reader.join(theirs, writer.address.clone(), Carrier::Socket, 0, Origin::Incoming);
    assert!(writer.call(|state| state.send_at_once(early, Channel::Stream, 0, &[], Some(&[7]))));
    writer.call(|state| state.post_close(early)).unwrap();

    // `connect` releases the lock between taking its pair index and adding its connection.
    let pair_index = reader.call(|state| state.next_pair_index(writer.address.worker()));
    for _ in 0..10 {
        (0..2).for_each(|side| _ = wire.carry(side, usize::MAX));
        _ = writer.visit() | reader.visit();
    }
    assert_eq!(reader.state.conns.iter().count(), 0, "the close has arrived");
    let (_wire, [ours, _theirs]) = Node::wire([&reader, &writer], Carrier::Socket, usize::MAX);
    let late = reader.join(ours, writer.address.clone(), Carrier::Socket, pair_index, Origin::Dialled);

    let mut bytes = vec![0u8; 4];
    // SAFETY: the vector is read only once the op has been collected, and no round of progress follows.
    let sink = unsafe { OpBuffer::new(bytes.sink().unwrap()) };
    let read = reader.call(|state| state.post_read(late, sink, false));
    reader.visit();
    let Some(Collected::Done(outcome)) = reader.state.collect(read) else {
        panic!("the read has not succeeded")
    };
    assert_eq!(bytes[..outcome.len], [7]);
}
