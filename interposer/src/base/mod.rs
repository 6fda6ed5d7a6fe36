//! What every other layer uses: logging, fault containment, thread-local state and bounded waits.

pub mod clock;
pub mod environment;
pub mod forks;
pub mod guard;
pub mod hash;
pub mod log;
pub mod memory;
pub mod profilers;
pub mod signals;
pub mod switches;
pub mod thread;
pub mod wait;
