//! A journal of either format, with the input as a list of [`damage`] to it.

#![no_main]

mod damage;

use std::sync::LazyLock;

use rangeshim_protocol::journal::{self, MAX_RANGES};
use rangeshim_protocol::silence;

use self::damage::Sound;

static SOUND: LazyLock<Vec<Sound>> = LazyLock::new(|| {
    std::env::var("SOUND_JOURNALS").expect("ci/fuzz sets SOUND_JOURNALS").split(':').map(Sound::read).collect()
});

libfuzzer_sys::fuzz_target!(|damage: &[u8]| {
    let Ok(snapshot) = journal::decode(&SOUND[damage.len() % SOUND.len()].with(damage)[..]) else { return };
    assert!(snapshot.ranges.len() <= MAX_RANGES);
    snapshot.ranges.iter().for_each(|range| _ = range.label(snapshot.identity.rank));
    silence::explain(&snapshot);
});
