//! `rangeshim nsys`. The real one records NVTX with no GPU, so there the window is marked by that.

use rustix::process::Signal;

use crate::nodes;
use crate::support::{JOB, Sandbox, fixture};

/// A program that answers as nsys does, and then runs the job and writes an output with this extension.
pub fn imitation(sandbox: &Sandbox, extension: &str) {
    let script = format!(
        "#!/bin/bash\n[ $1 = --version ] && exec echo NVIDIA Nsight Systems version 2025.3\n\
         until [[ $1 == --output=* ]]; do shift; done\necho . > ${{1#*=}}.{extension}; shift\n\
         NSYS_PROFILING_SESSION_ID=1 exec \"$@\"\n"
    );
    // A file that this process has open for writing cannot be run by a thread that forks meanwhile.
    sandbox.finish(sandbox.command("sh").args(["-c", "printf %s \"$0\" > nsys; chmod +x nsys", &script])).succeeded();
}

#[test]
fn the_flags_are_lean_and_leave_the_job_running() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "none");
    let line = |flags: &str| sandbox.rangeshim(&format!("nsys --nsys ./nsys --dry-run {flags} -- JOB"));
    let usual = line("--select send").succeeded().out.replace('\'', "");
    let lean = "--trace=cuda,nvtx --sample=none --cpuctxsw=none --capture-range-end=stop --kill=none --capture-range=cudaProfilerApi";
    assert!(usual.contains(lean) && usual.contains("RANGESHIM_RANKS=all"), "{usual}");
    let more = line("--select send --gpu-metrics --nsys-arg=--sample=process-tree").succeeded().out;
    assert!(more.contains("--gpu-metrics-devices") && !more.contains("--sample=none"));
    line("--select send,count=2").failed_with("span= to make the window longer");
    line("--select send --nsys-arg=--kill=sigterm").failed_with("cannot give --kill");
}

#[test]
fn each_launch_in_the_window_has_its_label_and_a_missing_report_is_a_failure() {
    for (extension, cause) in
        [("nsys-rep", None), ("qdstrm", Some("QdstrmImporter")), ("none", Some("has written no report"))]
    {
        let sandbox = Sandbox::new();
        imitation(&sandbox, extension);
        let done = sandbox
            .rangeshim("nsys --nsys ./nsys --select reduce,span=2 -- JOB reduce ( gather scatter ) reduce gather");
        assert_eq!(sandbox.labelled_timeline(1), "< < [ < Reduce > > > < Gather > < Reduce > ] Gather");
        assert!(sandbox.trace(0).contains(&"push gather 8B float32 peer=0 comm=0 seq=1 and 1 more".into()));
        match cause {
            Some(cause) => _ = done.failed_with(cause),
            None => assert!(done.succeeded().out.contains("Nsight Systems report: ")),
        }
    }
}

/// An nsys in `target` that leaves streams, and beside it an importer that runs this script.
fn with_importer(script: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "qdstrm");
    let install = "mkdir host target; mv nsys target; cd host; printf %s \"$0\" > QdstrmImporter; chmod +x *";
    sandbox.finish(sandbox.command("sh").args(["-c", install, &format!("#!/bin/sh\n{script}\n")])).succeeded();
    sandbox
}

const COPY: &str = "cp $2 ${2%.*}.nsys-rep";
const STOPPING: &str = "nsys --nsys target --stop-after --format json --select reduce";
const ENDLESS: &str = "reduce await:never";

#[test]
fn a_stream_ends_the_wait_and_is_imported_for_every_task() {
    for ranks in ["all", "1"] {
        let sandbox = with_importer(COPY);
        let mut done = nodes::ended(nodes::tasks(&sandbox, &[], &format!("{STOPPING} --ranks {ranks}"), ENDLESS));
        // The imitation writes a stream also where no window has opened.
        assert_eq!(done.remove(0).succeeded().json()["nsys_reports"].as_array().unwrap().len(), 3);
    }
}

