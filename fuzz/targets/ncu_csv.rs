//! What ncu exports.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| drop(rangeshim_ctl::nvidia::ncu_csv::parse(text)));
