//! `rangeshim counters`, over a stand-in for CUPTI that takes a pass for each metric.

use serde_json::{Value, json};

use crate::support::{CUDA, Done, JOB, Sandbox};
use crate::timing::on_virtual_clock;

pub const TWO: &str = "--metrics dram__bytes_read.sum,lts__t_bytes.sum";

/// A sandbox whose CUDA toolkit is the stand-in CUPTI.
pub fn with_cupti() -> Sandbox {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("lib64")).unwrap();
    std::fs::rename(sandbox.compile("cupti.c", "libcupti.so.13", &[CUDA]), sandbox.path("lib64/libcupti.so.13"))
        .unwrap();
    sandbox
}

pub fn counters(sandbox: &Sandbox, variables: &[(&str, &str)], arguments: &str) -> Done {
    let mut command = sandbox.rangeshim_command(&format!("counters --format json {arguments}"));
    sandbox.finish(command.env("CUDA_HOME", sandbox.path("")).envs(variables.iter().copied()))
}

/// The report of `counters` with the job on the virtual clock. On the real one, a busy machine can make a pass look as
/// if it had waited, and its figures are then withheld.
pub fn counted_exactly(sandbox: &Sandbox, arguments: &str) -> Value {
    let command = sandbox.rangeshim_command(&format!("counters --format json {arguments}"));
    sandbox.finish(on_virtual_clock(sandbox, command).env("CUDA_HOME", sandbox.path(""))).succeeded().json()
}

pub fn occurrences(report: &Value) -> Value {
    report["ranges"].as_array().unwrap().iter().map(|range| range["counters"]["occurrences"].clone()).collect()
}

pub fn names(range: &Value) -> Vec<&str> {
    range["metrics"].as_array().unwrap().iter().map(|metric| metric["name"].as_str().unwrap()).collect()
}

fn cupti_calls(sandbox: &Sandbox, process: u32) -> String {
    sandbox.trace(process).iter().filter_map(|line| line.strip_prefix("cupti")).collect::<String>().trim().into()
}

#[test]
fn each_pass_takes_an_occurrence_and_links_get_a_configuration_of_their_own() {
    let sandbox = with_cupti();
    let done = counters(&sandbox, &[], "--select reduce,skip=1 --metrics pcie,dram -- JOB 0/say:hello reduce*8");
    let range = done.succeeded().said_once("hello").json()["ranges"][0].clone();
    assert_eq!(sandbox.timeline(0), format!("Reduce {}Reduce", "[ Reduce ] ".repeat(6)));
    assert_eq!(
        names(&range)[2..],
        ["pcie__read_bytes.sum", "pcie__write_bytes.sum", "dram__bytes_read.sum", "dram__bytes_write.sum"]
    );
    assert!(range["metrics"].as_array().unwrap().iter().all(|metric| metric["value"] == 100));
    assert_eq!((&range["passes"], &range["label"]), (&json!(6), &json!("reduce 4B float32 peer=0 comm=0 #1 rank=0")));
    assert_eq!(range["kernels"], json!([{"name": "ncclDevKernel_Reduce_standin", "launches": 1}]));
    assert_eq!([0, 1].map(|rank| cupti_calls(&sandbox, rank)), ["initialize enable disable enable disable", ""]);
    assert_eq!(sandbox.rangeshim("report --format json").json()["ranges"][0], range);
}

