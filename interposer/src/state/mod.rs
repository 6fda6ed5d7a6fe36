//! What the library knows of the job: the process, its ranks, their communicators, and each rank's progress through the
//! policy (what the user has asked to measure). Nothing here waits for the GPU or starts a profiler.
//!
//! The modules `process`, `rank`, `comm` and `backend` import each other, because their objects point both ways. A hook
//! starts from a communicator's handle and follows the pointers up; the background thread starts at the top and goes
//! down:
//!
//! ```text
//! Process ◄──► Rank ◄── Comm        The process also holds communicators: in `choices`, `graphs` and `pending_comms`.
//!               ├──► back ends      Their methods are given the rank that owns them.
//!               └──► Plan           A plan only names its back ends, and knows nothing of ranks.
//! ```

pub mod agreed_start;
pub mod backend;
pub mod choices;
pub mod comm;
pub mod common_start;
pub mod cursor;
pub mod deferred_calls;
pub mod event;
pub mod graphs;
pub mod identity;
pub mod implied_comms;
pub mod kernel_names;
pub mod launchers;
pub mod matching;
pub mod milestones;
pub mod nccl_copies;
pub mod pending_comms;
pub mod plan;
pub mod process;
pub mod range_slot;
pub mod rank;
pub mod refusal;
pub mod retired;
pub mod shared_queue;
pub mod streams;
