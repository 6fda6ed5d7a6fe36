//! Full disks, read-only folders, and `SIGKILL` at any moment.

use std::time::Duration;

use rangeshim_protocol::journal::Journal;
use rustix::process::{self, Pid, Signal};

use crate::support::{JOB, LIBRARY, Sandbox, eventually};

/// What `status` prints before the ranks' states, if no rank is to blame for anything.
const NO_VERDICT: &str = "No rank is known to be waiting for another.\n\n\
    The latest call that each rank has enqueued, on each communicator:\n";

#[test]
fn a_disk_that_is_full_or_read_only_costs_the_job_nothing_but_its_journal() {
    for (error, said) in [("ENOSPC", "No space left"), ("EROFS", "Read-only")] {
        let sandbox = Sandbox::new();
        let disk = sandbox.compile("bad_disk.c", "disk.so", &[&format!("-DERROR={error}")]);
        std::fs::write(sandbox.path("broken"), "").unwrap();
        let settings = format!("select=reduce dir=run LD_PRELOAD={LIBRARY}:{}", disk.display());
        assert!(sandbox.job(&settings, "reduce gather").err.contains(said));
        assert_eq!((sandbox.timeline(0).as_str(), sandbox.journals("run").len()), ("[ Reduce ] Gather", 0));

        let mut run = sandbox.rangeshim_command("run --select reduce -- JOB reduce 0/exit:7");
        let done = sandbox.finish(run.env("LD_PRELOAD", &disk));
        assert!(done.code == 7 && done.err.contains(said), "{done:?}");
        assert_eq!(sandbox.timeline(0), "[ Reduce ]");
    }
}

#[test]
fn a_disk_that_fills_while_the_job_runs_leaves_the_last_whole_copy() {
    let sandbox = Sandbox::new();
    let disk = sandbox.compile("bad_disk.c", "disk.so", &["-DERROR=ENOSPC"]);
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    let mut run = sandbox.rangeshim_command("run --out nfs --select reduce -- JOB say:ready await:broken reduce");
    let running = sandbox.start(run.env("LD_PRELOAD", format!("{}:{}", disk.display(), nfs.display())));
    eventually(|| running.printed().matches("ready").count() == 2, || running.printed());
    std::fs::write(sandbox.path("broken"), "").unwrap();
    assert!(running.wait().succeeded().err.contains("could not be copied"));
    assert_eq!(sandbox.timeline(0), "[ Reduce ]");
    assert!(sandbox.rangeshim("status nfs").succeeded().out.starts_with(&format!("{NO_VERDICT}ranks 0-1")));
    sandbox
        .journals("nfs")
        .iter()
        .for_each(|journal| std::fs::remove_file(journal.origin.original.as_ref().unwrap()).unwrap());
}

/// The pauses choose the moments; no result depends on them.
#[test]
fn whenever_everything_is_killed_status_reads_what_is_whole() {
    let mut with_calls = 0;
    for moment in 0..40 {
        let sandbox = Sandbox::new();
        let script = "reduce:3 kernel:gemm gather:5 ".repeat(400);
        let line = format!("run --out run --select count=all --ranks all -- JOB {script} await:never");
        let running = sandbox.start(&mut sandbox.rangeshim_command(&line));
        let begun = || if moment < 20 { sandbox.path("run/run.json").exists() } else { !sandbox.trace(1).is_empty() };
        eventually(begun, || "the run to begin".into());
        std::thread::sleep(Duration::from_micros(50 * (moment % 20) * (moment % 20)));
        running.kill_group();
        let status = sandbox.rangeshim("status run --format json").succeeded().json();
        assert!(status["unreadable"] == serde_json::json!([]) && !status["findings"].to_string().contains("Mismatch"));
        let errors = sandbox.rangeshim("report run --format json").json()["errors"].clone();
        assert!(
            errors
                .as_array()
                .unwrap()
                .iter()
                .all(|error| error.as_str().unwrap().starts_with("this run had a selection, and measured nothing"))
        );
        for recent in sandbox.journals("run").iter().flat_map(|journal| &journal.recent) {
            assert_eq!(
                (recent.call.size, recent.number),
                (Some([12, 40][recent.sequence as usize % 2]), recent.sequence + 1)
            );
            with_calls += 1;
        }
    }
    assert_ne!(with_calls, 0);
}

#[test]
fn a_job_outlives_a_killed_command_and_status_follows_it() {
    let sandbox = Sandbox::new();
    let running =
        sandbox.start(&mut sandbox.rangeshim_command("run --out run -- JOB say:ready await:go reduce await:never"));
    eventually(|| running.printed().matches("ready").count() == 2, || running.printed());
    running.signal(Signal::KILL);
    std::fs::write(sandbox.path("go"), "").unwrap();
    let status = || sandbox.rangeshim("status run").succeeded().out;
    eventually(|| status().starts_with(&format!("{NO_VERDICT}ranks 0-1 (running): reduce")), status);
    let rank = sandbox.journals("run")[1].origin.pid as i32;
    process::kill_process(Pid::from_raw(rank).unwrap(), Signal::KILL).unwrap();
    eventually(|| status().starts_with(&format!("{NO_VERDICT}ranks 0-1 (killed")), status);
}

#[test]
fn a_journal_keeps_its_size_over_far_more_distinct_calls_than_it_has_room_for_and_counts_them_all() {
    const CALLS: u64 = 100_000;
    let sandbox = Sandbox::new();
    let mut job = sandbox.preloaded(JOB, "dir=run");
    sandbox.finish(job.env_remove("STANDIN_TRACE").args(["-n", "1", &format!("growing:{CALLS}")])).succeeded();
    let file = std::fs::read_dir(sandbox.path("run")).unwrap().next().unwrap().unwrap();
    assert_eq!(file.metadata().unwrap().len(), Journal::bytes_for(Journal::DEFAULT_CALLS) as u64);
    let journal = sandbox.journals("run").remove(0);
    assert_eq!(journal.recent.last().unwrap().call.size, Some(4 * CALLS));
    let others = journal.tallies.last().unwrap();
    assert_eq!((others.call.size, others.calls), (None, CALLS + 1 - journal.tallies.len() as u64));
    assert_eq!(
        sandbox.rangeshim("report run --format json").succeeded().said_nothing().json()["ranks"][0]["calls"],
        CALLS
    );
}
