//! Describes an NCCL call as far as selectors and reports need: its operation, type, size, kernel and place in the
//! code.

mod choice;
mod dtype;
mod exchange;
mod families;
mod kernel;
mod key;
mod op;
pub(crate) mod pasted;
mod provider;
mod record;
mod site;
mod table;

pub use self::choice::Choice;
pub use self::dtype::Dtype;
pub use self::exchange::Exchange;
pub use self::families::{Computing, Family, KernelArguments, LaunchFacts};
pub use self::kernel::KernelName;
pub use self::key::{Numbering, OperationKey};
pub use self::op::{Op, Reduction};
pub use self::provider::Provider;
pub use self::record::Call;
pub use self::site::{Frame, Owner, Site};
