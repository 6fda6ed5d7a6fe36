//! The windows and traces that `explain` leaves in a run directory.

use std::path::{Path, PathBuf};

use rangeshim_protocol::trace::{self, Window};

use super::files_in;

pub fn folder(run: &Path) -> PathBuf {
    run.join(trace::FOLDER)
}

/// The window that is open, or was last.
pub fn current_window(run: &Path) -> Option<Window> {
    trace::read(&folder(run).join(trace::CURRENT)).ok()
}

/// The latest request's windows, with the one that shows the step best first, and a sentence for each that cannot be read.
///
/// Where none waited until the step was sure, that is the one with the longest pattern: loading a model, a micro-batch
/// and an evaluation are all shorter than a training step.
pub fn windows(run: &Path) -> (Vec<Window>, Vec<String>) {
    let (mut windows, mut faults) = (Vec::new(), Vec::new());
    for file in files_in(&folder(run), trace::WINDOW) {
        match trace::read::<Window>(&file) {
            Ok(window) if window.format <= trace::FORMAT => windows.push(window),
            Ok(_) => faults
                .push(format!("{} has a newer format than this rangeshim reads; upgrade rangeshim", file.display())),
            Err(error) => faults.push(format!("{} cannot be read: {error}", file.display())),
        }
    }
    let merit = |window: &Window| {
        let (is_whole, calls) = (
            window.steps.len() > window.wanted as usize,
            window.steps.first().map(|it| it.end.saturating_sub(it.start)),
        );
        (window.request, is_whole && window.is_settled, is_whole, window.leader, calls, window.number)
    };
    windows.sort_by_key(|window| std::cmp::Reverse(merit(window)));
    let request = windows.first().map(|best| best.request);
    windows.retain(|window| Some(window.request) == request);
    (windows, faults)
}

/// What the name of one of a rank's files says of its process: the host and the pid.
pub fn process_of(file: &Path) -> Option<(&str, u32)> {
    let mut parts = file.file_stem()?.to_str()?.rsplitn(4, '-').skip(2);
    let pid = parts.next()?.parse().ok()?;
    Some((parts.next()?, pid))
}
