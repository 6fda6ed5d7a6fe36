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
    /// Another guard's claim, and since when it has not changed.
    seen: Option<(Claim, AwakeInstant)>,
    /// How long an unchanged claim stands.
    patience: Duration,
}

impl Lease {
    /// `name` must differ between guards.
    pub fn new(file: PathBuf, name: String, patience: Duration) -> Lease {
        Lease { file, own: Claim { holder: name, renewals: 0 }, is_held: false, seen: None, patience }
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
                // Several may take over at once, so the one that has written last finds that out at its next look.
                self.is_abandoned(claim, now) && rundir::write_json(&self.file, &self.own).is_err()
            }
            _ => {
                _ = rundir::write_json(&self.file, &self.own);
                true
            }
        };
    }

    fn is_abandoned(&mut self, claim: Claim, now: AwakeInstant) -> bool {
        let (since, is_new_holder) = match &self.seen {
            Some((seen, since)) if *seen == claim => (*since, false),
            Some((seen, _)) => (now, seen.holder != claim.holder),
            None => (now, self.is_held),
        };
        // The last holder may only have been busy with a large job's journals, and so would each of its successors be.
        if is_new_holder {
            self.patience = self.patience.saturating_mul(2);
        }
        self.seen = Some((claim, since));
        now - since > self.patience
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
}