#[test]
fn an_importer_that_fails_says_why_and_leaves_the_stream_and_no_half_report() {
    let sandbox = with_importer(&format!("{COPY}; echo libdw.so.1: cannot open >&2; exit 127"));
    let done = sandbox.rangeshim(&format!("{STOPPING} --out run -- JOB {ENDLESS}"));
    let done = done.failed_with("could not make a report of").said_once("libdw.so.1").said_once("status 127");
    let left: Vec<_> = sandbox.path("run/nsys").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(matches!(&left[..], [only] if only.extension().unwrap() == "qdstrm"), "{left:?} after {done:?}");
}

#[test]
fn the_import_waits_for_the_end_of_a_job_that_runs_on_and_can_be_interrupted() {
    let sandbox = with_importer(&format!("{COPY}; echo importing; exec sleep 987"));
    let running =
        sandbox.start(&mut sandbox.rangeshim_command("nsys --nsys target --select reduce -- JOB reduce await:go"));
    running.wait_for("to be imported at the end, and the job runs on");
    assert!(!running.printed().contains("importing"));
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait_for("importing");
    running.signal(Signal::TERM);
    running.wait().failed_with("could not make a report of");
}

#[test]
fn a_report_that_is_there_before_any_rank_is_no_result() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "nsys-rep");
    let mut command = sandbox.rangeshim_command("nsys --nsys ./nsys --stop-after --select reduce -- sh -c");
    let done = sandbox.finish(command.arg(format!("sleep 3; exec {JOB} {ENDLESS}"))).succeeded();
    assert!(done.out.contains("Nsight Systems report: "), "{done:?}");
}

#[test]
fn a_launch_of_overhead_that_wrote_no_report_has_no_figure() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "none");
    let done = sandbox.rangeshim("nsys --nsys ./nsys --overhead --format json --select allreduce -- JOB paced:100");
    let [unopened, window] = [2, 3].map(|at| done.json()["launches"][at].clone());
    assert!(unopened["name"] == "unopened" && unopened["steps_ratio"].is_f64(), "{unopened}");
    assert!(done.code == 1 && window["fault"] == "nsys wrote no report" && window["steps_ratio"].is_null(), "{done:?}");
}

#[test]
fn overhead_that_is_interrupted_shows_the_launches_that_have_ended() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "nsys-rep");
    let mut command = sandbox.rangeshim_command("nsys --nsys ./nsys --overhead --format json --select allreduce --");
    let job = format!("[[ $RANGESHIM_DIR == */window ]] && exec {JOB} say:held await:never; exec {JOB} paced:100");
    let running = sandbox.start(command.args(["bash", "-c", &job]));
    running.wait_for("held\n");
    running.signal(Signal::TERM);
    let done = running.wait().said_once("not every launch of the job has finished");
    let launches = done.json()["launches"].as_array().unwrap().clone();
    assert!(launches.iter().map(|launch| &launch["name"]).eq(["plain", "no-tracing", "unopened"]), "{done:?}");
    assert_eq!(done.code, 128 + Signal::TERM.as_raw());
}

#[test]
fn a_job_that_fails_is_named_and_gives_its_exit_code() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "none");
    let done = sandbox.rangeshim("nsys --nsys ./nsys --select reduce -- JOB exit:3");
    assert_eq!(done.said_once("the job failed, with exit code 3").code, 3);
}

#[test]
fn each_task_that_is_a_rank_owes_a_report() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "$([ $SLURM_PROCID = 2 ] || echo nsys-rep)");
    let mut done = nodes::ended(nodes::tasks(&sandbox, &[], "nsys --nsys ./nsys --select reduce", "reduce"));
    done.remove(0).failed_with("has written no report for task 2").said_once("has written no report");
}

/// Two ranks that are programs of their own: nsys does not follow a bare fork.
fn real(sandbox: &Sandbox, flags: &str, script: &str) -> std::process::Command {
    let nsys = std::env::var("REAL_NSYS").expect("ci/nsys sets REAL_NSYS");
    let mut command =
        sandbox.rangeshim_command(&format!("nsys --nsys {nsys} --marker nvtx --format json {flags} -- bash -c"));
    let rank = format!("{} {JOB} 2 {script}", fixture("rank").display());
    command
        .arg(format!("RANK=1 {rank} & RANK=0 {rank} && wait"))
        .env_remove("NVTX_INJECTION64_PATH")
        .env("TMPDIR", sandbox.path(""));
    command
}

