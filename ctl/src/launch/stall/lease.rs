//! Each `rangeshim` process of a job has a stall guard, which watches for a stall. This module chooses one guard to
//! read the ranks' journal files. If every guard read every journal, the reads would grow with the square of the job's
//! size.
//!
//! The chosen guard holds a *lease*, which it renews by rewriting a small file with its name and a counter: its
//! *claim*. The others read only that file, and one of them takes over when it is gone or has stopped changing. Two
//! guards may hold the lease for a moment, which only costs some extra reads.
//!
//! ```text
//! second   the file   guard A                 guard B, with a patience of 3 s
//! 0        A, 1       creates it: holds       reads A's claim
//! 1        A, 2       renews it               reads a new claim
//! 2 to 4   A, 2       is frozen               reads the same claim
//! 5        B, 6                               has waited over 3 s, and writes its own claim
//! 6        B, 7                               finds its own claim still there: holds
//! ```

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::awake::AwakeInstant;
use crate::rundir;

/// The content of the lease file. It says which of a job's `rangeshim` processes reads the ranks' journal files to
/// watch for a stall, on behalf of them all.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Claim {
    /// The name of the stall guard (one `rangeshim` process's watcher for stalls) that wrote the lease file.
    holder: String,
    /// A counter that grows each time the holder rewrites the lease file, to show that it is alive. A time stamp would
    /// not do, because the clocks and file times of different nodes cannot be compared.
    renewals: u64,
}

/// One `rangeshim` process's view of the lease. The process that holds the lease reads the ranks' journal files, and
/// watches for a stall on behalf of all the job's `rangeshim` processes.
pub struct Lease {
    file: PathBuf,
    own: Claim,
    is_held: bool,
    /// The latest content of the lease file that another process had written: that process's name and its renewal
    /// counter.
    seen: Option<Claim>,
    /// When this process last saw the content of the lease file change, or else first failed to read the file.
    unchanged_since: Option<AwakeInstant>,
    /// How long another holder may leave the lease file unchanged before this process takes the lease over. This time
    /// doubles, for good, whenever the lease passes to another process.
    patience: Duration,
}

impl Lease {
    /// Makes one process's view of the lease that is kept in `file`, without taking the lease yet. `name` must be
    /// unique among all that compete for the lease.
    pub fn new(file: PathBuf, name: String, patience: Duration) -> Lease {
        let own = Claim { holder: name, renewals: 0 };
        Lease { file, own, is_held: false, seen: None, unchanged_since: None, patience }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Renews the lease if this process holds it, tries to take it if it is free or abandoned, and sets `is_held` to
    /// the outcome. The holder is the one `rangeshim` process that watches all the job's ranks for a stall. A process
    /// that cannot write the lease file acts as the holder, so that some process always watches.
    pub fn renew(&mut self, now: AwakeInstant) {
        // The lease holder rewrites the lease file with a higher count each time, by which the job's other `rangeshim`
        // processes see that it is alive.
        self.own.renewals += 1;
        self.is_held = match rundir::read_json_afresh::<Claim>(&self.file) {
            // No process holds the lease, so we try to take it by creating its file. Of several that try at once, only
            // one succeeds. After an I/O error we act as the holder, so that some process watches the job for a stall.
            Ok(None) => rundir::create_json(&self.file, &self.own).unwrap_or(true),
            Ok(Some(claim)) if claim.holder != self.own.holder => {
                // The lease file names another `rangeshim` process as the holder. If that process has stopped renewing
                // the lease, we try to take it over.
                self.note_others_claim(claim, now);
                self.take_over_if_abandoned(now)
            }
            // On NFS, reading the lease file can fail while its holder is replacing it. So a failed read does not mean
            // that the lease is free: we take over only after the usual wait without a renewal.
            Err(_) if !self.is_held => self.take_over_if_abandoned(now),
            _ => {
                // We still hold the lease, and renew it: its file has our name, or could not be read while we held it.
                _ = rundir::write_json(&self.file, &self.own);
                true
            }
        };
    }

    /// Records `claim`, the content that another process has written in the lease file, and when that content last
    /// changed. The file names the one process that watches the job for a stall, and we take over from that process if
    /// it leaves the file unchanged for longer than `patience`.
    fn note_others_claim(&mut self, claim: Claim, now: AwakeInstant) {
        if self.seen.as_ref() == Some(&claim) {
            return;
        }
        let has_changed_hands = match &self.seen {
            Some(seen) => seen.holder != claim.holder,
            // This is the first time that the lease file names another process as the holder. That is a change of
            // holder only if we held the lease until now.
            None => self.is_held,
        };
        // Each time that the lease passes to another process, double how long we wait for a renewal before we take it
        // over. In a large job, the holder can be late just because reading all ranks' journal files is slow. Every
        // successor would be as slow, so with a fixed wait the lease would change hands for ever.
        if has_changed_hands {
            self.patience = self.patience.saturating_mul(2);
        }
        self.seen = Some(claim);
        self.unchanged_since = Some(now);
    }

    /// Writes our own name in the lease file if the holder has not renewed the lease for too long. Returns whether this
    /// process must act as the holder at once, which is so only if the write has failed. Otherwise it learns from its
    /// next read of the file whether it has won, because several processes may write at the same time.
    fn take_over_if_abandoned(&mut self, now: AwakeInstant) -> bool {
        let unchanged_since = *self.unchanged_since.get_or_insert(now);
        let is_abandoned = now - unchanged_since > self.patience;
        is_abandoned && rundir::write_json(&self.file, &self.own).is_err()
    }
}

impl Drop for Lease {
    /// If this process holds the lease, which makes it the one to watch the job for a stall, removes the lease file so
    /// that another takes over at once. The file's folder is removed too, if it is empty.
    fn drop(&mut self) {
        if self.is_held {
            _ = fs::remove_file(&self.file);
            _ = self.file.parent().map(fs::remove_dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_guard_holds_the_lease_and_another_follows_it_when_it_leaves_or_falls_silent() {
        let folder = tempfile::tempdir().unwrap();
        let start = AwakeInstant::now();
        let lease =
            |name: usize| Lease::new(folder.path().join("guards/lease"), name.to_string(), Duration::from_secs(3));
        let mut guards = Vec::from_iter((0..4).map(lease));
        let holders_after = |guards: &mut [Lease], seconds: std::ops::Range<u64>| {
            for second in seconds {
                guards.iter_mut().for_each(|guard| guard.renew(start + Duration::from_secs(second)));
            }
            Vec::from_iter(guards.iter().filter(|guard| guard.is_held()).map(|guard| guard.own.holder.clone()))
        };
        assert_eq!(holders_after(&mut guards, 0..10), ["0"]);
        guards.remove(0);
        assert_eq!(holders_after(&mut guards, 10..11), ["1"]);
        assert!(holders_after(&mut guards[1..], 11..14).is_empty());
        assert_eq!(holders_after(&mut guards[1..], 14..30), ["2"]);
        assert_eq!(holders_after(&mut guards, 30..32), ["2"]);
    }

    #[test]
    fn a_claim_that_cannot_be_read_stands_as_long_as_one_that_does_not_change() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let start = AwakeInstant::now();
        fs::write(&file, "unreadable").unwrap();
        let mut lease = Lease::new(file.path().into(), "follower".into(), Duration::from_secs(3));
        let is_held = [0, 1, 3, 4, 5].map(|second| {
            lease.renew(start + Duration::from_secs(second));
            lease.is_held()
        });
        assert_eq!(is_held, [false, false, false, false, true]);
    }
}
