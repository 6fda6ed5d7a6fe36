//! A policy file as it is, and again with a checksum that lets the fuzzer past the header.

#![no_main]

use rangeshim_protocol::policy_file::{decode, encode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = decode(bytes);
    let Some((header, body)) = bytes.split_at_checked(20) else { return };
    let words = [body.len() as u32, crc32fast::hash(body)].map(u32::to_le_bytes);
    let Ok(policy) = decode(&[&header[..12], words.as_flattened(), body].concat()) else { return };
    if let Ok(again) = encode(&policy) {
        assert_eq!(decode(&again).expect("what was just written"), policy);
    }
});