#[test]
fn passes_come_only_from_the_same_work() {
    let step = |script: &str| script.repeat(6);
    for (select, script, expected) in [
        ("reduce", step("reduce:1 reduce:2 "), json!([[0, 2]])),
        ("reduce", "init reduce use:1 reduce use:0 reduce".into(), json!([[0, 2]])),
        ("reduce,skip=1,every=3", step("reduce*2 "), json!([[1, 4]])),
        ("reduce,count=2", step("reduce "), json!([[0, 1], [2, 3]])),
        ("kernel=*gemm", "kernel:gemm wide:gemm kernel:sgemm kernel:gemm".into(), json!([[0, 3]])),
        (
            "reduce,span=2",
            "reduce gather reduce reduce scatter reduce ".to_owned() + &step("reduce gather reduce "),
            json!([[0, 4]]),
        ),
        (
            "reduce",
            "( gather:1 reduce ) ( gather:2 reduce ) ".to_owned() + &step("( gather:1 reduce ) "),
            json!([[0, 2]]),
        ),
        ("reduce", "capture reduce kernel:gemm endcapture replay*3".into(), json!([[0, 1]])),
        ("app", step("start reduce stop "), json!([[0, 1]])),
        ("gather;reduce", step("reduce gather "), json!([[0, 1], [0, 1]])),
    ] {
        let report =
            counters(&with_cupti(), &[], &format!("--select {select} {TWO} -- JOB {script}")).succeeded().json();
        assert_eq!(occurrences(&report), expected, "{select} in {script}");
    }
    let growing: String = (1..12).map(|more| format!("reduce gather*{more} reduce ")).collect();
    counters(&with_cupti(), &[], &format!("--select reduce,span=2 {TWO} -- JOB {growing}")).failed_with("set every=");
}

#[test]
fn several_results_have_a_median_and_a_spread() {
    let (sandbox, script) = (with_cupti(), "start kernel:a*3 stop start kernel:a*8 stop start kernel:a stop");
    let report = counters(&sandbox, &[], &format!("--select app,count=3 --metrics lts__t_bytes.sum -- JOB {script}"));
    let spread = json!([{"name": "lts__t_bytes.sum", "median": 300, "min": 100, "max": 800, "unit": "byte"}]);
    assert_eq!(report.succeeded().json()["summaries"][0]["metrics"], spread);
    let shown = sandbox.rangeshim("report").out;
    assert!(
        shown.contains("app rank=0, over 3 results") && shown.contains("lts__t_bytes.sum     300  100  800  byte"),
        "{shown}"
    );
}

#[test]
fn a_pass_begins_when_its_peer_has_arrived_and_the_late_peer_is_named() {
    let exchange = "( send:9:0 send:9:1 recv:9:0 recv:9:1 )";
    let late = ["allreduce", "( allreduce allreduce )", exchange].map(|call| format!("1/sleep:200 {call}"));
    for call in late.iter().map(String::as_str).chain(["( allreduce 1/sleep:200 )"]) {
        let script = format!("{call} sync 0/sleep:1 ").repeat(3);
        let range = &counters(&with_cupti(), &[], &format!("--select count=1 {TWO} -- JOB {script}"))
            .succeeded()
            .json()["ranges"][0];
        let counters = &range["counters"];
        assert_eq!((&counters["pass_waits_ns"], &counters["late_peer"]["rank"]), (&json!([0, 0]), &json!(1)), "{call}");
        assert_eq!(range["findings"][0]["rule"], "late_peer");
    }
}

#[test]
fn a_peer_that_is_still_making_the_communicator_at_the_first_pass_is_found_after_it() {
    let line = format!("--select allreduce {TWO} -- JOB {}", "1/sleep:200 allreduce sync 0/sleep:1 ".repeat(3));
    let report = counters(&with_cupti(), &[("STANDIN_SLOW_INIT", "1")], &line).succeeded().json();
    let counters = &report["ranges"][0]["counters"];
    assert_eq!((&counters["retakes"], &counters["pass_waits_ns"]), (&json!(1), &json!([0, 0])));
    assert_eq!(counters["late_peer"]["rank"], 1);
}

#[test]
fn a_pass_that_waited_is_taken_again_and_after_three_such_is_kept_and_flagged() {
    let sandbox = with_cupti();
    let late = "1/sleep:2500 allreduce sync ";
    let line = |script: String| format!("--select allreduce {TWO} -- JOB allreduce sync {script}");
    let once = counters(&sandbox, &[], &line(format!("{late} allreduce"))).succeeded().json();
    assert_eq!((occurrences(&once), &once["ranges"][0]["counters"]["retakes"]), (json!([[0, 2]]), &json!(1)));
    let always = counters(&sandbox, &[], &line(late.repeat(4))).succeeded().json();
    assert_eq!(
        (occurrences(&always), &always["ranges"][0]["counters"]["flags"]),
        (json!([[0, 4]]), &json!(["passes_disagree", "waited"]))
    );
    assert!(always["ranges"][0]["metrics"].as_array().unwrap().iter().all(|metric| metric["value"] == 100));
}

