//! Whatever text is accepted, its canonical form must mean the same: that is what ranks are given.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use rangeshim_protocol::{KernelName, Metrics, Ranks, Selection, duration};

fn reads_back<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value = text.parse::<T>().ok()?;
    assert_eq!(value.to_string().parse::<T>().expect("the canonical form"), value);
    Some(value)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(selection) = reads_back::<Selection>(text) {
        let kernel = KernelName::new("_ZN4vllm12cross_reduceIfLi8EEEvPT_");
        selection.selectors().iter().for_each(|selector| _ = selector.matches_kernel(&kernel));
    }
    reads_back::<Ranks>(text);
    reads_back::<Metrics>(text);
    _ = duration::parse(text);
});
