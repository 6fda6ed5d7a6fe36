//! The `rangeshim` command. It embeds the `LD_PRELOAD` library, starts jobs with that preloaded, and reads the files
//! that the library writes in those jobs.
//!
//! The modules below are layers, lowest first, and each imports only those before it; `docs/architecture.md` describes
//! them. They are public for the binary, the fuzzers and the benchmarks, and are no stable interface.

pub mod base;

pub mod cli;

pub mod nvidia;

pub mod rundir;

pub mod views;

pub mod status;

pub mod launch;

pub mod commands;
