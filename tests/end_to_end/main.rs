//! Real processes under the real library, over the stand-ins. They prove rangeshim's logic, and
//! never how a GPU or a profiler behaves: `tests/gpu` does that.

mod bad_input;
mod commands;
mod compatibility;
mod contexts;
mod cost;
mod counters;
mod deadlocks;
mod doctor;
mod formats;
mod graphs;
mod harmless;
mod install;
mod journals;
mod kernels;
mod launchers;
mod list;
mod live;
mod loader;
mod mishaps;
mod ncu;
mod nodes;
mod nsys;
mod outside;
mod overlapping;
mod races;
mod ranges;
mod ranks;
mod several_gpus;
mod signals;
mod stalls;
mod stress;
mod support;
mod timing;
mod unwinding;