#[test]
#[ignore = "needs Nsight Systems"]
fn the_real_window_holds_both_ranks_labels_and_is_saved_while_the_job_runs_on() {
    let sandbox = Sandbox::new();
    let script = "reduce reduce sync sleep:300 gather sync sleep:300 reduce reduce await:go say:ended";
    let running = sandbox.start(&mut real(&sandbox, "--select reduce,skip=1,span=2", script));
    running.wait_for("and the job runs on");
    std::fs::write(sandbox.path("go"), "").unwrap();
    let done = running.wait().succeeded();
    assert_eq!(done.err.matches("ended\n").count(), 2, "{}", done.err);
    let export = format!("{} export --type json --output events.json", std::env::var("REAL_NSYS").unwrap());
    sandbox.finish(sandbox.line(&export).arg(done.json()["nsys_reports"][0].as_str().unwrap())).succeeded();
    let events = std::fs::read_to_string(sandbox.path("events.json")).unwrap();
    let count = |label: &str| events.matches(&format!("float32 peer=0 comm=0 seq={label}")).count();
    assert_eq!([count("0"), count("2"), count("4")], [0, 2, 0]);
}

#[test]
#[ignore = "needs Nsight Systems"]
fn the_real_one_still_gets_the_jobs_own_ranges_while_a_layer_selects_by_them() {
    let sandbox = Sandbox::new();
    let script = "push:a reduce pop sync push:b reduce sync sleep:300 push:inner gather pop sync sleep:300 reduce pop push:c reduce";
    let mut nsys = real(&sandbox, "--select layer=b,reduce,span=2", script);
    let result = sandbox.finish(nsys.env_remove("NVTX_INJECTION64_PATH")).succeeded().json();
    assert_eq!(result["ranges"][0]["layers"], serde_json::json!(["b"]));
    let export = format!("{} export --type json --output events.json", std::env::var("REAL_NSYS").unwrap());
    sandbox.finish(sandbox.line(&export).arg(result["nsys_reports"][0].as_str().unwrap())).succeeded();
    let events = std::fs::read_to_string(sandbox.path("events.json")).unwrap();
    assert_eq!(["\"inner\"", "seq=2, layer inner"].map(|label| events.matches(label).count()), [2, 2]);
}

#[test]
#[ignore = "needs Nsight Systems"]
fn the_real_cost_of_each_feature_is_measured() {
    let sandbox = Sandbox::new();
    let done =
        sandbox.finish(&mut real(&sandbox, "--select allreduce,skip=5 --overhead", "paced:150")).succeeded().json();
    let launches = done["launches"].as_array().unwrap();
    assert!(launches.iter().take(4).map(|launch| &launch["name"]).eq(["plain", "no-tracing", "unopened", "window"]));
    let is_whole =
        |launch: &serde_json::Value| ["start_up_s", "steps_ratio", "export_s"].iter().all(|key| launch[key].is_f64());
    assert!(launches.len() == 10 && launches.iter().all(is_whole) && done["virtual_machine"].is_boolean(), "{done}");
}

#[test]
fn an_old_nsys_gets_its_own_flag_and_none_waits_for_detached_processes() {
    let sandbox = Sandbox::new();
    imitation(&sandbox, "none");
    sandbox.finish(&mut sandbox.line("sed -i s/2025.3/2023.1.2/ nsys")).succeeded();
    let line = sandbox.rangeshim("nsys --nsys ./nsys --dry-run --select send --gpu-metrics -- JOB").succeeded().out;
    assert!(line.contains("--gpu-metrics-device=all") && line.contains("--wait=primary"), "{line}");
}

#[test]
fn doctor_passes_only_an_nsys_that_gives_a_report() {
    for (importer, status) in [(COPY, "ok"), ("echo libdw.so.1 is missing; exit 1", "failed")] {
        let checks = with_importer(importer).rangeshim("doctor --format json --nsys target").json();
        let check = checks["checks"].as_array().unwrap().iter().find(|check| check["name"] == "nsys").unwrap();
        assert!(
            check["status"] == status && check["found"].to_string().contains("libdw") == (status == "failed"),
            "{check}"
        );
    }
}
