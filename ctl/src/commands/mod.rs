//! One module for each command.

pub mod counters;
pub mod demo;
pub mod doctor;
pub mod list;
pub mod ncu;
pub mod nsys;
pub mod policy;
pub mod run;