#[test]
fn the_figures_of_a_call_that_spun_are_null_in_json_and_in_no_other_view() {
    let sandbox = with_cupti();
    let script = "1/sleep:2500 allreduce:4096 sync ".repeat(4);
    let line = format!("--out run --select allreduce {TWO} -- JOB allreduce:4096 sync {script}");
    let range = counters(&sandbox, &[], &line).succeeded().json()["ranges"][0].take();
    let figures = range["figures"].as_array().unwrap().iter().map(|it| json!([it["name"], it["value"]]));
    assert_eq!(Value::from_iter(figures), json!([["l2_bytes_per_byte", null], ["sms", 4.0]]));
    for view in ["--format table", "--format csv", "--format html", "--compare run"] {
        let shown = sandbox.rangeshim(&format!("report run {view}")).succeeded().out;
        assert!(shown.contains("lts__t_bytes.sum") && !shown.contains("B/B"), "{shown}");
    }
    assert!(range["notes"].to_string().contains("left out"), "{range}");
}

#[test]
fn where_arrivals_cannot_tell_a_long_pass_is_flagged_and_a_short_one_is_in_doubt() {
    let report =
        counters(&with_cupti(), &[("STANDIN_ONE_GPU", "1")], &format!("--select reduce {TWO} -- JOB reduce:100000*2"));
    let counters = &report.succeeded().json()["ranges"][0]["counters"];
    assert_eq!(counters["pass_waits_ns"], json!([null, null]));
    assert!(counters["flags"].as_array().unwrap().iter().any(|flag| flag == "waited" || flag == "waiting_unknown"));
}

#[test]
fn stop_after_ends_with_the_result_and_keeps_the_launchers_last_words() {
    let sandbox = with_cupti();
    let script = format!("trap 'echo Traceback; exit 1' INT; echo started; {JOB} reduce*2 await:never");
    for (out, flags, result) in
        [("counters", format!("--cupti lib64 {TWO}"), "lts__t_bytes.sum"), ("run", String::new(), "started")]
    {
        let mut line =
            sandbox.rangeshim_command(&format!("{out} {flags} --out {out} --select reduce --stop-after -- bash -c"));
        let done = sandbox.finish(line.arg(&script)).succeeded();
        let all = format!("{}{}", done.out, done.err);
        assert!(done.out.contains(result) && all.contains("started") && !all.contains("Traceback"), "{done:?}");
        assert!(std::fs::read_to_string(sandbox.path(&format!("{out}/ending-0.log"))).unwrap().contains("Traceback"));
    }
}

#[test]
fn under_stop_after_a_slow_reader_gets_all_output_and_one_that_has_left_ends_the_job() {
    let sandbox = Sandbox::new();
    for (rest, printed) in [("seq 18000 | (sleep 3; wc -l)", "18000\n"), ("yes | head -1", "y\n")] {
        let line = format!("{} run --select reduce --stop-after -- {rest}", crate::support::RANGESHIM);
        assert_eq!(sandbox.finish(sandbox.command("sh").args(["-c", &line])).out, printed);
    }
}

#[test]
fn a_result_that_cannot_be_saved_or_is_gone_fails_the_run() {
    let sandbox = with_cupti();
    for (flags, script, cause) in [
        ("", format!("touch $RANGESHIM_DIR/counters; {JOB} reduce*4"), "error: counters cannot be saved"),
        (
            "--stop-after",
            format!("touch $RANGESHIM_DIR/counters; {JOB} reduce*4 await:never"),
            "error: counters cannot be saved",
        ),
        ("", format!("{JOB} reduce; rm -r $RANGESHIM_DIR/counters"), "the run directory has no result of them"),
    ] {
        let mut line =
            sandbox.rangeshim_command(&format!("counters --cupti lib64 --select reduce {flags} {TWO} -- bash -c"));
        sandbox.finish(line.arg(script)).failed_with(cause);
    }
}

