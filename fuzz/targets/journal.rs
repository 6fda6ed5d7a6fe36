//! A journal is large and mostly zeros, so the input is a list of damage to a real one: each piece is
//! 3 bytes that choose one of its words, and 8 to put there. Half of the choices are words that are in use.

#![no_main]

use std::sync::LazyLock;

use rangeshim_protocol::journal::{self, MAX_RANGES};
use rangeshim_protocol::silence;

/// A journal of each format, with the offsets of its words that are in use.
static SOUND: LazyLock<Vec<(Vec<u8>, Vec<usize>)>> = LazyLock::new(|| {
    let read = |file| {
        let bytes = std::fs::read(file).expect("a file");
        let in_use = (0..bytes.len()).step_by(8).filter(|at| bytes[*at..at + 8] != [0; 8]).collect();
        (bytes, in_use)
    };
    std::env::var("SOUND_JOURNALS").expect("ci/fuzz sets SOUND_JOURNALS").split(':').map(read).collect()
});

libfuzzer_sys::fuzz_target!(|damage: &[u8]| {
    let (sound, in_use) = &SOUND[damage.len() % SOUND.len()];
    let mut bytes = sound.clone();
    for piece in damage.chunks_exact(11) {
        let choice = u32::from_le_bytes([piece[0], piece[1], piece[2], 0]) as usize;
        let at =
            if choice.is_multiple_of(2) { in_use[choice / 2 % in_use.len()] } else { choice / 2 * 8 % bytes.len() };
        bytes[at..at + 8].copy_from_slice(&piece[3..]);
    }
    let Ok(snapshot) = journal::decode(&bytes[..]) else { return };
    assert!(snapshot.ranges.len() <= MAX_RANGES);
    snapshot.ranges.iter().for_each(|range| _ = range.label(snapshot.identity.rank));
    silence::explain(&snapshot);
});
