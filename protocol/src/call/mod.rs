//! Describes an NCCL call as far as selectors and reports need: its operation, type, size, kernel, and place in the
//! code and in the model.

mod choice;
mod dtype;
mod exchange;
mod families;
mod kernel;
mod key;
mod layer;
mod op;
pub(crate) mod pasted;
mod provider;
mod purpose;
mod record;
mod site;
mod table;

pub use self::choice::Choice;
pub use self::dtype::Dtype;
pub use self::exchange::Exchange;
pub use self::families::{Computing, Family, KernelArguments, LaunchFacts};
pub use self::kernel::KernelName;
pub use self::key::{Numbering, OperationKey};
pub use self::layer::{Layer, LayerGlob, LayerNames};
pub use self::op::{Op, Reduction};
pub use self::provider::Provider;
pub(crate) use self::purpose::spellings_of_group;
pub use self::purpose::{group_with_purpose, purpose_of_group};
pub use self::record::Call;
pub use self::site::{Frame, Owner, Site};
