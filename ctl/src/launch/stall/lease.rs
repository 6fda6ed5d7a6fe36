//! Chooses one of a job's guards to read the journals. If each did, the reading would grow with the square of the job.
//!
//! The holder rewrites a small file at each look. The others read only that file, and one of them takes over when it
//! is gone or has stopped changing. Two may hold the lease for a moment, which only costs some reading.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::awake::AwakeInstant;
use crate::rundir;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Claim {
    holder: String,
    /// Grows with each renewal. Clocks and file times of different nodes cannot be compared.
    renewals: u64,
}

pub struct Lease {
    file: PathBuf,
    own: Claim,
    is_held: bool,
    /// The latest claim of another guard's that could be read.
    seen: Option<Claim>,
    /// Since when no new claim has been read.
    unchanged_since: Option<AwakeInstant>,
    /// How long an unchanged claim stands. It doubles, for good, whenever the lease passes to another guard.
    patience: Duration,
}

impl Lease {
    /// `name` must differ between guards.
    pub fn new(file: PathBuf, name: String, patience: Duration) -> Lease {
        let own = Claim { holder: name, renewals: 0 };
        Lease { file, own, is_held: false, seen: None, unchanged_since: None, patience }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Renews the lease, or takes it if it is free. A guard that cannot write the file goes on by itself.
    pub fn renew(&mut self, now: AwakeInstant) {
        self.own.renewals += 1;
        self.is_held = match rundir::read_json_afresh::<Claim>(&self.file) {
            Ok(None) => rundir::create_json(&self.file, &self.own).unwrap_or(true),
            Ok(Some(claim)) if claim.holder != self.own.holder => {
                self.note(claim, now);
                self.take_over_if_abandoned(now)
            }
            // On NFS a read fails now and then, when the holder replaces the file meanwhile.
            Err(_) if !self.is_held => self.take_over_if_abandoned(now),
            _ => {
                _ = rundir::write_json(&self.file, &self.own);
                true
            }
        };
    }

    fn note(&mut self, claim: Claim, now: AwakeInstant) {
        if self.seen.as_ref() == Some(&claim) {
            return;
        }
        // The last holder may only have been busy with a large job's journals, and so would each of its successors be.
        if self.seen.as_ref().map_or(self.is_held, |seen| seen.holder != claim.holder) {
            self.patience = self.patience.saturating_mul(2);
        }
        (self.seen, self.unchanged_since) = (Some(claim), Some(now));
    }

    /// Returns whether this guard must watch from now on. Several may write their claims at once, so each learns only at
    /// its next renewal whether it has won. One that cannot write its claim watches at once, by itself.
    fn take_over_if_abandoned(&mut self, now: AwakeInstant) -> bool {
        let is_abandoned = now - *self.unchanged_since.get_or_insert(now) > self.patience;
        is_abandoned && rundir::write_json(&self.file, &self.own).is_err()
    }
}

impl Drop for Lease {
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
        let (folder, start) = (tempfile::tempdir().unwrap(), AwakeInstant::now());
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
        let (file, start) = (tempfile::NamedTempFile::new().unwrap(), AwakeInstant::now());
        fs::write(&file, "unreadable").unwrap();
        let mut lease = Lease::new(file.path().into(), "follower".into(), Duration::from_secs(3));
        let is_held = [0, 1, 3, 4, 5].map(|second| {
            lease.renew(start + Duration::from_secs(second));
            lease.is_held()
        });
        assert_eq!(is_held, [false, false, false, false, true]);
    }
}
