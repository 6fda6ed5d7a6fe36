//! What ncu exports. The reader is part of a binary, so its two files are compiled in here.

#![no_main]

#[path = "../../ctl/src/ncu/numbers.rs"]
mod numbers;
#[allow(dead_code, reason = "only the parser is fuzzed")]
#[path = "../../ctl/src/ncu/results.rs"]
mod results;

libfuzzer_sys::fuzz_target!(|text: &str| drop(results::parse(text)));
