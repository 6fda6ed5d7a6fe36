//! Takes a range (the stretch of a rank's GPU work that is profiled or counted) through its life: decided on when a
//! selector matches, opened where its work is launched, and closed after its last launch. `state::range_slot` decides
//! each transition; this layer waits for the GPU, writes the rank's journal and calls the back end.

mod close;
mod counting;
mod idle_gpu;
mod launch;
mod open;

pub use self::close::{close_if_due, close_without_context, cut_short, end_app, replace_plan, report_early_end};
pub use self::counting::count_matches;
pub use self::idle_gpu::{await_idle_gpu, wait_limit};
pub use self::launch::{add_calls, around_batch, around_kernel, record_choice, record_kernels};
pub use self::open::{open_after, open_if_picked, pass_over};
