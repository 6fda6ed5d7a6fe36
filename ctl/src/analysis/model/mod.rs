//! One model of a job, built from its journals by pure code: its worlds and groups, and what joins the calls of its ranks.
//! What one rank's calls show by themselves is in [`rangeshim_protocol::timeline`]. No command matches calls by itself.

#[path = "../../../../analysis/src/steps/agreement.rs"]
pub mod agreement;
#[path = "../../../../analysis/src/job/groups.rs"]
pub mod groups;
pub mod links;
#[path = "../../../../analysis/src/hangs/replay.rs"]
pub mod replay;
#[path = "../../../../analysis/src/job/worlds.rs"]
pub mod worlds;
