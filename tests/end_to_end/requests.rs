//! Each policy that asks for something is a request, and each result says which request it answers.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use rangeshim_protocol::hosts::HostRecord;
use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::note::NoteKind;
use rangeshim_protocol::reading::{self, Reading};
use rangeshim_protocol::request::{Request, RequestKind};
use rangeshim_protocol::trace::{self, Window};
use rangeshim_protocol::{Op, files, policy_file, times};

use serde_json::{Value, json};

use crate::support::{CUDA, Done, JOB, LIBRARY, NCCL, Running, Sandbox, eventually};
use crate::timing::on_virtual_clock;
use crate::{counters, explain};

/// A job of two ranks that follows the file `policy`.
struct LiveJob<'a> {
    sandbox: &'a Sandbox,
    running: Running,
}

impl LiveJob<'_> {
    fn start<'a>(sandbox: &'a Sandbox, settings: &str, script: &str) -> LiveJob<'a> {
        let mut command = sandbox.preloaded(JOB, &format!("policy=policy dir=run log=info {settings}"));
        let running = sandbox.start(command.args(script.split_whitespace()));
        eventually(|| running.printed().matches("ready").count() == 2, || running.printed());
        LiveJob { sandbox, running }
    }

    /// Runs `rangeshim policy` with `arguments`, and waits for both ranks to adopt the result. Returns its serial
    /// number.
    fn change_policy(&self, arguments: &str) -> u64 {
        let adoptions = || self.running.printed().matches("new policy:").count();
        let before = adoptions();
        self.sandbox.rangeshim(&format!("policy {arguments}")).succeeded();
        eventually(|| adoptions() == before + 2, || self.running.printed());
        policy_file::read(&self.sandbox.path("policy")).unwrap().serial
    }
}

fn requests(sandbox: &Sandbox) -> Vec<Request> {
    sandbox.journals("run").iter().map(|journal| journal.request).collect()
}

fn files_in(sandbox: &Sandbox, folder: &str, extension: &str) -> Vec<PathBuf> {
    files::with_extension(&sandbox.path("run").join(folder), extension).unwrap_or_default()
}

/// The request and the distinct ops of each of rank 0's files of times, oldest first.
fn timed_ops(sandbox: &Sandbox) -> Vec<(Option<Request>, Vec<Op>)> {
    let mut found = Vec::new();
    for file in files_in(sandbox, times::FOLDER, times::EXTENSION) {
        let mut request = None;
        let mut ops = Vec::new();
        let read = times::read(&file, &mut HostRecord::default(), &mut Vec::new(), &mut |header, kinds, sample| {
            if header.rank == 0 {
                request = header.request;
                ops.push(kinds[sample.kind as usize].call.op);
            }
        });
        read.unwrap();
        ops.dedup();
        if !ops.is_empty() {
            found.push((request, ops));
        }
    }
    found
}

/// The windows of `explain` that have opened.
fn windows(sandbox: &Sandbox) -> Vec<Window> {
    files_in(sandbox, trace::FOLDER, trace::WINDOW).iter().map(|file| trace::read(file).unwrap()).collect()
}

pub fn await_last_window(sandbox: &Sandbox) -> Window {
    let last = || windows(sandbox).into_iter().find(|window| window.state == trace::State::Last);
    eventually(|| last().is_some(), || format!("a last window among {:?}", windows(sandbox)));
    last().unwrap()
}

#[test]
fn every_journal_and_result_names_its_request_and_clearing_the_policy_makes_none() {
    let sandbox = counters::with_cupti();
    let job = LiveJob::start(&sandbox, "", "say:ready paced:1000000");
    assert_eq!(requests(&sandbox), [Request::default(); 2]);

    let serial = job.change_policy("set policy --select allreduce --metrics dram --cupti lib64");
    let counting = Request { serial, ordinal: 1, kind: Some(RequestKind::Counters) };
    eventually(|| !files_in(&sandbox, reading::FOLDER, "json").is_empty(), || "a reading".into());
    job.change_policy("clear policy");
    assert_eq!(requests(&sandbox), [counting; 2]);
    assert_eq!(Reading::read(&files_in(&sandbox, reading::FOLDER, "json")[0]).unwrap().request, counting);

    let serial = job.change_policy("set policy --explain --for 500ms --steps 1");
    let explaining = Request { serial, ordinal: 2, kind: Some(RequestKind::Explain) };
    assert_eq!(await_last_window(&sandbox).answers(), explaining);
    assert_eq!(requests(&sandbox), [explaining; 2]);
    eventually(|| !timed_ops(&sandbox).is_empty(), || "a file of times".into());
    assert_eq!(timed_ops(&sandbox), [(Some(explaining), vec![Op::AllReduce])]);
}

