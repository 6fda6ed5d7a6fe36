//! `explain` divides all the time that it has watched among causes, and names the ranks and the line of the largest.

use serde_json::{Value, json};

use crate::explain::{STEP, command, paced, short_script, warns_of, with_cupti};
use crate::support::{CUDA, NCCL, fixture};
use crate::timing::on_virtual_clock;

/// The clock that a job's times are taken from.
enum Clock {
    /// The stand-ins' virtual clock, on which times do not depend on how busy the machine is. Tests whose planted
    /// fault is in a kernel use it.
    Virtual,
    /// The machine's own clock. Tests whose planted fault is a sleep on the host need it, because the virtual clock
    /// jumps over a sleep, and so has no place for the stack samples that `explain` takes meanwhile.
    Real,
}

/// The report on a job of `ranks` ranks whose Nth step is `step(N)`. It is watched for `length`, and then stopped.
fn watched(clock: Clock, ranks: u32, length: &str, step: impl Fn(usize) -> String) -> Value {
    let sandbox = with_cupti();
    let script = String::from_iter((0..300).map(|at| step(at) + " "));
    let arguments = format!("explain --for {length} --stop-after --format json -- JOB -n {ranks} {script}");
    let mut explain = match clock {
        Clock::Virtual => on_virtual_clock(&sandbox, command(&sandbox, &arguments)),
        Clock::Real => command(&sandbox, &arguments),
    };
    sandbox.finish(&mut explain).succeeded().json()
}

/// Checks that the shares add up to 1 and are sorted, and that the largest cause is this one, to within 10 points.
#[track_caller]
fn assert_largest_cause(report: &Value, kind: &str, ranks: &[u32], share: f64) {
    let causes = &report["causes"];
    let shares = Vec::from_iter(causes.as_array().unwrap().iter().map(|it| it["share"].as_f64().unwrap()));
    assert!((shares.iter().sum::<f64>() - 1.0).abs() < 1e-6 && shares.iter().rev().is_sorted(), "{shares:?}");
    let texts = Vec::from_iter(causes.as_array().unwrap().iter().map(|it| &it["text"]));
    assert_eq!(json!([causes[0]["kind"], causes[0]["ranks"]]), json!([kind, ranks]), "{texts:?}");
    assert!((shares[0] - share).abs() < 0.1, "{texts:?}");
    assert_eq!(report["next"], causes[0]["next"]);
}

#[test]
fn hosts_that_all_wait_for_their_data_are_the_cause_and_none_is_a_straggler() {
    let report = watched(Clock::Real, 4, "1s", |_| {
        "sleep:90 busy:20 allreduce:100000 busy:10 allreduce:50000 allreduce:1 sync".into()
    });
    assert_largest_cause(&report, "host", &[0, 1, 2, 3], 0.75);
    assert_eq!(report["stragglers"], json!([]));
}

#[test]
fn another_late_host_in_each_step_is_an_imbalance() {
    let step = |at| format!("allgather:1000 busy:10 sync {}/sleep:80 busy:30 reducescatter:1000 sync", at % 4);
    let report = watched(Clock::Real, 4, "2s", step);
    assert_largest_cause(&report, "imbalance", &[0, 1, 2, 3], 0.67);
    assert_eq!(report["stragglers"], json!([]));
}

#[test]
fn slow_ranks_are_named_even_if_they_are_most() {
    let kernels = String::from_iter((0..8).map(|rank| format!("{rank}/busy:{} ", if rank < 3 { 20 } else { 60 })));
    let report = watched(Clock::Virtual, 8, "1s", |_| format!("allgather:100 {kernels} allreduce:1000 sync"));
    assert_largest_cause(&report, "straggler", &[3, 4, 5, 6, 7], 0.67);
    assert!(report["next"].as_str().unwrap().starts_with("rangeshim counters --select kernel=busy,skip=2 --ranks "));
}

#[test]
fn a_rank_that_is_slow_only_in_training_is_named_in_a_job_that_also_generates() {
    let training = "allgather:100000 0/busy:40 1/busy:100 2/busy:40 reducescatter:50000 ".repeat(3);
    let generation = |at: usize| "busy:1 allreduce:32 allgather:4 sync ".repeat(15 + at * at * 7 % 26);
    let report = watched(Clock::Virtual, 3, "3s", |at| format!("{} {training} allreduce:1 sync", generation(at)));
    assert_largest_cause(&report, "straggler", &[1], 0.54);
}

#[test]
fn a_rank_that_stops_in_every_eighth_step_has_pauses_and_is_no_straggler() {
    let pause = |at: usize| if at % 8 == 7 { "1/sleep:400" } else { "" };
    let report = watched(Clock::Real, 2, "3s", |at| format!("{} busy:25 allgather:100 allreduce:1000 sync", pause(at)));
    assert_largest_cause(&report, "pause", &[1], 0.67);
    assert_eq!(report["stragglers"], json!([]));
}

#[test]
fn a_job_that_ends_before_its_watch_does_gets_an_answer_from_what_was_seen() {
    let sandbox = with_cupti();
    let arguments = format!("explain --format json -- JOB {}", STEP.repeat(12));
    let report = sandbox.finish(&mut on_virtual_clock(&sandbox, command(&sandbox, &arguments))).succeeded().json();
    assert_largest_cause(&report, "straggler", &[1], 0.93);
    assert!(warns_of(&report, "the job ended before the measurement was over"), "{}", report["warnings"]);
}

