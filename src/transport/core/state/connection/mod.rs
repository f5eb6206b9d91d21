//! One connection, and its parts.

mod attachments;
mod backlog;
mod conn;
mod cross_memory;
mod departure;
mod exporter;
mod gpu_pairs;
mod importer;
mod layouts;
mod link;
mod offers;
mod pins;
mod pipeline;
mod stalled_sends;
mod test_copy;
mod want_list;

pub use attachments::{Attachment, MappedRegion};
pub use conn::{Conn, Origin};
pub use departure::Pair;
pub use exporter::device_of;
pub use layouts::Layouts;
pub use pins::{MAX_PINS, PinNews};
pub use pipeline::{Chunk, DEPTH, LARGEST_BULK, Part, Way};
pub use stalled_sends::MAX_WANTS;
pub use test_copy::{Subject, TestCopy, TestResult};
