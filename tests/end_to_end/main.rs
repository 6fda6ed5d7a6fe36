//! Real processes under the real library, over the stand-ins. They prove rangeshim's logic, and
//! never how a GPU or a profiler behaves: `tests/gpu` does that.

mod bad_input;
mod commands;
mod harmless;
mod journals;
mod loader;
mod ncu;
mod outside;
mod ranges;
mod ranks;
mod signals;
mod support;
