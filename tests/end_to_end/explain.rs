//! `rangeshim explain`, over a stand-in for CUPTI's activity records. The stand-ins' collectives wait for their
//! peers. A test that asserts a time or a verdict runs its job on the virtual clock, where a transfer takes 0.1 ms.

use std::collections::BTreeSet;
use std::process::Command;

use rangeshim_protocol::trace;
use serde_json::{Value, json};

use crate::support::{CUDA, Sandbox, eventually};
use crate::timing::{field, millis, on_virtual_clock, timed_exactly};

/// Rank 1's host is 60 ms late in each step. With two kernels and two transfers, the step takes 64.2 ms.
pub const STEP: &str = "busy:2 allgather:100 1/sync 1/sleep:60 busy:2 allreduce:1000 sync ";

/// A sandbox whose CUDA toolkit is the stand-in CUPTI.
pub fn with_cupti() -> Sandbox {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("lib64")).unwrap();
    sandbox.compile("cupti_activity.c", "libcupti.so.13", &[CUDA]);
    std::os::unix::fs::symlink("../libcupti.so.13", sandbox.path("lib64/libcupti.so.13")).unwrap();
    sandbox
}

pub fn command(sandbox: &Sandbox, arguments: &str) -> Command {
    let mut command = sandbox.rangeshim_command(arguments);
    command.env("CUDA_HOME", sandbox.path(""));
    command
}

/// Before this step, all ranks wait until their libraries have had a turn. So all are watching before a window opens,
/// join it within a step however slow the machine is, and have a moment at which none is ahead of another.
pub fn paced(step: &str) -> String {
    format!("yield meet {step} ")
}

/// A watch that is over after eight steps of [`STEP`], when the job is traced.
pub const BRIEFLY: &str = "--for 500ms";

/// Gives 30 steps of 60 ms or more, for a job that is watched [`BRIEFLY`]. The last 18 wait until a window has opened,
/// so that the job cannot end before a slow command has seen its steps.
pub fn short_script(step: impl Fn(usize) -> String) -> String {
    let [first, rest] = [0..12, 12..30].map(|numbers| String::from_iter(numbers.map(|at| paced(&step(at)))));
    format!("{first} awaitrun:{}/{} {rest}", trace::FOLDER, trace::CURRENT)
}

/// The result for a script on the virtual clock.
pub fn explained_script(sandbox: &Sandbox, script: &str, variables: &[(&str, &str)]) -> Value {
    let arguments = format!("explain {BRIEFLY} --format json -- JOB {script}");
    let mut explain = on_virtual_clock(sandbox, command(sandbox, &arguments));
    sandbox.finish(explain.envs(variables.iter().copied())).succeeded().json()
}

/// The result for a short job that repeats `step`.
fn explained(sandbox: &Sandbox, job: &str, step: &str, variables: &[(&str, &str)]) -> Value {
    explained_script(sandbox, &format!("{job} {} kernel:last sync", short_script(|_| step.into())), variables)
}

/// Gives each straggler's rank, its cause, and the milliseconds that it costs in a step.
fn stragglers(report: &Value) -> Value {
    let all = report["stragglers"].as_array().unwrap().iter();
    all.map(|it| json!([it["rank"], it["cause"], millis(&it["cost_ns"])])).collect()
}

/// Checks the verdict on a traced job that repeats [`STEP`], and where each rank's time goes.
#[track_caller]
fn assert_that_the_host_of_rank_1_is_late(report: &Value, ranks: usize) {
    let step = &report["step"];
    assert_eq!(stragglers(report), json!([[1, "host", 60.0]]), "{step}{}", report["stragglers_unknown"]);
    assert_eq!(millis(&step["time_ns"]), 64.2);
    assert_eq!(step["traced_time_ns"], 64_200_000);
    let keys = ["compute_ns", "exposed_ns", "exposed_wait_ns", "copies_ns", "idle_ns"];
    let parts = step["ranks"].as_array().unwrap().iter().map(|rank| keys.map(|key| rank[key].as_u64().unwrap()));
    let (waiting, late) = ([4_000_000, 60_200_000, 60_000_000, 0, 0], [4_000_000, 200_000, 0, 0, 60_000_000]);
    assert_eq!(Vec::from_iter(parts), [waiting, late, waiting][..ranks]);
}

