//! `librangeshim.so`: profiler ranges around chosen NCCL calls of a job that was not changed.
//!
//! [`loader`] gets calls to arrive here, [`hooks`] turn their C arguments into values, and the
//! modules beside them decide. `docs/architecture.md` follows one `ncclAllReduce` through all of
//! it, and lists the rules that comments cite by number.
//!
//! The library has no constructor: nothing happens until a hooked function is called.

mod backends;
mod base;
mod control;
mod cuda;
mod files;
mod hooks;
mod loader;
mod ranges;
mod sources;
mod state;
mod sync;
