//! What the library knows of the job: the process, its ranks, their communicators and their progress through
//! the policy. Nothing here waits for the GPU or starts a profiler.

pub mod agreed_start;
pub mod backend;
pub mod choices;
pub mod comm;
pub mod common_start;
pub mod cursor;
pub mod event;
pub mod graphs;
pub mod identity;
pub mod kernel_names;
pub mod matching;
pub mod nccl_copies;
pub mod pending_comms;
pub mod plan;
pub mod process;
pub mod range_slot;
pub mod rank;
pub mod refusal;
pub mod retired;
pub mod site_budget;
pub mod streams;