#[track_caller]
fn cause<'a>(report: &'a Value, kind: &str) -> &'a Value {
    let mut causes = report["causes"].as_array().unwrap().iter();
    causes.find(|it| it["kind"] == kind).unwrap_or_else(|| panic!("there is no {kind} in {}", report["causes"]))
}

pub fn warns_of(report: &Value, text: &str) -> bool {
    report["warnings"].as_array().unwrap().iter().any(|warning| warning.as_str().unwrap().contains(text))
}

#[test]
fn it_answers_while_the_job_runs_on_and_its_next_steps_work() {
    let sandbox = with_cupti();
    let job = format!("-n 3 {} say:ended", paced(&format!("{STEP} finish:go")).repeat(900));
    let running = sandbox
        .start(&mut on_virtual_clock(&sandbox, command(&sandbox, &format!("explain --for 2s --steps 4 -- JOB {job}"))));
    running.wait_for("the job runs on");
    std::fs::write(sandbox.path("go"), "").unwrap();
    let done = running.wait().succeeded();
    let lines: Vec<_> = done.out.lines().collect();
    assert!(
        lines[0].starts_with("Rank 1 is a straggler") && lines[0].contains("because its GPU sits idle"),
        "{}",
        done.out
    );
    assert!(lines.len() <= 24 && done.err.contains("ended") && !done.err.contains("warning"), "{done:?}");

    let report = sandbox.rangeshim("report --format json").succeeded().json();
    let step = &report["step"];
    assert_eq!(
        json!([step["steps"], step["settled"], step["series"][0]["op"], step["series"][0]["per_step"]]),
        json!([4, true, "allreduce", 1])
    );
    assert_that_the_host_of_rank_1_is_late(&report, 3);
    assert_eq!(lines.last(), Some(&"Read what comes before the launch in perform"));

    for (kind, selected) in [("compute", "AllReduce [ busy ] AllGather"), ("transfer", "[ All")] {
        let next = cause(&report, kind)["next"].as_str().unwrap();
        let selector = next.strip_prefix("rangeshim counters --select ").unwrap().split(' ').next().unwrap();
        sandbox.job(&format!("select={selector}"), &format!("-n 3 {}", STEP.repeat(3)));
        assert!(sandbox.timeline(0).contains(selected), "{}", sandbox.timeline(0));
    }
}

#[test]
fn a_group_is_selected_by_its_first_call_and_a_window_that_is_not_whole_gives_way() {
    let sandbox = with_cupti();
    let report =
        explained(&sandbox, "", "busy:2 allreduce:1000*2 sync 1/sleep:60 ( allreduce:100 allreduce:200 ) sync ", &[]);
    assert_eq!(report["step"]["series"][0]["selector"], "op=allreduce,size=400B,dtype=float32,nranks=2,comm=0,skip=2");

    let traces = std::path::Path::new(report["run"].as_str().unwrap()).join("traces");
    let file = rangeshim_protocol::files::with_extension(&traces, trace::WINDOW).unwrap().remove(0);
    let untraced = trace::Window { number: 99, ..trace::read(&file).unwrap() };
    std::fs::write(traces.join("later").with_extension(trace::WINDOW), serde_json::to_vec(&untraced).unwrap()).unwrap();
    assert_eq!(sandbox.rangeshim("report --format json").succeeded().json()["step"], report["step"]);
}

