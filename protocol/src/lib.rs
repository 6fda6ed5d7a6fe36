//! What rangeshim's library and its command line both speak.
//!
//! Data flows one way: flags and variables become a [`Policy`], the hooks read the policy and
//! write a [`journal`], and commands read the journal. Nothing here touches CUDA.

#![forbid(unsafe_code)]

mod call;
mod choice;
mod dtype;
pub mod duration;
pub mod enqueued;
mod exchange;
pub mod files;
pub mod journal;
mod kernel;
pub mod metrics;
mod op;
pub mod pace;
mod policy;
pub mod policy_file;
mod ranks;
pub mod reading;
mod selector;
pub mod silence;
mod site;
pub mod size;
pub mod speed;
pub mod spelling;
mod table;
pub mod timeline;
pub mod times;
pub mod toolkit;
pub mod trace;
pub mod vars;

pub use call::Call;
pub use choice::Choice;
pub use dtype::Dtype;
pub use exchange::Exchange;
pub use kernel::KernelName;
pub use metrics::Metrics;
pub use op::{Op, Reduction};
pub use policy::{Marker, Mode, Overrides, Policy, Steps, Switch};
pub use ranks::Ranks;
pub use selector::{Selection, Selector, Target};
pub use site::{Frame, Site};
pub use spelling::InputError;
