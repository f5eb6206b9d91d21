//! What idle requests cost a completion queue.

use std::time::Instant;

use criterion::Criterion;
use gpulane::{CompletionQueue, Context};

use crate::{bench, connected, group, print_ratio};

pub fn run(criterion: &mut Criterion) {
    let (mut group, context) = (group(criterion, "completion_queue"), Context::host().unwrap());
    let [few, many] = [1, 100_000].map(|idle| {
        let (near, far) = connected(&context, &context);
        let mut queue = CompletionQueue::new(far.worker());
        (1..=idle).for_each(|tag| queue.push(far.recv(tag, ())));
        bench(&mut group, &format!("{idle}_idle"), |iterations| {
            let start = Instant::now();
            for _ in 0..iterations {
                queue.push(far.recv(0, ()));
                assert!(queue.test().is_none());
                near.send(0, ()).wait().unwrap();
                queue.wait().unwrap().unwrap();
            }
            start.elapsed()
        })
    });
    print_ratio("a message through a queue with 100,000 idle requests, to one with 1", many, few);
}