#[test]
fn ranks_collect_together_on_their_own_gpus_and_in_turn_on_a_shared_one() {
    let line = |job: &str| format!("--select reduce --ranks all {TWO} -- JOB {job} reduce*6");
    for job in ["-n 2", "-n 1 -g 2", "-n 1 -g 2 -t", "-b"] {
        assert_eq!(
            occurrences(&counters(&with_cupti(), &[], &line(job)).succeeded().json()),
            json!([[0, 1], [0, 1]]),
            "{job}"
        );
    }
    let report =
        counters(&with_cupti(), &[("STANDIN_ONE_GPU", "1")], &line(&"reduce sync ".repeat(8))).succeeded().json();
    assert!(
        [0, 1]
            .map(|rank| &report["ranges"][rank])
            .iter()
            .all(|it| it["flags"].to_string().contains("shared_gpu") && names(it).len() == 2)
    );
    assert_ne!(occurrences(&report)[0], occurrences(&report)[1]);
}

#[test]
fn the_result_comes_while_the_job_runs_on_unless_it_is_to_stop() {
    let sandbox = with_cupti();
    let line = format!("counters --cupti lib64 --select reduce {TWO}");
    let running = sandbox.start(&mut sandbox.rangeshim_command(&format!("{line} -- JOB reduce*2 await:go 0/exit:7")));
    running.wait_for("and the job runs on");
    assert!(running.printed().contains("lts__t_bytes.sum") && cupti_calls(&sandbox, 0).ends_with("disable"));
    std::fs::write(sandbox.path("go"), "").unwrap();
    assert_eq!(running.wait().code, 7);
    sandbox.rangeshim(&format!("{line} --stop-after --out run -- JOB reduce*2 await:never")).succeeded();
    sandbox.assert_no_rank_is_left("run");
    sandbox
        .rangeshim("run --select reduce,count=2 --stop-after -- JOB reduce*2 await:never")
        .succeeded()
        .said_once("2 ranges");
}

#[test]
fn as_the_tasks_of_a_step_one_prints_the_counters_of_all() {
    let sandbox = with_cupti();
    let line = format!("counters --cupti lib64 --format json --stop-after --select reduce --ranks 1-2 {TWO}");
    let done = crate::nodes::ended(crate::nodes::tasks(&sandbox, &[], &line, "reduce*2 await:never"));
    let [first, second, third] = <[Done; 3]>::try_from(done).unwrap().map(Done::succeeded);
    assert_eq!((occurrences(&first.json()), second.out + &third.out), (json!([[0, 1], [0, 1]]), String::new()));
}

#[test]
fn with_no_selector_the_busiest_collective_is_taken() {
    let done = counters(&with_cupti(), &[], &format!("{TWO} -- JOB {}", "gather reduce:64 ".repeat(5))).succeeded();
    assert_eq!(done.json()["ranges"][0]["label"], "reduce 256B float32 peer=0 comm=0 #2 rank=0");
}

#[test]
fn a_job_that_ends_early_gives_only_the_metrics_whose_passes_are_complete() {
    for ending in ["", "destroy", "0/kill"] {
        let done =
            counters(&with_cupti(), &[], &format!("--select reduce --metrics pcie -- JOB reduce*3 0/sync {ending}"));
        let range = done.failed_with("has 3 of its 4 passes: the job ended").json()["ranges"][0].clone();
        assert_eq!(names(&range), ["gpu__time_duration.sum", "sm__cycles_active.max"]);
        assert_eq!(range["counters"]["missing"], json!(["pcie__read_bytes.sum", "pcie__write_bytes.sum"]));
    }
}

#[test]
fn no_selector_is_blamed_when_the_counters_are_refused() {
    let refused = [("CUPTI_FAILS", "ProfilerGetCounterAvailability:26")];
    for ending in ["-- JOB reduce*9", "--stop-after -- JOB reduce*4 await:never"] {
        let selectors = "--select reduce,skip=1 --select reduce,skip=6";
        let report = counters(&with_cupti(), &refused, &format!("{selectors} {ending}"));
        let report = report.failed_with("another tool holds the GPU's counters").json();
        assert_eq!((&report["warnings"], report["errors"].as_array().unwrap().len()), (&json!([]), 1), "{report}");
    }
}

