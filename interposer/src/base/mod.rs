//! What every other layer of the library uses: logging, catching panics, thread-local state and waits with time limits.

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