#[test]
fn the_variables_are_the_first_request_and_arming_stays_within_it() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce dir=run", "reduce arm:gather gather");
    assert_eq!(requests(&sandbox), [Request { serial: 0, ordinal: 1, kind: Some(RequestKind::Markers) }; 2]);
}

#[test]
fn a_new_request_is_copied_to_a_network_file_system_as_it_is_adopted() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    fs::create_dir(sandbox.path("nfs")).unwrap();
    std::os::unix::fs::symlink("nfs", sandbox.path("run")).unwrap();
    let job = LiveJob::start(&sandbox, &format!("LD_PRELOAD={LIBRARY}:{}", nfs.display()), "say:ready await:never");
    let serial = job.change_policy("set policy --select send");
    drop(job);
    for journal in sandbox.journals("run") {
        fs::remove_file(journal.origin.original.unwrap()).unwrap();
    }
    assert_eq!(requests(&sandbox), [Request { serial, ordinal: 1, kind: Some(RequestKind::Markers) }; 2]);
}

#[test]
fn a_launch_that_is_still_running_when_the_policy_changes_goes_to_the_file_of_the_request_that_timed_it() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("policy set policy --time --select allgather,count=all").succeeded();
    let script = "1/say:ready 1/await:go allgather 0/say:ready await:go paced:1000000";
    let job = LiveJob::start(&sandbox, "", script);
    let first = requests(&sandbox)[0];
    job.change_policy("set policy --time --select allreduce,count=all");
    fs::write(sandbox.path("go"), "").unwrap();
    let expected = [(Some(first), vec![Op::AllGather]), (Some(requests(&sandbox)[0]), vec![Op::AllReduce])];
    eventually(|| timed_ops(&sandbox).iter().any(|(_, ops)| ops.contains(&Op::AllReduce)), || "a time".into());
    assert_eq!(timed_ops(&sandbox), expected);
}

#[test]
fn a_file_of_times_that_fails_stops_the_timing_of_its_own_request_alone() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("run")).unwrap();
    fs::write(sandbox.path("run/times"), "in the way of the folder").unwrap();
    sandbox.rangeshim("policy set policy --time --select count=all").succeeded();
    let job = LiveJob::start(&sandbox, "", "say:ready paced:1000000");
    let has_stopped = |journal: &Snapshot| journal.notes.iter().any(|note| note.text.contains("timing has stopped"));
    eventually(|| sandbox.journals("run").iter().all(has_stopped), || job.running.printed());
    let progress = || sandbox.journals("run")[0].selectors[0].clone();
    let stopped_at = progress();
    eventually(|| progress().matches > stopped_at.matches + 10, || "more calls".into());
    assert!(progress().ranges <= stopped_at.ranges + 1);
    assert_eq!(sandbox.journals("run")[0].notes[0].kind, NoteKind::TimingStopped);

    fs::remove_file(sandbox.path("run/times")).unwrap();
    job.change_policy("set policy --time --select count=all");
    eventually(|| !timed_ops(&sandbox).is_empty(), || "a file of times".into());
    assert_eq!(timed_ops(&sandbox), [(Some(requests(&sandbox)[0]), vec![Op::AllReduce])]);
}

#[test]
fn a_journal_keeps_the_latest_warnings() {
    let sandbox = Sandbox::new();
    let script = String::from_iter((2..=21).map(|span| format!("arm:reduce,span={span} reduce ")));
    sandbox.job("dir=run", &format!("{script} arm:gather gather"));
    let notes = sandbox.journals("run").remove(0).notes;
    assert_eq!(notes.len(), 16);
    assert!((6..).zip(&notes).all(|(span, note)| note.text.contains(&format!("span={span}`"))), "{notes:?}");
}

/// The functions from which rank 0's latest `count` calls came, with `?` for a call that has no site.
fn latest_sites(sandbox: &Sandbox, count: usize) -> Vec<String> {
    let journal = sandbox.journals("run").remove(0);
    let latest = &journal.recent[journal.recent.len().saturating_sub(count)..];
    latest.iter().map(|call| call.details.site.map_or("?".into(), |id| journal.sites[&id].function.clone())).collect()
}

