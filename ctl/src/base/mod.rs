//! Helpers for the rest of this crate: printing, the files embedded in the binary, the job's process tree, Python
//! stacks, and the environment variables of `srun` and `mpirun`.

pub mod awake;
pub mod embedded;
pub mod launcher;
pub mod main_thread;
pub mod output;
pub mod process_tree;
pub mod python_frames;
pub mod python_stacks;
pub mod secrets;
pub mod shell;
pub mod throttle;
