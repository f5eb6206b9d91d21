//! What `gpulane run` and the preload library share: how GPUs are renumbered, and the variables
//! through which one instructs the other.

mod inventory;
mod probe;
mod renumber;
mod settings;
mod size;
// The library owns the parser, so that its package is complete. Depending on the library instead
// would load all of it into every process of a site that preloads for everyone.
#[path = "../../../src/devices/spec.rs"]
pub mod spec;

pub use inventory::{Inventory, MIG_RULE};
pub use probe::Driver;
pub use renumber::{Gpu, real_number, take_map};
pub use settings::Settings;
pub use size::{Letter, parse_size};

/// What to set in an environment.
pub type Variables = Vec<(&'static str, String)>;
