//! What ncu exports. The reader is part of a binary, so its two files are compiled in here.

#![no_main]

#[path = "../../ctl/src/nvidia/ncu_numbers.rs"]
mod ncu_numbers;
#[allow(dead_code, reason = "only the parser is fuzzed")]
#[path = "../../ctl/src/nvidia/ncu_csv.rs"]
mod results;

libfuzzer_sys::fuzz_target!(|text: &str| drop(results::parse(text)));
