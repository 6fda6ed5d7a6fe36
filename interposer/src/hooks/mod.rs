//! The C functions that we stand in for. These modules only turn arguments into values, and pass them to `sources`.

mod api;
mod collectives;
mod communicators;
mod cupti;
mod dlsym;
mod driver;
mod linked;
mod plugin;
mod signals;
