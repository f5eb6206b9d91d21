//! Dead and stopped peers, bad bytes, driver errors and exhaustion: nothing hangs, and no wrong byte counts as success.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod cancelling;
mod closing;
mod common;
mod containers;
mod death;
mod exhaustion;
mod faults;
mod kills;
mod leaving;
mod limits;
mod refusals;
mod soak;
mod stopped;
mod stranger;
mod window;

fn main() {
    let families = [
        cancelling::tests(),
        closing::tests(),
        containers::tests(),
        death::tests(),
        exhaustion::tests(),
        faults::tests(),
        kills::tests(),
        leaving::tests(),
        limits::tests(),
        refusals::tests(),
        soak::tests(),
        stopped::tests(),
        stranger::tests(),
        window::tests(),
    ];
    gpulane_testkit::run(families.into_iter().flatten().collect::<Vec<_>>())
}
