//! Chooses one of a job's stall guards to read the journals. If each did, the reading would grow with the square of the job.
//!
//! The holder rewrites a small file at each look. The others read only that file, and one of them takes over when it
//! is gone or has stopped changing. Two may hold the lease for a moment, which only costs some reading.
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

/// The content of the lease file: which stall guard reads the journals for all.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Claim {
    /// The name of the stall guard that wrote this claim.
    holder: String,
    /// A counter that grows each time the holder renews its lease. It stands in for a time stamp, because the clocks and
    /// file times of different nodes cannot be compared.
    renewals: u64,
}

/// One stall guard's view of the lease, which is the right to read the job's journals on behalf of all guards.
pub struct Lease {
    file: PathBuf,
    own: Claim,
    is_held: bool,
    /// The latest claim to the lease that this guard has read from another guard.
    seen: Option<Claim>,
    /// When this guard last saw the claim in the lease file change, or else first failed to read it.
    unchanged_since: Option<AwakeInstant>,
    /// How long another guard's claim may stay unchanged before this guard takes the lease over. It doubles, for good,
    /// whenever the lease passes to another guard.
    patience: Duration,
}

impl Lease {
    /// Makes a guard's view of the lease in `file`, without taking the lease yet. `name` must differ between guards.
    pub fn new(file: PathBuf, name: String, patience: Duration) -> Lease {
        let own = Claim { holder: name, renewals: 0 };
        Lease { file, own, is_held: false, seen: None, unchanged_since: None, patience }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Renews the lease if this guard holds it, and takes it if it is free or abandoned. A guard that cannot write the lease
    /// file acts as the holder, so that the job is never left unwatched.
    pub fn renew(&mut self, now: AwakeInstant) {
        self.own.renewals += 1;
        self.is_held = match rundir::read_json_afresh::<Claim>(&self.file) {
            Ok(None) => rundir::create_json(&self.file, &self.own).unwrap_or(true),
            Ok(Some(claim)) if claim.holder != self.own.holder => {
                self.note_others_claim(claim, now);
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

    /// Records the `claim` that another guard has written in the lease file, and when it last changed.
    fn note_others_claim(&mut self, claim: Claim, now: AwakeInstant) {
        if self.seen.as_ref() == Some(&claim) {
            return;
        }
        let has_changed_hands = match &self.seen {
            Some(seen) => seen.holder != claim.holder,
            None => self.is_held,
        };
        // The previous holder may only have been slow to read a large job's journals. Each successor would be as slow, so
        // without more patience the lease would pass round for ever.
        if has_changed_hands {
            self.patience = self.patience.saturating_mul(2);
        }
        self.seen = Some(claim);
        self.unchanged_since = Some(now);
    }

    /// Writes this guard's claim if the holder has not renewed the lease for too long. Returns whether this guard must
    /// watch the journals at once, which is so only if the write has failed. Otherwise it learns at its next renewal
    /// whether it has won, because several guards may write their claims at the same time.
    fn take_over_if_abandoned(&mut self, now: AwakeInstant) -> bool {
        let unchanged_since = *self.unchanged_since.get_or_insert(now);
        let is_abandoned = now - unchanged_since > self.patience;
        is_abandoned && rundir::write_json(&self.file, &self.own).is_err()
    }
}

impl Drop for Lease {
    /// Removes a held lease's file, so that another guard takes over at once. The folder goes too, if it is empty.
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
