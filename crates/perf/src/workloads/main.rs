//! Times programs as users write them, between two processes on GPU 0, and prints JSON for scripts/compare-peers.
//!
//! Each argument names a workload, which gives one or more figures in microseconds.

mod growth;
mod pair;
mod programs;
mod threads;

use anyhow::Result;

use self::pair::Pair;

/// What a workload has measured. Only the leader's figures count.
type Figures = Vec<(&'static str, f64)>;
type Workload = fn(&Pair) -> Result<Figures>;

const WORKLOADS: [(&str, Workload); 12] = [
    ("buffers", programs::new_buffers),
    ("weights", programs::weights),
    ("pages", programs::pages),
    ("one-source", programs::one_source),
    ("threads", threads::gpu_puts),
    ("host-threads", threads::host_puts),
    ("scopes", growth::scopes),
    ("matching", growth::matching),
    ("endpoints", growth::endpoints),
    ("allocations", growth::allocations),
    ("cancels", growth::cancels),
    ("regions", growth::regions),
];

fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let find =
        |name: &String| WORKLOADS.iter().find(|(known, _)| known == name).map(|&(_, workload)| workload);
    let Some(workloads) = names.iter().map(find).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
    else {
        let known = WORKLOADS.map(|(name, _)| name).join(", ");
        eprintln!("gpulane-workloads takes some of {known}, and was given {names:?}");
        std::process::exit(2)
    };
    let (pair, mut figures) = (Pair::start(&names)?, serde_json::Map::new());
    for workload in workloads {
        figures.extend(workload(&pair)?.into_iter().map(|(name, micros)| (name.into(), micros.into())));
        pair.meet()?;
    }
    if pair.leads {
        println!("{}", serde_json::Value::from(figures));
    }
    pair.end()
}
