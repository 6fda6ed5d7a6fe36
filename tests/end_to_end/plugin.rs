//! The library as NCCL's profiler plugin, and the other plugins that it makes way for.

use serde_json::{Value, json};

use crate::counters::with_cupti;
use crate::support::{JOB, LIBRARY, Sandbox};

/// The stand-in runs the first with `TREE LL` on 1 channel, and the second with `RING SIMPLE` on 4.
const STEP: &str = "allreduce:4 allgather:100000 ";

fn choices(rows: &Value) -> Value {
    let mut all = Vec::from_iter(
        rows.as_array().unwrap().iter().map(|it| json!([it["op"], it["algorithm"], it["protocol"], it["channels"]])),
    );
    all.sort_by_key(Value::to_string);
    json!(all)
}

#[test]
fn rows_timings_and_ranges_have_nccls_own_choice_in_either_version_and_however_calls_are_launched() {
    let expected = json!([["allgather", "RING", "SIMPLE", 4], ["allreduce", "TREE", "LL", 1]]);
    for (version, form) in [("5", ""), ("4", ""), ("5", "-b"), ("5", "-n 1 -g 2")] {
        let sandbox = Sandbox::new();
        let run = |line: &str| {
            let mut command = sandbox.rangeshim_command(&format!("{line} -- JOB {form} {}", STEP.repeat(3)));
            sandbox.finish(command.env("STANDIN_PLUGIN_VERSION", version)).succeeded()
        };
        assert_eq!(choices(&run("list --format json").json()["collectives"]), expected, "{form}");
        for (line, key) in [("run --time", "timings"), ("run --select skip=2,count=2", "ranges")] {
            run(line);
            assert_eq!(choices(&sandbox.rangeshim("report --format json").json()[key]), expected, "{line} {form}");
        }
    }
}

#[test]
fn the_calls_of_a_group_and_a_reading_of_counters_get_theirs() {
    let sandbox = with_cupti();
    let listing = sandbox.rangeshim(&format!("list --format json -- JOB ( {STEP} )")).succeeded().json();
    assert_eq!(choices(&listing["collectives"])[0], json!(["allgather", "RING", "SIMPLE", 4]));
    sandbox.job("select=allreduce metrics=dram__bytes_read.sum cupti=lib64 dir=run", &STEP.repeat(9));
    assert!(sandbox.rangeshim("report run").out.contains("  protocol TREE LL, 1 channel\n  group    ranks 0-1\n"));
}

#[test]
fn a_reduction_of_bytes_gets_its_choice_although_nccl_has_no_name_for_the_type() {
    let script = "allreducebytes:4 allgather:100000 ".repeat(3);
    let listing = Sandbox::new().rangeshim(&format!("list --format json -- JOB {script}")).succeeded().json();
    assert_eq!(choices(&listing["collectives"])[1], json!(["allreduce", "TREE", "LL", 1]));
}

#[test]
fn a_symmetric_kernels_protocol_and_channels_are_unknown_in_every_view() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.rangeshim_command("ncu --ncu FAKE --select allreduce -- JOB allreduce:4096");
    let text = sandbox.finish(command.env("STANDIN_SYMMETRIC", "AGxLL_R")).succeeded().out;
    assert!(text.contains("  protocol AGxLL_R\n") && !text.contains("SMs held"), "{text}");
    assert!(text.contains("flags double the bytes sent") && text.contains("NCCL chose AGxLL_R."), "{text}");

    let range = sandbox.rangeshim("report --format json").json()["ranges"][0].take();
    assert_eq!(choices(&json!([range])), json!([["allreduce", "AGxLL_R", null, null]]));
    assert_eq!(range["choices"], json!([{"algorithm": "AGxLL_R", "protocol": null, "channels": null}]));
    let csv = sandbox.rangeshim("report --format csv").out;
    assert!(csv.lines().skip(1).all(|row| row.contains(",AGxLL_R,,,")), "{csv}");
    let page = sandbox.rangeshim("report --format html").out;
    assert!(page.contains("protocol: AGxLL_R") && !page.contains("0 channels"));
}

#[test]
fn another_plugin_keeps_the_slot_by_whichever_way_nccl_finds_it() {
    for way in [
        "NCCL_PROFILER_PLUGIN=./other.so",
        "NCCL_CONF_FILE=nccl.conf",
        "LD_LIBRARY_PATH=default",
        "NCCL_NET_PLUGIN=./other.so",
        &format!("NCCL_PROFILER_PLUGIN=STATIC_PLUGIN LD_PRELOAD={LIBRARY}:./other.so"),
    ] {
        let sandbox = Sandbox::new();
        let other = sandbox.compile("profiler_plugin.c", "other.so", &[]);
        std::fs::create_dir(sandbox.path("default")).unwrap();
        std::fs::copy(other, sandbox.path("default/libnccl-profiler.so")).unwrap();
        std::fs::write(sandbox.path("nccl.conf"), "NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN=./other.so\n").unwrap();
        let done = sandbox.job(&format!("select=allreduce dir=run {way}"), STEP);
        assert_eq!(done.out, "the other plugin runs\n".repeat(2), "{way}");
        assert!(
            sandbox
                .rangeshim("report run")
                .out
                .contains("protocol not known (NCCL's kernel names do not show the real protocol)")
        );
    }
}

#[test]
fn it_is_offered_only_where_something_is_selected_and_not_under_nsys() {
    let is_loaded = |settings: &str| {
        let sandbox = Sandbox::new();
        sandbox.finish(sandbox.preloaded(JOB, settings).arg("allreduce")).succeeded();
        sandbox.trace(0).contains(&"plugin rangeshim".to_owned())
    };
    let never = [
        "",
        "dir=run",
        "select=allreduce",
        "select=allreduce dir=run plugin=0",
        "select=allreduce dir=run NSYS_PROFILING_SESSION_ID=1",
    ];
    assert_eq!(
        (never.map(is_loaded), ["select=allreduce dir=run", "dir=run plugin=1"].map(is_loaded)),
        ([false; 5], [true; 2])
    );
}

#[test]
fn the_variable_is_gone_once_nccl_has_read_it() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.job("select=allreduce dir=run", "allreduce getenv:NCCL_PROFILER_PLUGIN").out, "unset\nunset\n");
    assert!(sandbox.journals("run")[0].ranges[0].choice.is_some());
}

#[test]
fn a_call_whose_group_holds_others_that_await_no_choice_gets_none() {
    let sandbox = Sandbox::new();
    sandbox.job("select=comm=1 dir=run", "init ( allreduce use:1 allreduce )");
    assert_eq!(sandbox.journals("run")[0].ranges[0].choice, None);
}
