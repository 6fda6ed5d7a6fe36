//! `librangeshim.so`: profiler ranges around chosen NCCL calls of a job that was not changed.
//!
//! [`loader`] gets calls to arrive here, [`hooks`] turn their C arguments into values, and the
//! modules beside them decide. `docs/architecture.md` follows one `ncclAllReduce` through all of
//! it, and lists the rules that comments cite by number.
//!
//! The library has no constructor: nothing happens until a hooked function is called.

mod app;
mod background;
mod calls;
mod capture;
mod claim;
mod comm;
mod copies;
mod counters;
mod driver;
mod forks;
mod graphs;
mod guard;
mod handles;
mod hooks;
mod identity;
mod launches;
mod lifecycle;
mod live;
mod loader;
mod log;
mod markers;
mod nccl;
mod nonblocking;
mod process;
mod quiet;
mod ranges;
mod rank;
mod schedule;
mod siblings;
mod store;
mod thread;
mod timing;
mod unmatched;
