//! Device maps, virtual devices, `gpulane serve` and `gpulane devices`.

mod calls;
mod copies;
mod errors;
mod maps;
mod serving;
mod support;
mod wire;

fn main() {
    let all =
        [maps::tests(), calls::tests(), errors::tests(), copies::tests(), serving::tests(), wire::tests()];
    let prepare = |test: gpulane_testkit::Test| {
        test.env("GPULANE_KEY", support::KEY).env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo")
    };
    gpulane_testkit::run(all.into_iter().flatten().map(prepare).collect::<Vec<_>>())
}
