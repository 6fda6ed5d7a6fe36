//! Chooses the CUPTI that we use in a job: one that the job has loaded or installed, or else a CUDA toolkit's. Also
//! keeps tracing and counter collection from running at once, because a trace ends by detaching CUPTI, which would
//! destroy a counter collection that is under way.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rangeshim_cupti::{Cupti, Error, SearchPath};

use crate::base::forks;
use crate::loader::scope;

/// Loads CUPTI from the path `given`, if there is one. Otherwise it tries the copies that the job has loaded, then
/// those in the job's Python wheels, and then those of the CUDA toolkits in `search`.
pub fn load(given: Option<&Path>, search: &SearchPath) -> Result<&'static Cupti, Error> {
    let loaded = scope::loaded_paths();
    let is_cupti =
        |path: &&PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libcupti"));
    // NVIDIA's wheels install their libraries under `site-packages/nvidia/`.
    let site_packages =
        loaded.iter().filter_map(|path| path.ancestors().find(|folder| folder.ends_with("nvidia"))?.parent());
    let installed = site_packages.collect::<BTreeSet<_>>().into_iter().flat_map(rangeshim_cupti::in_wheels);
    // `once_with` makes the search of CUDA toolkits for CUPTI lazy: it runs only if no copy that the job has loaded or
    // installed is usable.
    let in_toolkits = std::iter::once_with(|| search.copies()).flatten();
    let usual = loaded.iter().filter(is_cupti).cloned().chain(installed).chain(in_toolkits);
    let found = forks::without_forks(|| Cupti::find(given, usual));
    // A copy of CUPTI that failed to load must leave no message in `dlerror` for the job to find.
    // SAFETY: `dlerror` has no preconditions, and its result is not used.
    unsafe { libc::dlerror() };
    found
}

/// How many ranks hold a [`CountingLease`], or the value `TRACING` while a [`TracingLease`] exists.
static LEASES: AtomicUsize = AtomicUsize::new(0);
const TRACING: usize = usize::MAX;

/// The exclusive right to have CUPTI attached for a trace. While this value lives, nothing else of ours uses CUPTI.
pub struct TracingLease(());

impl TracingLease {
    pub fn take() -> Option<TracingLease> {
        LEASES.compare_exchange(0, TRACING, SeqCst, SeqCst).ok().map(|_| TracingLease(()))
    }
}

impl Drop for TracingLease {
    fn drop(&mut self) {
        LEASES.store(0, SeqCst);
    }
}

/// The right to collect GPU counters through CUPTI. Several ranks of the process can each hold one at once, but none
/// can while a [`TracingLease`] exists.
pub struct CountingLease(());

impl CountingLease {
    pub fn take() -> Option<CountingLease> {
        let one_more = |leases: usize| (leases != TRACING).then(|| leases + 1);
        LEASES.fetch_update(SeqCst, SeqCst, one_more).ok().map(|_| CountingLease(()))
    }
}

impl Drop for CountingLease {
    fn drop(&mut self) {
        LEASES.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_and_a_trace_never_have_cupti_at_once() {
        let counting = [CountingLease::take().unwrap(), CountingLease::take().unwrap()];
        assert!(TracingLease::take().is_none());
        drop(counting);
        let tracing = TracingLease::take().unwrap();
        assert!(CountingLease::take().is_none() && TracingLease::take().is_none());
        drop(tracing);
        assert!(CountingLease::take().is_some());
    }
}
