//! Looks into the processes of the ranks on this machine: at their Python stacks, and at what Linux says they wait for.

use std::collections::BTreeMap;

use rangeshim_analysis::hangs::{HostActivity, HostView, HostViews};
use rangeshim_analysis::job::RankId;
use rangeshim_protocol::process::Machine;

use super::suspects::Suspect;
use crate::base::main_thread::MainThread;
use crate::base::python_stacks::{self, PythonThread};
use crate::base::{process_tree, python_frames};

/// At most this many processes are looked into in each world (a set of ranks that are numbered together). Each takes a
/// tenth of a second or so.
const MOST_RANKS_READ: usize = 16;
/// At most this many child processes are looked into in all, in the search for a DataLoader's workers.
const MOST_CHILDREN_READ: usize = 32;

/// What one rank's process was doing.
pub struct RankProcess {
    pub rank: RankId,
    pid: u32,
    /// The process's threads, with the main thread first, or why they could not be read.
    pub threads: Result<Vec<PythonThread>, String>,
    main_thread: Option<MainThread>,
}

/// Looks into the processes of those `ranks` that are on this machine. If there are too many, the first are taken.
pub fn look_into(ranks: &[Suspect]) -> Vec<RankProcess> {
    let here = Machine::this();
    let mut read_in_world = BTreeMap::<usize, usize>::new();
    let mut processes = Vec::new();
    for suspect in ranks.iter().filter(|suspect| here.has(&suspect.process)) {
        let read = read_in_world.entry(suspect.id().world).or_default();
        if *read < MOST_RANKS_READ {
            *read += 1;
            let pid = suspect.process.pid;
            let main_thread = MainThread::of(pid);
            processes.push(RankProcess { rank: suspect.id(), pid, threads: python_stacks::of(pid), main_thread });
        }
    }
    processes
}

/// Says of each rank in `processes` whether it waits for other ranks, as far as that can be seen.
pub fn views(processes: &[RankProcess]) -> HostViews {
    processes.iter().filter_map(|process| Some((process.rank, process.view(processes)?))).collect()
}

impl RankProcess {
    fn view(&self, all: &[RankProcess]) -> Option<HostView> {
        let threads = self.threads.as_ref().ok()?;
        let mut others = all.iter().filter(|other| other.rank != self.rank);
        // Nothing tells which thread of a process with several ranks serves which.
        if others.clone().any(|other| other.pid == self.pid) {
            return None;
        }
        let stack = working_stack(threads);
        let activity = match self.main_thread {
            _ if python_frames::is_in_a_barrier(stack) => HostActivity::InBarrier,
            _ if python_frames::is_in_a_collective(stack) => HostActivity::WaitsForRanks,
            _ if python_frames::is_in_a_data_loader(stack) => HostActivity::OnItsOwn,
            Some(MainThread::WaitsAt(_)) if others.any(|other| other.main_thread == self.main_thread) => {
                HostActivity::WaitsForRanks
            }
            Some(MainThread::WaitsOnItsOwn) => HostActivity::OnItsOwn,
            _ if python_frames::waits_for_a_thread(stack) => HostActivity::OnItsOwn,
            Some(MainThread::Waits | MainThread::WaitsAt(_)) => HostActivity::Blocked,
            _ => HostActivity::Unclear,
        };
        let frame = stack.iter().find(|frame| python_frames::is_users(frame)).or(stack.first());
        Some(HostView { activity, place: frame.map(|frame| python_frames::place_of(frame).into()) })
    }

    fn waits_for_a_data_loader(&self) -> bool {
        self.threads.iter().flatten().any(|thread| python_frames::is_in_a_data_loader(&thread.frames))
    }
}

/// The stack of the thread that does a process's work: the main thread's, unless that only waits for another.
fn working_stack(threads: &[PythonThread]) -> &[String] {
    let Some((main, helpers)) = threads.split_first() else { return &[] };
    match helpers.iter().find(|helper| !python_frames::is_idle_helper(&helper.frames)) {
        Some(helper) if python_frames::waits_for_a_thread(&main.frames) => &helper.frames,
        _ => &main.frames,
    }
}

/// The workers that are making batches for those `processes` that wait in a DataLoader. Each comes with its rank, and
/// as a thread that is named for its pid. A rank's workers with equal stacks are given as one.
pub fn busy_workers<'a>(processes: impl Iterator<Item = &'a RankProcess>) -> Vec<(RankId, PythonThread)> {
    let mut children = Vec::new();
    for process in processes.filter(|process| process.waits_for_a_data_loader()) {
        children
            .extend(process_tree::descendants(process.pid).into_iter().map(|(pid, name)| (process.rank, pid, name)));
    }
    // From 2.4 on, PyTorch names its workers, which puts them ahead of other children, such as a compiler's.
    children.sort_by_key(|(_, _, name)| name != "pt_data_worker");
    let mut pids_by_stack = BTreeMap::<(RankId, Vec<String>), Vec<String>>::new();
    for (rank, pid, _) in children.into_iter().take(MOST_CHILDREN_READ) {
        let threads = python_stacks::of(pid).unwrap_or_default();
        if let Some(frames) = threads.iter().find_map(|thread| python_frames::of_a_busy_worker(&thread.frames)) {
            pids_by_stack.entry((rank, frames.to_vec())).or_default().push(pid.to_string());
        }
    }
    let worker = |((rank, frames), pids): ((RankId, Vec<String>), Vec<String>)| {
        (rank, PythonThread { name: format!("its DataLoader's worker (pid {})", pids.join(", ")), frames })
    };
    pids_by_stack.into_iter().map(worker).collect()
}
