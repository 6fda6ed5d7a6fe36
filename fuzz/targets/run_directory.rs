//! Everything that reads a run directory. The input's first byte chooses a file of the directories in `SOUND_RUNS`, and
//! the rest is a list of [`damage`] to it.

#![no_main]

mod damage;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use rangeshim_analysis::job::Rank;
use rangeshim_analysis::series::listing::Listing;
use rangeshim_ctl::rundir::lives::Lives;
use rangeshim_ctl::rundir::{self, KeptCalls, LoadedJob, RunResults, TimesWanted};
use rangeshim_ctl::status::{self, Inspection, ReadStacks};
use rangeshim_ctl::views::words::Names;
use rangeshim_ctl::views::{csv, html, json, text};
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
    if let Ok(results) = RunResults::load(run, TimesWanted::Yes) {
        html::page(&results, None).expect("any report has a page");
        text::report(&results);
        json::ReportJson::of(&results);
        csv::report(&results);
    }
    let lives = Lives::at_a_glance(&[]);
    if let Ok(inspection) = Inspection::of(run, &[], &lives, ReadStacks::AtAHang) {
        text::status(&status::saved_in(run).unwrap_or(inspection.status));
    }
    let Ok(LoadedJob { job, .. }) = rundir::load_job(run, KeptCalls::None, &lives) else { return };
    let history_of = |rank: &Rank| {
        let mut history = History::default();
        history.extend(journal::read(&rank.file).ok()?);
        Some(history)
    };
    let histories = Vec::from_iter(job.ranks().iter().filter_map(|rank| Some((rank, history_of(rank)?))));
    let readable = Vec::from_iter(histories.iter().map(|(rank, history)| (*rank, history)));
    let listing = Listing::new(&job, &readable).with_kernels(&job);
    text::listing(&listing, Names::of(&job));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, damage)) = input.split_first() else { return };
    let (run, file, sound) = &FILES[usize::from(*choice) % FILES.len()];
    fs::write(file, sound.with(damage)).expect("a writable file");
    read(Path::new(run));
    fs::write(file, sound.with(&[])).expect("a writable file");
});
