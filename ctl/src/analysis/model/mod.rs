//! One model of a job, built from its journals by pure code: its worlds and groups, and what joins the calls of its ranks.
//! What one rank's calls show by themselves is in [`rangeshim_protocol::timeline`]. No command matches calls by itself.

pub mod agreement;
pub mod groups;
pub mod links;
pub mod replay;
pub mod worlds;
