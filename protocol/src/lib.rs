//! The types and file formats that rangeshim's preloaded library and its command share.
//!
//! Data flows one way: command-line flags and environment variables become a [`Policy`], which says what to profile.
//! The library's hooks read the policy and write a [`journal`] of what each rank did, and commands read the journal.
//! Nothing here touches CUDA.

#![forbid(unsafe_code)]

// The top modules are layers: each may use only the modules that are declared before it.

pub mod fast_path;

mod text;

pub mod vars;

pub mod toolkit;

mod call;

mod policy;

mod run;

pub use call::{Call, Choice, Dtype, Exchange, Frame, KernelName, Numbering, Op, OperationKey, Owner, Reduction, Site};
pub use call::{Computing, Family, KernelArguments, LaunchFacts, Provider};
pub use call::{Layer, LayerGlob, LayerNames, group_with_purpose, purpose_of_group};
pub use policy::{CommKernels, ModeVariables, WatchTime, file as policy_file, metrics};
pub use policy::{Marker, Metrics, Mode, Overrides, Policy, Ranks, Selection, Selector, StepCount, Switch, Target};
pub use run::{files, hosts, journal, life, note, pace, process, reading, request, silence, times, trace};
pub use text::spelling::InputError;
pub use text::{duration, size, spelling};
