//! A journal is large and mostly zeros, so the input is a list of damage to a real one: each piece is
//! 3 bytes that choose one of its words, and 8 to put there. Half of the choices are words that are in use.

#![no_main]

use std::sync::LazyLock;

use rangeshim_protocol::journal::{self, Journal, MAX_RANGES};
use rangeshim_protocol::silence;

static SOUND: LazyLock<(Vec<u8>, Vec<usize>)> = LazyLock::new(|| {
    let bytes = std::fs::read(std::env::var("SOUND_JOURNAL").expect("ci/fuzz sets SOUND_JOURNAL")).expect("a file");
    let in_use = (0..bytes.len()).step_by(8).filter(|at| bytes[*at..at + 8] != [0; 8]).collect();
    (bytes, in_use)
});

libfuzzer_sys::fuzz_target!(|damage: &[u8]| {
    let (mut bytes, in_use) = (SOUND.0.clone(), &SOUND.1);
    for piece in damage.chunks_exact(11) {
        let choice = u32::from_le_bytes([piece[0], piece[1], piece[2], 0]) as usize;
        let at =
            if choice.is_multiple_of(2) { in_use[choice / 2 % in_use.len()] } else { choice / 2 * 8 % Journal::BYTES };
        bytes[at..at + 8].copy_from_slice(&piece[3..]);
    }
    let Ok(snapshot) = journal::decode(&bytes[..]) else { return };
    assert!(snapshot.ranges.len() <= MAX_RANGES);
    snapshot.ranges.iter().for_each(|range| _ = range.label(snapshot.identity.rank));
    silence::explain(&snapshot);
});
