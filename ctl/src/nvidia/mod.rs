//! Finds NVIDIA's driver, libraries and profilers on this machine, and reads what ncu prints.

pub mod cupti;
pub mod machine;
pub mod ncu;
pub mod ncu_advice;
pub mod ncu_csv;
pub mod ncu_numbers;
pub mod nsys;
pub mod nvml;
pub mod programs;