#[test]
fn each_fault_gives_its_cause_and_the_job_runs_to_its_end() {
    for (variable, value, flags, cause) in [
        ("CUPTI_FAILS", "ProfilerGetCounterAvailability:35", "", "--cap-add SYS_ADMIN"),
        ("CUPTI_FAILS", "RangeProfilerEnable:26", "", "another tool holds the GPU's counters"),
        ("CUPTI_FAILS", "RangeProfilerPushRange:7:2", "", "has 1 of its 5 passes: cuptiRangeProfilerPushRange gave"),
        ("CUPTI_FAILS", "RangeProfilerPopRange:7", "", "cuptiRangeProfilerPopRange gave CUPTI error 7"),
        ("CUPTI_FAILS", "RangeProfilerDecodeData:7", "", "cuptiRangeProfilerDecodeData gave"),
        ("CUPTI_VERSION", "22", "", "older than the CUPTI of CUDA 12.6"),
        ("", "", "--metrics nvltx__bytes.sum", "does not give `nvltx__bytes.sum`"),
        ("", "", "--ranks 0,5", "nothing from the chosen ranks 5"),
        ("", "", "--select send", "`op=send` matched nothing"),
    ] {
        let sandbox = with_cupti();
        let variables = [(variable, value)].into_iter().filter(|(name, _)| !name.is_empty()).collect::<Vec<_>>();
        counters(&sandbox, &variables, &format!("--select reduce {flags} -- JOB reduce*6 gather")).failed_with(cause);
        let calls = cupti_calls(&sandbox, 0);
        assert!(
            sandbox.timeline(0).ends_with("Reduce Gather")
                && calls.matches("enable").count() == calls.matches("disable").count()
        );
    }
    counters(&with_cupti(), &[], "--select reduce -- JOB -n 1 reduce*6").failed_with("its communicator has one rank");
}

#[test]
fn a_result_whose_counters_were_refused_is_not_called_complete() {
    let sandbox = with_cupti();
    let mut command = sandbox.rangeshim_command("counters --cupti lib64 --select reduce -- JOB reduce*6 await:go");
    let running = sandbox.start(command.env("CUPTI_FAILS", "RangeProfilerEnable:35"));
    running.wait_for("--stop-after would end it here");
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait().failed_with("may not read the GPU's counters").said_once("nothing more will be measured");
}

#[test]
fn bad_metrics_are_refused_before_the_launch_and_a_preset_loses_what_the_gpu_lacks() {
    let sandbox = with_cupti();
    for (flags, cause) in [
        ("--metrics dram__byte_read.sum", "did you mean `dram__bytes_read.sum`?"),
        ("--metrics launch__grid_size", "only `rangeshim ncu` can collect"),
        ("--cupti missing", "bad --cupti"),
    ] {
        counters(&sandbox, &[], &format!("--select reduce {flags} -- JOB reduce")).failed_with(cause);
        assert!(!sandbox.path("rangeshim-runs").exists());
    }
    let done = counters(&sandbox, &[], "--select reduce --metrics nvlink,lts__t_bytes -- JOB reduce*6").succeeded();
    assert_eq!(
        names(&done.json()["ranges"][0])[2..],
        ["avg", "max", "min", "sum"].map(|end| format!("lts__t_bytes.{end}"))
    );
    done.said_once("this GPU does not give nvltx__bytes_data_user.sum");
}

#[test]
fn paths_and_full_do_not_warn_of_what_only_some_gpus_have() {
    for preset in ["paths", "full"] {
        let line = format!("--select reduce --metrics {preset} -- JOB reduce*20");
        let warnings = counters(&with_cupti(), &[], &line).succeeded().json()["warnings"].to_string();
        // Every real GPU has this metric, and the stand-in lacks it.
        assert!(warnings.contains("sm__ctas_launched.sum"), "{warnings}");
        assert!(!["nvl", "aperture_device", "imc_miss"].iter().any(|name| warnings.contains(name)), "{warnings}");
    }
}