#[test]
fn a_job_that_crashes_while_it_is_watched_is_told_so_with_what_was_seen() {
    for (crash, told) in [("meet exit:3", "the job crashed, with exit code"), ("meet kill", "the job crashed")] {
        let sandbox = with_cupti();
        let arguments = format!("explain --format json -- JOB {} {crash}", paced(STEP).repeat(25));
        let done = sandbox.finish(&mut on_virtual_clock(&sandbox, command(&sandbox, &arguments)));
        assert_largest_cause(&done.json(), "straggler", &[1], 0.93);
        done.failed_with(told);
        assert!(warns_of(&sandbox.rangeshim("report --format json").json(), told));
    }
}

#[test]
fn a_crash_after_the_answer_is_not_said_to_have_cut_the_watch_short() {
    let sandbox = with_cupti();
    let script = format!("{} await:go exit:3", short_script(|_| STEP.into()) + &paced(STEP).repeat(30));
    let running = sandbox.start(&mut command(&sandbox, &format!("explain --for 500ms -- JOB {script}")));
    running.wait_for("the job runs on");
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait().failed_with("the job failed");
    assert!(!warns_of(&sandbox.rangeshim("report --format json").json(), "before the measurement was over"));
}

#[test]
#[ignore = "needs Python"]
fn the_line_at_which_a_late_python_rank_waits_is_named_even_if_it_launches_no_kernel_of_its_own() {
    let job = fixture("slow_loader.py");
    let line = 1 + std::fs::read_to_string(&job).unwrap().lines().position(|line| line.ends_with("# slow")).unwrap();
    let pythons = std::env::var("KNOWN_PYTHONS").expect("ci/outside sets it");
    for (python, own_kernels) in pythons.split(':').flat_map(|python| [(python, "1"), (python, "0")]) {
        let sandbox = with_cupti();
        let mut explain = command(&sandbox, &format!("explain --for 2s --stop-after --format json -- {python}"));
        let report = sandbox.finish(explain.arg(&job).args([CUDA, NCCL, own_kernels])).succeeded().json();
        let (cause, site) = (&report["causes"][0], &report["causes"][0]["sites"][0]);
        assert_eq!(
            json!([cause["kind"], cause["ranks"], site["file"], site["line"], site["function"]]),
            json!(["straggler", [1], job, line, "load_batch"]),
            "{python}, with {own_kernels} own kernels: {cause}"
        );
        assert_eq!(report["next"], format!("Read {}:{line}", job.display()));
    }
}

#[test]
fn a_bad_length_of_the_watch_is_refused_before_the_job_starts() {
    let sandbox = with_cupti();
    for (length, cause) in
        [("99ms", "from 100ms to 1h"), ("2h", "from 100ms to 1h"), ("soon", "soon"), ("ordered", "ordered")]
    {
        sandbox.rangeshim(&format!("explain --for {length} -- touch started")).failed_with(cause);
        sandbox.rangeshim(&format!("policy set policy --explain --for {length}")).failed_with(cause);
        let mut by_variable = sandbox.rangeshim_command("explain -- touch started");
        sandbox.finish(by_variable.env("RANGESHIM_FOR", length)).failed_with(cause).failed_with("RANGESHIM_FOR");
    }
    sandbox.rangeshim("policy set policy --for 2s").failed_with("--explain");
    assert!(!sandbox.path("started").exists() && !sandbox.path("policy").exists());
}

/// Checks that a pipeline of two stages that runs `script` is traced, and that its second stage is the straggler.
#[track_caller]
fn assert_traced_with_a_slow_second_stage(script: &str) {
    let sandbox = with_cupti();
    let arguments = format!("explain --format json -- JOB {script}");
    let report = sandbox.finish(&mut command(&sandbox, &arguments)).succeeded().json();
    assert_eq!(report["step"]["ranks"].as_array().map(Vec::len), Some(2), "{}", report["warnings"]);
    assert_eq!(json!([report["causes"][0]["kind"], report["causes"][0]["ranks"]]), json!(["straggler", [1]]));
}

#[test]
fn a_short_pipeline_that_reduces_nothing_is_traced_and_its_slow_stage_is_named() {
    let forward = "0/busy:2 0/send:1000:1 1/recv:1000:0 1/busy:2 ".repeat(3);
    let backward = "1/busy:2 1/send:1000:0 0/recv:1000:1 0/busy:2 ".repeat(3);
    assert_traced_with_a_slow_second_stage(&format!("{forward} {backward} sync 1/busy:80 sync ").repeat(50));
}

#[test]
fn a_pipeline_whose_hosts_are_many_steps_ahead_of_their_gpus_is_traced() {
    let forward = "0/busy:1 0/send:1000:1 1/recv:1000:0 1/busy:1 ".repeat(3);
    let backward = "1/busy:1 1/send:1000:0 0/recv:1000:1 0/busy:1 ".repeat(3);
    let steps = format!("sleep:30 {forward} 1/busy:100 {backward} ").repeat(60);
    assert_traced_with_a_slow_second_stage(&format!("{steps} sync"));
}