#[test]
fn a_short_job_is_explained_in_every_format_and_beside_another() {
    let sandbox = with_cupti();
    let report = explained(&sandbox, "", STEP, &[]);
    assert_that_the_host_of_rank_1_is_late(&report, 2);
    let run = report["run"].as_str().unwrap();
    let shown = |flags: &str| sandbox.rangeshim(&format!("report {flags}")).succeeded();
    let page = shown("--format html").out;
    let order = [
        "Rank 1 is a straggler",
        "<h2>Timeline of the whole measurement",
        "<h2>Causes",
        "<h2>One traced step",
        "<h2>GPU time per step</h2>",
        "Collectives, most exposed",
    ]
    .map(|it| page.find(it).unwrap());
    assert!(order.is_sorted());
    let events = shown("--format perfetto").json()["traceEvents"].take();
    assert!(
        ["busy", "waiting for peers"].iter().all(|name| events
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == *name))
    );
    assert!(shown("--format csv").out.contains("\n1,step,,,,,,,,,idle,"));
    let rows = shown(&format!("--compare {run} --format json")).json()["rows"].take();
    let step = rows.as_array().unwrap().iter().find(|row| row["subject"] == "step").unwrap();
    assert_eq!(step["ratio"], 1.0);
}

#[test]
fn a_slow_gpu_is_found_through_graphs_pipelines_threads_and_non_blocking_communicators() {
    let slower = "0/busy:2 1/busy:70 allgather:100 busy:2 allreduce:1000 sync ";
    // A `sync` waits for the kernels of both ranks, so both must have launched theirs, and neither its next.
    let on_one_gpu = slower.replace("sync", "meet sync");
    let graph = format!("capture {} endcapture", slower.replace("sync", ""));
    let stages =
        "0/busy:1 0/send:4:1 1/recv:4:0 1/busy:1*20 1/send:4:2 2/recv:4:1 2/busy:1 ".repeat(3) + "allreduce sync ";
    // The figures are the straggler's cost and the step's length, in milliseconds.
    let jobs = [
        (&graph[..], "replay sync ", "slow_kernels", 68.0, 72.2),
        ("-n 3", &stages, "more_work", 57.0, 62.7),
        ("-n 1 -g 2 -t", slower, "slow_kernels", 68.0, 72.2),
        ("-n 1 -g 2 -t -s", &on_one_gpu, "slow_kernels", 68.0, 72.2),
        // The all-gather is launched 20 ms after its call, so rank 0 waits only from then on.
        ("-b", slower, "slow_kernels", 50.0, 72.2),
    ];
    std::thread::scope(|scope| {
        for (job, step, cause, cost, length) in jobs {
            scope.spawn(move || {
                let report = explained(&with_cupti(), job, step, &[]);
                assert_eq!(
                    stragglers(&report),
                    json!([[1, cause, cost]]),
                    "{job}: {}{}",
                    report["step"],
                    report["warnings"]
                );
                assert_eq!(millis(&report["step"]["time_ns"]), length, "{job}");
                assert!(
                    report["step"]["series"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .any(|it| it["op"] == "allreduce" && it["per_step"] == 1)
                );
            });
        }
    });
}

#[test]
fn hosts_that_have_ended_their_communicators_long_before_their_gpus_are_done_are_waited_for() {
    let step = "sleep:15 0/busy:2 1/busy:300 allgather:100 busy:2 allreduce:1000 ";
    let report = explained_script(&with_cupti(), &format!("{} destroyearly sync", short_script(|_| step.into())), &[]);
    assert_eq!(stragglers(&report), json!([[1, "slow_kernels", 298.0]]), "{}", report["stragglers_unknown"]);
}

#[test]
fn without_a_whole_trace_it_says_why_and_tells_what_times_and_samples_of_the_hosts_can() {
    for (sandbox, variables, why) in [
        (Sandbox::new(), &[][..], "no usable CUPTI"),
        (with_cupti(), &[("CUPTI_DROPS", "1")], "records were dropped"),
        (with_cupti(), &[("CUPTI_LOSES", "1")], "do not fit the launches"),
        (with_cupti(), &[("CUPTI_TAKEN", "1")], "another tool is attached"),
        (with_cupti(), &[("CUPTI_VERSION", "130000")], "can crash a job as it detaches"),
    ] {
        let report = explained(&sandbox, "", STEP, variables);
        assert!(warns_of(&report, why) && field(&report, "step").is_null() && report["next"].is_string(), "{report}");
        assert_eq!(stragglers(&report), json!([[1, "host", 60.0]]), "{}", report["stragglers_unknown"]);
    }
}

/// The library then polls its events, and so its times are those of the real clock.
#[test]
fn with_one_hardware_queue_no_event_holds_it_up_and_all_calls_are_timed_with_or_without_a_trace() {
    let script =
        "0/send:4:1 1/recv:4:0 busy:2 allgather:100 1/sync 1/sleep:100 busy:2 allreduce:1000 sync ".repeat(300);
    for (sandbox, is_traced) in [(with_cupti(), true), (Sandbox::new(), false)] {
        let mut explain = command(&sandbox, &format!("explain --for 1s --stop-after --format json -- JOB {script}"));
        let report = sandbox.finish(explain.env("CUDA_DEVICE_MAX_CONNECTIONS", "1")).succeeded().json();
        let named =
            Vec::from_iter(report["stragglers"].as_array().unwrap().iter().map(|it| [&it["rank"], &it["cause"]]));
        assert_eq!(json!([named, report["step"].is_object()]), json!([[[1, "host"]], is_traced]), "{report}");
        let ops = BTreeSet::from_iter(report["timings"].as_array().unwrap().iter().filter_map(|it| it["op"].as_str()));
        assert_eq!(ops, ["allgather", "allreduce", "recv", "send"].into());
        assert!([0, 1].iter().all(|process| !sandbox.trace(*process).join("\n").contains("queue held")));
    }
}

#[test]
fn cupti_is_attached_and_detached_between_the_launches_of_a_job_that_is_nearly_always_inside_one() {
    let sandbox = with_cupti();
    let slow_launches = sandbox.compile("slow_launches.c", "slow_launches.so", &[]);
    let variables = [("LD_PRELOAD", slow_launches.to_str().unwrap()), ("CUPTI_SLOW_CALLS", "20000")];
    let arguments = format!("explain --format json -- JOB {} sync", "kernel:a*4 allgather allreduce ".repeat(30));
    let report = sandbox.finish(command(&sandbox, &arguments).envs(variables)).succeeded().json();
    assert_eq!(report["step"]["ranks"].as_array().map(Vec::len), Some(2), "{}", report["warnings"]);
}

#[test]
fn the_jobs_own_profiler_keeps_its_records_whether_it_comes_before_during_or_after_a_window() {
    for when in ["PROFILES_BEFORE", "PROFILES_DURING", "PROFILES_AFTER"] {
        let sandbox = with_cupti();
        let profiler = sandbox.compile("own_profiler.c", "profiler.so", &[CUDA, "libcupti.so.13"]);
        let ending = "0/await:profiling0 1/await:profiling1 kernel:last sync";
        let arguments = format!("explain -- JOB {} {ending}", STEP.repeat(30));
        let done =
            sandbox.finish(command(&sandbox, &arguments).env("LD_PRELOAD", &profiler).env(when, "1")).succeeded();
        assert_eq!(done.err.matches("profiled to the end").count(), 2, "{when}: {done:?}");
        if when != "PROFILES_AFTER" {
            done.said_once("the job uses CUPTI itself");
        }
    }
}

/// Asks a running job through its policy file to explain `steps` steps, and returns the report.
fn explained_through_the_policy_file(steps: u32) -> Value {
    let sandbox = with_cupti();
    sandbox.rangeshim("policy set policy --select send").succeeded();
    let job = format!("run --out run --policy policy -- JOB say:ready {}", paced(STEP).repeat(900));
    let running = sandbox.start(&mut on_virtual_clock(&sandbox, command(&sandbox, &job)));
    running.wait_for("ready");
    sandbox.rangeshim(&format!("policy set policy --explain --for 1s --steps {steps}")).succeeded();
    assert_eq!(sandbox.rangeshim("policy show policy --format json").json()["explain"], steps.to_string());
    let report = || sandbox.rangeshim("report run --format json");
    eventually(|| report().json()["step"]["ranks"][1].is_object(), || report().out);
    let report = report().json();
    assert_eq!(report["step"]["steps"], steps);
    report
}

#[test]
fn a_running_job_is_explained_through_its_policy_file() {
    assert_that_the_host_of_rank_1_is_late(&explained_through_the_policy_file(4), 2);
}

#[test]
fn two_steps_show_which_gpu_is_idle() {
    let step = &explained_through_the_policy_file(2)["step"];
    let idle = [0, 1].map(|rank| step["ranks"][rank]["idle_ns"].as_u64().unwrap());
    assert!(idle[1] > idle[0], "{step}");
}

#[test]
fn two_nodes_give_one_answer_and_can_stop_after_it() {
    let sandbox = with_cupti();
    let meeting = format!("explain-{}", std::process::id());
    let script = format!("yield {STEP}").repeat(900);
    let nodes = [0, 1].map(|rank: u32| {
        let arguments = format!("explain --for 1s --out run --stop-after --format json -- JOB -m {meeting} {script}");
        let slurm = [
            ("SLURM_PROCID", &rank.to_string()[..]),
            ("SLURM_NTASKS", "2"),
            ("SLURM_STEP_NUM_TASKS", "2"),
            ("SLURM_JOB_ID", "7"),
            ("SLURM_STEP_ID", "0"),
        ]
        .map(|(name, value)| (name, value.to_owned()));
        sandbox.start(on_virtual_clock(&sandbox, command(&sandbox, &arguments)).envs(slurm))
    });
    let [first, second] = nodes.map(|node| node.wait().succeeded());
    assert_that_the_host_of_rank_1_is_late(&first.json(), 2);
    assert_eq!(second.out, "");
    sandbox.assert_no_rank_is_left("run");
}

#[test]
fn a_job_with_nothing_to_watch_and_bad_flags_are_errors_that_name_the_cause() {
    let sandbox = with_cupti();
    for (arguments, cause) in [
        ("explain -- true", "no process of the job made an NCCL communicator"),
        ("explain -- JOB allreduce", "Give it more steps"),
        ("explain --steps 0 -- true", "1..=100"),
        ("explain --cupti nowhere -- true", "bad --cupti"),
        ("policy set policy --explain --select send", "cannot be used with"),
        ("policy set policy --steps 3", "--explain"),
    ] {
        sandbox.rangeshim(arguments).failed_with(cause);
    }
}

#[test]
fn a_job_with_no_step_is_told_so_and_nobody_is_blamed() {
    let sandbox = with_cupti();
    // The first call may come before the watch has begun.
    let script = "broadcast sync sleep:1500 allreduce sync sleep:50 gather sync";
    let done = sandbox.finish(&mut command(&sandbox, &format!("explain -- JOB {script}"))).succeeded();
    assert!(done.out.contains("No repeating step") && done.out.contains("Cannot check for stragglers"), "{}", done.out);
}

#[test]
fn a_run_that_has_lost_its_times_or_traces_is_not_taken_for_one_that_ended_early() {
    let sandbox = with_cupti();
    let run = explained(&sandbox, "", STEP, &[])["run"].take();
    // The times alone still give an answer.
    for (folder, cause, has_an_answer) in
        [("times", "times/ has been lost", false), ("traces", "their files in traces/ are missing", true)]
    {
        let (place, aside) = (std::path::Path::new(run.as_str().unwrap()).join(folder), sandbox.path(folder));
        std::fs::rename(&place, &aside).unwrap();
        let done = sandbox.rangeshim("report").said_once(cause);
        assert!((done.code == 0) == has_an_answer && !done.err.contains("the job ended"), "{done:?}");
        std::fs::rename(&aside, &place).unwrap();
    }
}

#[test]
fn ranks_that_ended_before_they_saved_a_trace_are_not_said_to_have_launched_no_kernel() {
    let sandbox = with_cupti();
    let run = explained(&sandbox, "", STEP, &[])["run"].take();
    let traces = std::path::Path::new(run.as_str().unwrap()).join(trace::FOLDER);
    for file in rangeshim_protocol::files::with_extension(&traces, trace::TRACE).unwrap() {
        std::fs::remove_file(file).unwrap();
    }
    let done = sandbox.rangeshim("report").succeeded().said_once("traces/ have not been saved");
    assert!(done.out.starts_with("Rank 1 is a straggler") && !done.err.contains("launched a kernel"), "{done:?}");
}

#[test]
fn times_alone_name_the_root_of_waits_through_crossed_groups_and_none_of_its_victims() {
    let step = "3/sleep:60 use:1 allreduce:10 use:2 allreduce:20 sync ".repeat(12);
    let report = timed_exactly(&Sandbox::new(), "", &format!("-n 4 cut:1:2 cut:2:2 {step}"));
    let late: BTreeSet<_> =
        report["timings"].as_array().unwrap().iter().filter_map(|it| it["late_ranks"].as_str()).collect();
    assert_eq!((stragglers(&report), late), (json!([[3, "unknown", 60.0]]), ["3"].into()));
}

#[test]
fn a_series_selector_counts_the_calls_of_other_series_that_it_matches() {
    let picked = |step: &dyn Fn(usize) -> String| {
        let (sandbox, script) = (with_cupti(), Vec::from_iter((0..30).map(step)).join(" "));
        let report = explained_script(&sandbox, &short_script(step), &[]);
        let selector = report["step"]["series"][0]["selector"].as_str().unwrap().to_owned();
        sandbox.rangeshim(&format!("run --select {selector} -- JOB {script}")).succeeded();
        let range = &sandbox.rangeshim("report --format json").json()["ranges"][0];
        (range["calls"].as_u64().unwrap(), range["size"].as_u64().unwrap())
    };
    let group = |_| "allreduce:100*3 gather sync 1/sleep:60 ( allreduce:100 allreduce:200 ) sync".to_owned();
    assert_eq!(picked(&group), (2, 400));
    let length = |at: usize| 800 + (230 + at * at * 37) % 499;
    let (_, size) = picked(&|at| format!("allreduce:1000 gather sync 1/sleep:60 allreduce:{} reduce sync", length(at)));
    assert!((0..30).any(|at| 4 * length(at) == size as usize) && size != 4000, "{size}");
}

#[test]
fn ranks_that_no_call_links_to_rank_0_are_named() {
    let sandbox = with_cupti();
    let step = "busy:60 allreduce:10 allgather:20 sync ";
    assert!(warns_of(&explained(&sandbox, "-n 4 cut:1:2 use:1", step, &[]), "links ranks 2-3 to rank 0"));
    assert!(!warns_of(&explained(&sandbox, "-n 4", step, &[]), "links ranks"));
}

#[test]
fn a_table_that_leaves_out_ranks_says_how_it_chose() {
    let sandbox = with_cupti();
    explained(&sandbox, "-n 5", STEP, &[]);
    let sentence = "Shown are the straggler, and a sample from least to most exposed. --format json has all 5 ranks.";
    let out = sandbox.rangeshim("report").succeeded().out;
    assert!(out.contains(sentence), "{out}");
}

#[test]
fn a_running_job_is_not_said_to_have_lost_the_traces_that_it_has_yet_to_save() {
    let sandbox = with_cupti();
    let arguments = format!("explain {BRIEFLY} --out run -- JOB {} await:stop", short_script(|_| STEP.into()));
    let running = sandbox.start(&mut on_virtual_clock(&sandbox, command(&sandbox, &arguments)));
    running.wait_for("the result is complete");
    for file in rangeshim_protocol::files::with_extension(&sandbox.path("run/traces"), trace::TRACE).unwrap() {
        std::fs::remove_file(file).unwrap();
    }
    let done = sandbox.rangeshim("report run").said_once("have not finished tracing yet");
    assert!(!done.err.contains("lost"), "{done:?}");
    std::fs::write(sandbox.path("stop"), "").unwrap();
    running.wait();
}

#[test]
fn the_answer_for_a_job_that_hangs_ends_by_pointing_at_the_hang() {
    for steps in [0, 30] {
        let sandbox = with_cupti();
        let script = format!("{} 1/await:never allreduce sync", STEP.repeat(steps));
        let done = sandbox.finish(&mut command(&sandbox, &format!("explain --stall-timeout 2s -- JOB {script}")));
        assert_eq!(done.code, 124, "{done:?}");
        assert!(done.err.ends_with("`rangeshim status` diagnoses the hang\n"), "{done:?}");
        let last_line = done.out.lines().last().unwrap_or_default();
        assert!(steps == 0 || last_line.starts_with("rangeshim status /"), "{done:?}");
    }
}