#[test]
fn the_jobs_own_cupti_comes_before_a_toolkits() {
    let sandbox = with_cupti();
    for folder in ["site/nvidia/cu13/lib", "site/nvidia/nccl/lib"] {
        std::fs::create_dir_all(sandbox.path(folder)).unwrap();
    }
    std::fs::copy(sandbox.path("lib64/libcupti.so.13"), sandbox.path("site/nvidia/cu13/lib/libcupti.so.13")).unwrap();
    std::fs::copy(sandbox.path("lib64/libcupti.so.13"), sandbox.path("libcupti.so.13")).unwrap();
    std::fs::copy(crate::support::NCCL, sandbox.path("site/nvidia/nccl/lib/libnccl.so.2")).unwrap();
    for (loaded, used) in [
        ("site/nvidia/nccl/lib/libnccl.so.2", "site/nvidia/cu13/lib/libcupti.so.13"),
        ("libcupti.so.13", "libcupti.so.13"),
    ] {
        let preload = sandbox.path(loaded);
        let done = counters(&sandbox, &[("LD_PRELOAD", preload.to_str().unwrap())], "--select reduce -- JOB reduce*5");
        assert_eq!(done.succeeded().json()["ranges"][0]["counters"]["cupti"], sandbox.path(used).to_str().unwrap());
    }
}

#[test]
fn the_first_task_waits_for_the_others_before_it_judges_the_result() {
    for (script, code) in [("1/kernel:gemm 1/sleep:500 1/kernel:gemm", 0), ("1/kernel:gemm 1/sleep:500", 1)] {
        let sandbox = with_cupti();
        let line = format!("counters --cupti lib64 --select kernel=gemm --ranks 1 {TWO}");
        let mut all = crate::nodes::tasks(&sandbox, &[], &line, &format!("reduce sync {script} 1/say:saved"));
        assert_eq!(all.remove(0).wait().code, code);
        assert!(all[0].printed().contains("saved"));
    }
}

#[test]
fn a_first_match_that_never_comes_again_is_named_and_in_the_end_given_up() {
    let sandbox = with_cupti();
    counters(&sandbox, &[], "--select reduce -- JOB reduce:1 reduce:64*50").failed_with("avoid it with skip= or size=");
    let script = format!("kernel:once {} await:never", "kernel:again*1000 ".repeat(17));
    counters(&sandbox, &[], &format!("--select kernel=* --stop-after -- JOB {script}")).failed_with("never came again");
}

#[test]
fn too_few_results_fail_a_rank_with_no_match_is_named_and_another_job_is_kept_out() {
    let sandbox = with_cupti();
    counters(&sandbox, &[], &format!("--select reduce,count=3 {TWO} -- JOB reduce*4"))
        .failed_with("only 2 of 3 results");
    let line = format!(
        "counters --cupti lib64 --out run --select kernel=gemm --ranks all {TWO} -- JOB 0/kernel:gemm*2 await:never"
    );
    let running = sandbox.start(&mut sandbox.rangeshim_command(&line));
    running.wait_for("has matched nothing yet on ranks 1");
    sandbox.rangeshim(&line).failed_with("already holds a run");
}

#[test]
fn a_limit_on_the_size_of_files_loses_the_result_and_not_the_job() {
    let limited = |bytes: u64| {
        let sandbox = with_cupti();
        let mut job = sandbox.preloaded(JOB, "select=reduce dir=run metrics=dram cupti=lib64");
        let script = ["gather", "0/say:ready", "await:go", "reduce*6"];
        let running = sandbox.start(job.env_remove("STANDIN_TRACE").args(script));
        running.wait_for("ready");
        // The limit comes only now, since the stand-ins' shared memory counts as a file.
        let limit = rustix::process::Rlimit { current: Some(bytes), maximum: None };
        let pid = rustix::process::Pid::from_raw(sandbox.journals("run")[0].origin.pid as i32);
        rustix::process::prlimit(pid, rustix::process::Resource::Fsize, limit).unwrap();
        std::fs::write(sandbox.path("go"), "").unwrap();
        running.wait().succeeded()
    };
    limited(512).said_once("counters cannot be saved");
    // Standard error is a file here, and now has no room for the warning either.
    assert!(!limited(0).err.contains("cannot be saved"));
}
