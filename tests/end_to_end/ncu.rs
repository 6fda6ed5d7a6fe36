//! `rangeshim ncu`, around an imitation of ncu's command line.

use std::fs;

use serde_json::json;

use crate::support::{Done, JOB, Sandbox, fixture};

fn ncu(sandbox: &Sandbox, variables: &[(&str, &str)], arguments: &str) -> Done {
    sandbox.finish(sandbox.rangeshim_command(&format!("ncu --ncu FAKE {arguments}")).envs(variables.iter().copied()))
}

/// The arguments of each launch of ncu.
fn launches(sandbox: &Sandbox) -> Vec<String> {
    fs::read_to_string(sandbox.path("ncu-launches.txt")).unwrap().lines().map(String::from).collect()
}

#[test]
fn the_result_goes_to_stdout_and_the_job_and_the_passes_to_stderr() {
    let sandbox = Sandbox::new();
    let done = ncu(
        &sandbox,
        &[("FAKE_PASSES", "2")],
        "--out run --select reduce,skip=1 -- JOB 0/say:hello reduce:256*2 await:never",
    );
    let done = done.succeeded().said_once("rank 0: pass 2");
    assert_eq!((done.err.matches("hello").count(), done.err.contains("==PROF==")), (2, false));
    insta::assert_snapshot!(done.out.replace(sandbox.path("").to_str().unwrap(), ""), @r"
    reduce 1KiB float32 peer=0 comm=0 #1 rank=0
      calls    1 on 2 ranks
      kernel   1 x ncclDevKernel_Reduce_standin
      protocol TREE LL, 1 channel
      group    ranks 0-1
      site     operation
      passes   2
      time     100ns for the range; the kernel's own time is not known
      note     only one of its 2 passes was checked for waiting; the others' counts may include busy-waiting for a peer
      note     its instruction count may include busy-waiting: ncu cannot detect a short wait for a peer, but `rangeshim counters` can
      finding  The LL protocol's flags double the bytes sent. LL suits small messages. If this one is large, check whether NCCL_PROTO forces LL. Evidence: NCCL chose LL.

      PCIe in       0.0977 B/B          from pcie__read_bytes.sum
      PCIe out      0.0977 B/B          from pcie__write_bytes.sum
      instructions  100 inst/KiB        from smsp__inst_executed.sum
      SMs held      1 SM                from NCCL's channels

      gpu__time_duration.sum   100  unit
      sm__cycles_active.max    100  unit
      smsp__inst_executed.sum  100  unit
      pcie__read_bytes.sum     100  unit
      pcie__write_bytes.sum    100  unit

    B/B is bytes moved per byte of payload. GB/s and % of peak are computed from the kernel's own time.

    Read raw durations, per-second and percent-of-elapsed metrics with care: they cover ncu's whole profiler range,
    which can be 100 times longer than the collective in it. Counts include any busy-waiting for a peer.

    Nsight Compute report: run/rank-0/profile.ncu-rep
    ");
    assert_eq!(sandbox.rangeshim("report run").out, done.out);
}

#[test]
fn the_flags_follow_from_what_was_asked() {
    let sandbox = Sandbox::new();
    let flags = |arguments: &str| ncu(&sandbox, &[], &format!("--dry-run {arguments} -- JOB")).succeeded().out;
    let usual =
        "--replay-mode app-range --target-processes all --clock-control none --nvtx --kill yes --launch-count 3 ";
    assert!(flags("--select send,count=2;recv").contains(usual));
    assert!(flags("--select send --lock-clocks").contains("--clock-control base"));
    assert!(flags("--select send --marker nvtx").contains("--nvtx --nvtx-include rangeshim/"));
    assert!(
        !flags("--select send --to-end").contains("--kill") && !flags("--select send,count=all").contains("--kill")
    );
    assert!(flags("--select send").contains("--import-sass no"));
    assert!(!flags("--select send --ncu-arg --import-source=yes").contains("--import-sass"));
    let mixed =
        flags("--select send --metrics speedoflight,set:nvlink,lts__t_bytes.sum --ncu-arg --cache-control=none");
    assert!(
        mixed.contains("--section SpeedOfLight --set nvlink --metrics lts__t_bytes.sum '--cache-control=none'"),
        "{mixed}"
    );
    assert!(!sandbox.path("ncu-launches.txt").exists() && !sandbox.path("rangeshim-runs").exists());
}

#[test]
fn a_preset_takes_the_chips_spelling_and_a_metric_that_cannot_be_listed_is_left_to_ncu() {
    let sandbox = Sandbox::new();
    let dry_run =
        |variable, metrics| ncu(&sandbox, &[variable], &format!("--dry-run --select send --metrics {metrics} -- JOB"));
    let gb202 = "gpu__time_duration sm__cycles_active smsp__inst_executed dram__bytes_op_read dram__bytes_op_write";
    assert!(
        dry_run(("FAKE_COUNTERS", gb202), "dram")
            .succeeded()
            .out
            .contains("dram__bytes_op_read.sum,dram__bytes_op_write.sum")
    );
    let source_metric = "memory_l2_theoretical_sectors_global";
    assert!(dry_run(("FAKE_NO_DRIVER", "1"), source_metric).succeeded().out.contains(source_metric));
    dry_run(("FAKE_VERSION", "2025.3"), source_metric).failed_with("is not a preset");
}

/// Rule 7.
#[test]
fn several_ranks_are_profiled_one_after_the_other_into_one_report() {
    for (list, ranks) in [("0,2", &[0, 2][..]), ("all", &[0, 1, 2]), ("local:1-2", &[1, 2])] {
        let sandbox = Sandbox::new();
        let report =
            ncu(&sandbox, &[], &format!("--out run --format json --select reduce --ranks {list} -- JOB -n 3 reduce*2"));
        let ranges = report.succeeded().json()["ranges"].as_array().unwrap().clone();
        assert!(
            ranges.iter().map(|range| &range["rank"]).eq(ranks)
                && ranges.iter().all(|range| range["metrics"][0]["value"] == 100)
        );
        assert_eq!(launches(&sandbox).len(), ranks.len());
        let marking: Vec<_> = sandbox.journals("run/rank-2").iter().map(|journal| journal.ranges.len()).collect();
        assert_eq!(marking, [0, 0, 1]);
    }
}

#[test]
fn each_range_gets_its_own_metrics_with_labels_or_without() {
    for marker in ["both", "profiler", "nvtx"] {
        let select = format!("--format json --marker {marker} --select gather,span=3;reduce");
        let report = ncu(&Sandbox::new(), &[], &format!("{select} -- JOB reduce gather*3")).succeeded().json();
        let values = [0, 1].map(|index| {
            (report["ranges"][index]["op"].clone(), report["ranges"][index]["metrics"][2]["value"].clone())
        });
        assert_eq!(values, [(json!("reduce"), json!(100)), (json!("gather"), json!(300))]);
    }
}

#[test]
fn what_the_gpu_lacks_is_dropped_from_a_preset_but_not_from_named_metrics() {
    let (sandbox, refuses) = (Sandbox::new(), [("FAKE_REFUSES", "nvltx__bytes.sum")]);
    let done =
        ncu(&sandbox, &refuses, "--format json --select reduce --metrics dram,nvlink,cache -- JOB reduce").succeeded();
    let report = done.json();
    let names: Vec<_> =
        report["ranges"][0]["metrics"].as_array().unwrap().iter().map(|metric| &metric["name"]).collect();
    assert_eq!(names[2..], ["dram__bytes_read.sum", "dram__bytes_write.sum", "lts__t_bytes.sum"]);
    assert!(
        ["nvlrx__bytes.sum", "l1tex__t_bytes.sum"].iter().all(|name| report["warnings"].to_string().contains(name))
    );
    assert_eq!(launches(&sandbox).len(), 2);
    ncu(&sandbox, &refuses, "--select reduce --metrics nvltx__bytes.sum -- JOB reduce")
        .failed_with("error: ncu: Unable to access");
    assert_eq!(launches(&sandbox).len(), 3);
}

#[test]
fn paths_counts_nvlink_and_does_not_warn_where_there_is_none() {
    let profile = |variables: &[(&str, &str)]| {
        let sandbox = Sandbox::new();
        let done = ncu(&sandbox, variables, "--format json --select reduce --metrics paths -- JOB reduce").succeeded();
        let report = done.json();
        assert!(!report["warnings"].to_string().contains("nvl") && !done.err.contains("nvlrx"), "{}", done.err);
        let has_nvlink = report["ranges"][0]["metrics"].to_string().contains("nvltx__bytes_data_user.sum");
        (has_nvlink, launches(&sandbox).len())
    };
    assert_eq!(profile(&[]), (true, 1));
    // This chip has no NVLink, so ncu does not list its counters.
    assert_eq!(profile(&[("FAKE_COUNTERS", "gpu__time_duration smsp__inst_executed")]), (false, 1));
    // This one has no active link, which ncu tells only at the range.
    assert_eq!(profile(&[("FAKE_REFUSES", "nvltx__bytes.sum")]), (false, 2));
}

#[test]
fn no_range_or_an_empty_one_is_a_failure_with_a_reason() {
    let sandbox = Sandbox::new();
    for (arguments, reason) in [
        ("--select send -- JOB reduce", "error: `op=send` matched nothing on rank 0: it ran reduce"),
        ("--select send --ranks all -- JOB reduce", "error: `op=send` matched nothing on rank 0"),
        ("--select reduce,skip=9 -- JOB reduce", "use skip=0 or less"),
        ("--select reduce --ranks 5 -- JOB reduce", "no process was rank 5: the ranks seen were 0-1, by RANK"),
        ("--select reduce -- true", "no process of the job made an NCCL communicator"),
        ("--select reduce -- JOB -n 1 reduce", "holds no GPU work: its communicator has one rank"),
        ("--select reduce --metrics lts__t_bytes.sum -- JOB reduce:0", "holds no GPU work: the call has no elements"),
        ("--select reduce -- JOB refused", "holds no GPU work: no kernel was launched in it"),
    ] {
        let shown = ncu(&sandbox, &[], arguments).failed_with(reason).out;
        assert!(!shown.contains("unit") && !shown.contains(".ncu-rep"), "{shown}");
    }
    ncu(&sandbox, &[("FAKE_ERROR", "ERR_NVGPUCTRPERM")], "--select reduce -- JOB")
        .failed_with("error: ncu: ERR_NVGPUCTRPERM")
        .said_once("--cap-add SYS_ADMIN");
}

#[test]
fn a_job_that_ncu_ends_as_a_range_opens_is_not_blamed_on_nccl_or_on_the_selectors() {
    let sandbox = Sandbox::new();
    let kills = sandbox.compile("killed_as_a_range_opens.c", "kills.so", &[]);
    let line = "--format json --select reduce,count=2;reduce,skip=2;gather -- JOB reduce*3 gather";
    let report = ncu(&sandbox, &[("LD_PRELOAD", kills.to_str().unwrap())], line).failed_with("error code").json();
    let errors = report["errors"].as_array().unwrap();
    assert!(errors.len() == 2 && errors[1].as_str().unwrap().contains("has no result from ncu"), "{errors:#?}");
    assert_eq!(report["warnings"], json!([]));
    assert!(!report.to_string().contains("no GPU work"), "{report:#}");
}

#[test]
fn a_mistyped_metric_is_refused_also_after_one_of_the_source_view() {
    ncu(&Sandbox::new(), &[], "--select reduce --metrics inst_executed,dram__byts.sum -- JOB reduce")
        .failed_with("ncu knows no metric `dram__byts.sum`");
}

#[test]
fn each_chosen_rank_gets_one_turn_however_many_passes_the_first_took() {
    let sandbox = Sandbox::new();
    ncu(&sandbox, &[("FAKE_PASSES", "2")], "--select reduce --ranks all -- JOB -n 3 reduce").succeeded();
    assert_eq!(launches(&sandbox).len(), 3);
}

#[test]
fn a_rank_that_the_job_lacks_is_not_launched_for_and_the_others_are_kept() {
    let sandbox = Sandbox::new();
    let done = ncu(&sandbox, &[], "--select reduce --ranks 1-4000000000 -- JOB reduce")
        .failed_with("nothing from the chosen ranks 2-4000000000");
    assert!(done.out.contains("rank=1") && done.out.contains("profile.ncu-rep"));
    assert_eq!(launches(&sandbox).len(), 1);
}

#[test]
fn one_selector_without_a_range_is_a_failure_and_too_few_ranges_are_a_warning() {
    let sandbox = Sandbox::new();
    let done = ncu(&sandbox, &[], "--select reduce;send -- JOB reduce").failed_with("error: `op=send` matched nothing");
    assert!(done.out.contains("profile.ncu-rep"));
    ncu(&sandbox, &[], "--select reduce,count=3 -- JOB reduce")
        .succeeded()
        .said_once("warning: `op=reduce,count=3` made only 1");
    ncu(&sandbox, &[], "--select reduce --ranks local:0,5,7 -- JOB reduce").failed_with("the chosen ranks local:5,7");
}

#[test]
fn a_failure_that_would_repeat_is_not_launched_again_for_each_rank() {
    let sandbox = Sandbox::new();
    ncu(&sandbox, &[], "--select send --ranks all -- JOB -n 4 reduce").failed_with("matched nothing");
    let refused = "--select reduce --ranks all --metrics lts__t_bytes.sum -- JOB -n 4 reduce";
    ncu(&sandbox, &[("FAKE_REFUSES", "lts__t_bytes.sum")], refused).failed_with("Unable to access");
    assert_eq!(launches(&sandbox).len(), 2);
}

#[test]
fn a_run_that_is_under_way_or_was_interrupted_reads_as_unfinished() {
    let sandbox = Sandbox::new();
    let running =
        sandbox.start(&mut sandbox.rangeshim_command("ncu --ncu FAKE --select send -- JOB say:ready await:never"));
    running.wait_for("ready");
    sandbox.rangeshim("report").failed_with("is unfinished");
    running.signal(rustix::process::Signal::INT);
    running.wait();
    assert!(!sandbox.rangeshim("report").failed_with("is unfinished").err.contains("matched nothing"));
}

#[test]
fn kernel_replay_keeps_nccl_out_and_warns_before_several_passes() {
    let sandbox = Sandbox::new();
    let job = "-- JOB reduce kernel:gemm reduce kernel:relu";
    let done =
        ncu(&sandbox, &[], &format!("--replay kernel --select kernel=*,count=2 --format json {job}")).succeeded();
    let labels = [0, 1].map(|index| done.json()["ranges"][index]["label"].clone());
    assert_eq!(labels, ["kernel gemm #0 rank=0", "kernel relu #1 rank=0"]);
    assert!(!done.err.contains("warning") && launches(&sandbox)[0].contains("--replay-mode kernel"));
    ncu(&sandbox, &[], &format!("--replay kernel --select kernel=* --metrics basic --dry-run {job}"))
        .said_once("restores GPU memory");
    let in_a_graph =
        "--replay kernel --select kernel=gemm,whole_graph -- JOB capture kernel:gemm reduce endcapture replay";
    ncu(&sandbox, &[], in_a_graph).failed_with("holds a whole CUDA graph");
}

#[test]
fn passes_that_chose_different_collectives_give_no_metric() {
    let sandbox = Sandbox::new();
    let resumes = format!("if [ -e checkpoint ]; then n=8; else n=4; fi; touch checkpoint; exec {JOB} reduce:$n");
    let mut command = sandbox.rangeshim_command("ncu --ncu FAKE --select reduce --metrics dram,pcie -- sh -c");
    let done = sandbox.finish(command.arg(resumes).env("FAKE_PASSES", "2")).failed_with("did not choose the same work");
    assert!(
        ["`reduce 16B", "`reduce 32B", "may write or resume checkpoints"].iter().all(|text| done.err.contains(text)),
        "{}",
        done.err
    );
    assert!(!done.out.contains("unit"));
}

#[test]
fn pytorchs_watchdogs_are_turned_off_under_ncu_alone_unless_the_user_set_them() {
    let sandbox = Sandbox::new();
    let line = ncu(&sandbox, &[("TORCH_NCCL_ENABLE_MONITORING", "1")], "--dry-run --select send -- JOB").out;
    assert!(line.contains("TORCH_NCCL_ASYNC_ERROR_HANDLING=0") && !line.contains("MONITORING"));
    assert!(!sandbox.rangeshim("run --dry-run -- JOB").succeeded().out.contains("TORCH"));
}

#[test]
fn ncu_is_found_in_cuda_home_past_an_impostor_on_path() {
    let sandbox = Sandbox::new();
    for (folder, program) in [("npm", "/bin/echo".into()), ("cuda/bin", fixture("ncu"))] {
        fs::create_dir_all(sandbox.path(folder)).unwrap();
        std::os::unix::fs::symlink(program, sandbox.path(folder).join("ncu")).unwrap();
    }
    let mut command = sandbox.rangeshim_command("ncu --dry-run --select send -- JOB");
    command.env("PATH", format!("{}:/bin", sandbox.path("npm").display())).env("CUDA_HOME", sandbox.path("cuda"));
    assert!(sandbox.finish(&mut command).succeeded().out.contains("cuda/bin/ncu --replay-mode"));
}

#[test]
fn a_dry_run_needs_no_profiler_on_this_machine() {
    let sandbox = Sandbox::new();
    let line = |flags: &str| sandbox.rangeshim(&format!("{flags} --dry-run --select send -- JOB"));
    let out = line("ncu --ncu /no/ncu --metrics dram,full,Occupancy").succeeded().said_once("no usable ncu").out;
    assert!(out.contains("/no/ncu --replay-mode") && out.contains("--set full --section Occupancy --metrics"), "{out}");
    let out = line("nsys --nsys /no/nsys").succeeded().said_once("no usable nsys").out;
    assert!(out.contains("/no/nsys profile"), "{out}");
    line("ncu --ncu /no/ncu --metrics darm").failed_with("bad --metrics");
    line("ncu --ncu /bin/echo").failed_with("is not Nsight Compute");
    line("nsys --nsys /bin/echo").failed_with("is not Nsight Systems");

    // These lines are printed whether or not the machine that runs the tests has the profilers.
    assert!(line("ncu").succeeded().out.contains("ncu --replay-mode"));
    assert!(line("nsys").succeeded().out.contains("nsys profile"));
}
