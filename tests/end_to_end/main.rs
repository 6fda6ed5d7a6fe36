//! Real processes under the real library, over the stand-ins. They prove rangeshim's logic, and
//! never how a GPU or a profiler behaves: `tests/gpu` does that.

#![recursion_limit = "256"]

mod agreement;
mod bad_input;
mod causes;
mod clusters;
mod commands;
mod compatibility;
mod contexts;
mod cost;
mod counters;
mod damage;
mod deadlocks;
mod doctor;
mod each;
mod exchanges;
mod explain;
mod formats;
mod graphs;
mod groups;
mod harmless;
mod install;
mod journals;
mod kernels;
mod launchers;
mod list;
mod live;
mod lives;
mod loader;
mod mishaps;
mod ncu;
mod nodes;
mod nsys;
mod outside;
mod overlapping;
mod own_workers;
mod plugin;
mod races;
mod ranges;
mod ranks;
mod requests;
mod secrets;
mod seeded_hangs;
mod several_gpus;
mod shared_directory;
mod signals;
mod sites;
mod stalls;
mod steps;
mod stress;
mod support;
mod timing;
mod tracing;
mod unwinding;
mod worlds;
