//! Works out what a run's records say about its job.
//!
//! This crate is pure. The CLI reads the files and hands over values; this crate returns values, and the CLI puts them
//! into words. `tests/layers/purity.rs` fails if code here does I/O or makes a sentence.
//!
//! Everything starts from a [`job::Job`]. The modules below are layers, lowest first, and each uses only earlier ones.

#![forbid(unsafe_code)]

pub mod thresholds;

mod lateness;

pub mod job;

pub mod requests;

pub mod steps;

pub mod series;

pub mod hangs;

pub mod times;

pub mod counters;

pub mod report;
