//! Made-up jobs for the tests of hang verdicts. The analysis plays them in memory, and the end-to-end tests run a
//! sample of the same jobs as processes.

mod faults;
mod programs;
mod random;
mod training;

pub use self::faults::{FAULTS, Fault, PlantedFault};
pub use self::programs::{MadeUpJob, NEVER, Outcome, PlannedCall, PlannedLaunch};
pub use self::random::Random;
pub use self::training::{Numbering, Shape, training};
