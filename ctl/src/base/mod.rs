//! What every other layer uses: output, the embedded files, the process tree, Python stacks and the launcher's variables.

pub mod awake;
pub mod embedded;
pub mod launcher;
pub mod output;
pub mod process_tree;
pub mod python_stacks;
pub mod secrets;
pub mod shell;
pub mod throttle;
