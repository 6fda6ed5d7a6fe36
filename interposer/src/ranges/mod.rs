//! Takes a range through its life: picked at a match, opened where its work is launched, and closed after its last
//! launch. `state::range_slot` decides each step; this layer does the waiting, the journal and the back end's part.

mod close;
mod counting;
mod idle_gpu;
mod launch;
mod open;

pub use self::close::{close_if_due, close_without_context, cut_short, end_app, replace_plan, report_early_end};
pub use self::counting::count_matches;
pub use self::idle_gpu::wait_limit;
pub use self::launch::{add_calls, around_batch, around_kernel, record_choice, record_kernels};
pub use self::open::{open_if_picked, pass_over};
