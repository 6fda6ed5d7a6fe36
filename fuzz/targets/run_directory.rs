//! Everything that reads a run directory. The input's first byte chooses a file of the directories in `SOUND_RUNS`, and
//! the rest is a list of [`damage`] to it.

#![no_main]

mod damage;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rangeshim_ctl::analysis::listing::Listing;
use rangeshim_ctl::analysis::status::Status;
use rangeshim_ctl::analysis::status::lives::Lives;
use rangeshim_ctl::report::{Report, html};
use rangeshim_protocol::journal;
use rangeshim_timeline::history::History;

use self::damage::Sound;

/// Each file's run, its path, and what it holds.
static FILES: LazyLock<Vec<(String, String, Sound)>> = LazyLock::new(|| {
    let runs = std::env::var("SOUND_RUNS").expect("ci/fuzz sets SOUND_RUNS");
    let file = |name: &str| {
        let (run, path) = (name.split('/').next().expect("a run"), format!("{runs}/{name}"));
        (format!("{runs}/{run}"), path.clone(), Sound::read(&path))
    };
    fs::read_to_string(format!("{runs}/files")).expect("ci/fuzz lists the files").lines().map(file).collect()
});

fn read(run: &Path) {
    if let Ok(report) = Report::load(run) {
        html::page(&report, None).expect("any report has a page");
    }
    if let Ok(status) = Status::load(run, &[], &Lives::at_a_glance()) {
        _ = Status::saved_in(run).unwrap_or(status).to_string();
    }
    let history = |file: &PathBuf| {
        let mut history = History::default();
        history.extend(journal::read(file).ok()?);
        Some(history)
    };
    Listing::new(&Vec::from_iter(journal::files_in(run).expect("a folder").iter().filter_map(history)), true);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, damage)) = input.split_first() else { return };
    let (run, file, sound) = &FILES[usize::from(*choice) % FILES.len()];
    fs::write(file, sound.with(damage)).expect("a writable file");
    read(Path::new(run));
    fs::write(file, sound.with(&[])).expect("a writable file");
});
