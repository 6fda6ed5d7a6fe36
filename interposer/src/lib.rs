//! `librangeshim.so`: an `LD_PRELOAD` library that puts profiler ranges around selected NCCL calls of an unmodified
//! job.
//!
//! The modules below are layers, lowest first, and each imports only those before it. `docs/architecture.md`
//! describes them, follows one `ncclAllReduce` through them, and lists the rules that comments cite by number.
//!
//! Loading the library only looks up three of libc's signal functions. Nothing else happens until a hooked function is
//! called.

mod base;

mod loader;

mod files;

mod cuda;

mod pieces;

mod sites;

mod torch;

mod state;

mod sync;

mod backends;

mod ranges;

mod control;

mod sources;

mod hooks;