#[test]
fn explain_tells_calls_apart_by_their_sites_as_list_does_and_reads_no_stack_afterwards() {
    let sandbox = explain::with_cupti();
    let program = sandbox.compile("two_sites.c", "two_sites", &[NCCL, CUDA]);
    let _running = sandbox.start(&mut sandbox.preloaded(program, "policy=policy dir=run"));
    eventually(|| sandbox.journals("run").first().is_some_and(|it| it.logged_calls > 100), || "calls".into());
    sandbox.rangeshim("policy set policy --explain --for 2s --steps 1 --cupti lib64").succeeded();
    await_last_window(&sandbox);
    eventually(|| latest_sites(&sandbox, 16) == ["?"; 16], || "calls without sites".into());
    let answer = sandbox.rangeshim("report run").succeeded().out;
    assert!(answer.contains("has 8 NCCL launches"), "{answer}");
}

#[test]
fn each_tells_calls_apart_by_their_sites_as_list_does_and_reads_no_stack_afterwards() {
    let sandbox = counters::with_cupti();
    let program = sandbox.compile("two_sites.c", "two_sites", &[NCCL, CUDA]);
    sandbox.rangeshim("policy set policy --each --select count=all,every=3 --metrics dram --cupti lib64").succeeded();
    let _running = sandbox.start(&mut sandbox.preloaded(program, "policy=policy dir=run"));
    eventually(|| sandbox.journals("run").first().is_some_and(|it| it.has_collected), || "the last pass".into());
    let readings = files_in(&sandbox, reading::FOLDER, "json");
    let per_step = Vec::from_iter(readings.iter().map(|file| Reading::read(file).unwrap().series.per_step));
    assert_eq!(per_step, [Some(8)]);
    eventually(|| latest_sites(&sandbox, 16) == ["?"; 16], || "calls without sites".into());
}

#[test]
fn timing_journals_no_site_and_the_timings_have_them() {
    for select in ["count=all", "count=all,every=3"] {
        let sandbox = Sandbox::new();
        let program = sandbox.compile("two_sites.c", "two_sites", &[NCCL, CUDA]);
        sandbox.finish(sandbox.preloaded(program, &format!("time=1 select={select} dir=run")).arg("5")).succeeded();
        assert_eq!(latest_sites(&sandbox, 40), ["?"; 40]);
        let report = sandbox.rangeshim("report run --format json").succeeded().json();
        let sites = report["timings"].as_array().unwrap().iter().flat_map(|timing| timing["sites"].as_array().unwrap());
        let functions = BTreeSet::from_iter(sites.map(|site| site["function"].as_str().unwrap()));
        assert_eq!(functions, ["layer", "optimizer"].into(), "{select}");
    }
}

/// The ranks that the report of `run` names as stragglers, and how it ended.
fn stragglers(sandbox: &Sandbox) -> (Value, Done) {
    let done = sandbox.rangeshim("report run --format json");
    (done.json()["stragglers"].as_array().unwrap().iter().map(|it| it["rank"].clone()).collect(), done)
}

#[test]
fn a_report_is_of_the_latest_request_and_never_gives_an_earlier_answer_for_it() {
    let sandbox = explain::with_cupti();
    sandbox.compile("movable_straggler.c", "job", &[NCCL, CUDA]);
    fs::write(sandbox.path("slow1"), "").unwrap();
    let run = explain::command(&sandbox, "run --out run --policy policy -- ./job");
    let running = sandbox.start(on_virtual_clock(&sandbox, run).env("RANGESHIM_LOG", "info"));
    eventually(|| sandbox.path("run").exists() && sandbox.journals("run").len() == 3, || running.printed());
    let await_straggler =
        |rank: u32| eventually(|| stragglers(&sandbox).0 == json!([rank]), || stragglers(&sandbox).1.out);
    sandbox.rangeshim("policy set policy --explain --for 2s").succeeded();
    await_straggler(1);

    // The job stands still, so neither of these can have an answer, whether or not the ranks have noticed it.
    fs::write(sandbox.path("hold"), "").unwrap();
    running.wait_for("held");
    fs::rename(sandbox.path("slow1"), sandbox.path("slow2")).unwrap();
    for policy in ["--explain", "--time --select count=all"] {
        sandbox.rangeshim(&format!("policy set policy {policy}")).succeeded();
        let (named, done) = stragglers(&sandbox);
        assert_eq!(named, json!([]), "{policy}");
        assert!(policy != "--explain" || done.err.contains("the latest policy has no answer yet"), "{done:?}");
    }
    fs::remove_file(sandbox.path("hold")).unwrap();
    await_straggler(2);

    // Clearing the policy is no request, so the answer stays while the job goes on untimed.
    let adoptions = || running.printed().matches("new policy:").count();
    let before = adoptions();
    sandbox.rangeshim("policy clear policy").succeeded();
    eventually(|| adoptions() == before + 3, || running.printed());
    assert_eq!(stragglers(&sandbox).0, json!([2]));
}
