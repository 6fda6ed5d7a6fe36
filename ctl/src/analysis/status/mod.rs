//! Where each rank of a live, hung or killed job is, and what looks wrong.

mod compare;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::{self, Calls, Liveness, RangeState, Snapshot};
use serde::Serialize;

use self::compare::Comparison;
use crate::base::process_tree;
use crate::rundir::{self, journals};

/// The field names are the keys of `--format json`.
#[derive(Serialize)]
pub struct Status {
    pub ranks: Vec<Group>,
    /// Ranks that are behind, disagree, or are inside something. None for a job that is only idle.
    pub findings: Vec<String>,
    /// The job's processes on this node, while some rank has yet to reach NCCL.
    processes: Vec<String>,
    pub unreadable: Vec<String>,
}

/// Ranks of which the same is to be said.
#[derive(Serialize)]
pub struct Group {
    pub ranks: String,
    pub state: &'static str,
    pub latest: Vec<String>,
}

impl Status {
    /// `launchers` are the `rangeshim` processes on this node that the job runs under.
    pub fn load(folder: &Path, launchers: &[u32]) -> Result<Status> {
        let (mut newest, mut comparison) = (BTreeMap::<u32, Snapshot>::new(), Comparison::default());
        let unreadable = journals::each(folder, Calls::Latest, |mut journal| {
            comparison.add(&journal);
            (journal.recent, journal.tallies) = (Vec::new(), Vec::new());
            journals::keep_newest(&mut newest, journal);
        })?;
        let journals: Vec<_> = newest.into_values().collect();

        let (host, mut groups) = (rundir::host(), BTreeMap::<_, Vec<u32>>::new());
        for journal in &journals {
            groups.entry((state(journal, &host), latest(journal))).or_default().push(journal.identity.rank);
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(_, ranks)| ranks[0]);
        let group = |((state, latest), ranks)| Group { ranks: Ranks::of(ranks).to_string(), state, latest };

        let starting =
            journals.iter().all(|journal| state(journal, &host) != RUNNING) || compare::absent(&journals).is_some();
        Ok(Status {
            ranks: groups.into_iter().map(group).collect(),
            findings: comparison.findings(&journals),
            processes: launchers.iter().filter(|_| starting).flat_map(|pid| process_tree::describe(*pid)).collect(),
            unreadable,
        })
    }

    /// Whether nothing has reached NCCL yet.
    pub fn is_blank(&self) -> bool {
        self.ranks.is_empty()
    }
}

const RUNNING: &str = "running";

fn state(journal: &Snapshot, host: &str) -> &'static str {
    match journal.liveness {
        Liveness::Exited => "exited",
        _ if journal.origin.host == host && !process_tree::is_alive(journal.origin.pid) => {
            "killed, or left without `exit`"
        }
        _ if journal.is_stale(journal::now()) => "unknown: its journal is a stale copy",
        Liveness::Current if journal.origin.host != host => "on another node",
        _ => RUNNING,
    }
}

fn latest(journal: &Snapshot) -> Vec<String> {
    let calls = journal.comms.iter().filter_map(|comm| {
        let latest = comm.latest?;
        Some(format!("{} #{}{}", latest.call, latest.sequence, if comm.ended { ", ended" } else { "" }))
    });
    let open = journal.ranges.iter().filter(|range| range.state == RangeState::Open);
    let ranges = open.map(|range| format!("in the range `{}`", range.label(journal.identity.rank)));
    calls.chain(ranges).chain(journal.joining.then(|| "making a communicator".into())).collect()
}

/// `rank 3` or `ranks 0-2`.
fn named(ranks: &str) -> String {
    format!("{} {ranks}", if ranks.contains([',', '-']) { "ranks" } else { "rank" })
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_blank() {
            writeln!(f, "No process has reached NCCL.")?;
        }
        for group in &self.ranks {
            let latest = if group.latest.is_empty() { "no call yet".into() } else { group.latest.join("; ") };
            writeln!(f, "{} ({}): {latest}", named(&group.ranks), group.state)?;
        }
        for lines in [&self.findings, &self.processes, &self.unreadable].into_iter().filter(|lines| !lines.is_empty()) {
            writeln!(f, "\n{}", lines.join("\n"))?;
        }
        Ok(())
    }
}
