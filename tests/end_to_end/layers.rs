//! Calls by their layers, which the stand-in job labels with NVTX. `pytorch.rs` has the tests with a real PyTorch.

use rangeshim_protocol::LayerNames;
use serde_json::{Value, json};

use crate::explain::{BRIEFLY, command, short_script, with_cupti};
use crate::support::{CUDA, NCCL, Sandbox, eventually, timeline};
use crate::timing::{millis, on_virtual_clock, timed_exactly};

/// The variable by which the sandbox makes the stand-in driver NVTX's profiler.
const PROFILER: &str = "NVTX_INJECTION64_PATH";

/// A script that does `work` in each of `count` layers.
fn in_layers(count: usize, work: impl Fn(usize) -> &'static str) -> String {
    (0..count).map(|layer| format!("push:layers.{layer} {} pop ", work(layer))).collect()
}

fn step() -> String {
    format!("push:forward {} pop reduce ", in_layers(12, |_| "allgather:100"))
}

fn layers_of(rows: &Value) -> Value {
    rows.as_array().unwrap().iter().map(|row| row["layers"].clone()).collect()
}

#[test]
fn equal_layers_are_one_row_with_a_profiler_and_without_one() {
    let sandbox = Sandbox::new();
    let names = Vec::from_iter((0..12).map(|layer| format!("layers.{layer}")));
    for has_a_profiler in [true, false] {
        let list = |format: &str| {
            let mut list = sandbox.rangeshim_command(&format!("list --format {format} -- JOB {}", step().repeat(4)));
            if !has_a_profiler {
                list.env_remove(PROFILER);
            }
            sandbox.finish(&mut list).succeeded()
        };
        assert_eq!(layers_of(&list("json").json()["collectives"]), json!([names, []]));
        assert!(list("csv").out.contains(&names.join("; ")));
        assert!(list("table").out.contains(" layers.0-11 "));
        assert_eq!(sandbox.trace(0).contains(&"push layers.11".into()), has_a_profiler);
    }
}

#[test]
fn a_layer_or_any_open_label_selects() {
    let script = "push:forward push:model.layers.1.mlp gather pop push:model.layers.12.mlp scatter pop pop reduce";
    for (glob, expected) in [
        ("layers.1", "[ Gather ] Scatter Reduce"),
        ("layers.2-20", "Gather [ Scatter ] Reduce"),
        ("*.MLP", "[ Gather ] [ Scatter ] Reduce"),
        ("forward", "[ Gather ] [ Scatter ] Reduce"),
        ("nothing+layers.12", "Gather [ Scatter ] Reduce"),
    ] {
        assert_eq!(timeline(&format!("layer={glob},count=all"), script), expected, "{glob}");
    }
}

#[test]
fn a_label_that_was_opened_before_the_first_communicator_counts_and_another_threads_does_not() {
    assert_eq!(
        timeline("layer=all,count=all", "bare push:all init gather ~scatter pop reduce"),
        "[ Gather ] Scatter Reduce"
    );
}

#[test]
fn a_call_in_a_graph_has_the_labels_of_its_capture() {
    let script = "capture push:block push:a gather pop pop push:b scatter pop endcapture replay";
    assert_eq!(timeline("layer=b", script), "Gather [ Scatter ]");
    assert_eq!(timeline("layer=block", script), "[ Gather ] Scatter");
}

#[test]
fn a_range_has_its_layer_in_the_report_and_as_a_label_and_our_labels_are_no_layers() {
    let sandbox = Sandbox::new();
    let select = "layer=layers.3,op=allgather;op=reduce,span=2;op=gather";
    sandbox
        .rangeshim(&format!("run --out run --marker nvtx --select {select} -- JOB {} gather reduce gather", step()))
        .succeeded();
    assert!(sandbox.trace(0).contains(&"push layer layers.3".into()));
    assert_eq!(
        layers_of(&sandbox.rangeshim("report run --format json").json()["ranges"]),
        json!([["layers.3"], [], []])
    );
    assert_eq!(LayerNames::from_iter(sandbox.journals("run")[0].layers.values()).to_string(), "forward, layers.0-3");
}

#[test]
fn a_mistyped_layer_gets_the_names_that_were_seen() {
    let sandbox = Sandbox::new();
    for journal in ["", "dir=run"] {
        let said = "the calls that its other terms match are in the layers forward, layers.0-11";
        sandbox.job(&format!("{journal} select=layer=layer.3,op=allgather"), &step()).said_once(said);
    }
    sandbox
        .job("select=layer=layers.3,op=reduce", &step())
        .said_once("the calls that its other terms match have no layer")
        .said_once("PyTorch 2.4 to 2.16");
    sandbox.job("select=layer=layers.3,op=gather", &step()).said_once("it ran allgather");
    sandbox.job("select=layer=forward,at=nope.py", &step()).said_once("its other terms match came from operation");
    sandbox.rangeshim("run --select layer=norm,output -- JOB reduce").failed_with("join them with `+`");
    sandbox.rangeshim("run --select layer=layers.3,kernel=gemm -- JOB reduce").failed_with("cannot go with `layer`");
}

#[test]
fn timings_and_their_trace_have_layers() {
    let sandbox = Sandbox::new();
    let report = timed_exactly(&sandbox, "", &format!("{} sync", in_layers(3, |_| "allgather:100").repeat(4)));
    assert_eq!(layers_of(&report["timings"]), json!([["layers.0", "layers.1", "layers.2"]]));
    let trace = sandbox.rangeshim("report --format perfetto").succeeded().json();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["args"]["layer"] == "layers.2").count(), 2 * 4);
}

#[test]
fn explain_says_which_layer_holds_the_exposed_time() {
    // Every all-gather but the first runs on a stream of its own, beside a kernel.
    let work = |layer| if layer == 0 { "allgather:100 sync" } else { "busy:20 stream:1 allgather:100 stream:0 sync" };
    let script = short_script(|_| format!("{} allreduce:9 sync ", in_layers(4, work)));
    let sandbox = with_cupti();
    let explain = command(&sandbox, &format!("explain {BRIEFLY} -- JOB {script} kernel:last sync"));
    let text = sandbox.finish(&mut on_virtual_clock(&sandbox, explain)).succeeded().out;
    assert!(text.contains("layers.0-3; 100% of the exposed time is in layers.0\n"), "{text}");
    let report = sandbox.rangeshim("report --format json").json();
    let series = report["step"]["series"].as_array().unwrap().iter().find(|it| it["op"] == "allgather").unwrap();
    let first = &series["exposed_by_layer"][0];
    assert_eq!((&first["layers"], millis(&first["exposed_ns"])), (&json!(["layers.0"]), 0.1));
    assert!(sandbox.rangeshim("report --format html").out.contains("of the exposed time is in layers.0"));
}

#[test]
fn a_mismatch_names_the_layers_where_they_are_known() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.preloaded(crate::support::JOB, "dir=run sites=1");
    let _job = sandbox.start(job.args("0/push:a 1/push:b 0/allreduce 1/allgather sync".split(' ')));
    let status = || sandbox.rangeshim("status run").out;
    eventually(|| status().contains("comm=0 in a at ") && status().contains("comm=0 in b at "), status);
}

#[test]
fn labels_that_count_steps_take_no_room_from_the_models_layers() {
    let counted = String::from_iter((0..5000).map(|step| format!("push:step{step} reduce pop ")));
    let sandbox = Sandbox::new();
    sandbox.job(
        "dir=run select=layer=bucket.1;layer=last",
        &format!("-n 1 {counted} push:DDP::bucket.1 gather pop push:last scatter"),
    );
    let journal = &sandbox.journals("run")[0];
    assert_eq!((journal.ranges.len(), journal.ranges[0].layer.as_ref().unwrap().to_string()), (2, "bucket.1".into()));
}

#[test]
fn labels_stay_text_in_every_format() {
    let sandbox = Sandbox::new();
    let script = "push:=<b>\"ü\u{1b}[2J reduce pop ".repeat(4);
    let [table, csv] =
        ["table", "csv"].map(|format| sandbox.rangeshim(&format!("list --format {format} -- JOB {script}")).out);
    assert!(table.contains("=<b>\"ü?[2J") && csv.contains("\"'=<b>\"\"ü\u{fffd}[2J\""), "{table}{csv}");
    sandbox.rangeshim(&format!("run --select reduce -- JOB {script}")).succeeded();
    assert!(sandbox.trace(0).contains(&"push layer =<b>?ü?[2J".into()));
    assert!(sandbox.rangeshim("report --format html").out.contains("layers: =&lt;b&gt;&quot;ü?[2J"));
}

#[test]
fn nvtx_is_left_alone_in_a_job_of_which_nothing_is_asked() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.rangeshim_command(&format!("run -- JOB -n 1 getenv:{PROFILER} push:a reduce pop"));
    assert_eq!(sandbox.finish(run.env_remove(PROFILER)).succeeded().out, "unset\n");
}

#[test]
fn a_pytorch_that_is_not_as_we_know_it_gives_no_wrong_layer_and_no_crash() {
    let all = ["layers.0", "layers.1", "layers.2"];
    // That labels never end shows only at the second.
    for (flag, oddity, expected) in [
        ("-DUSUAL", "", &all[..]),
        ("-DUSUAL", "name", &[]),
        ("-DUSUAL", "end", &all[..1]),
        ("-DRETURNS_A_NUMBER", "", &[]),
    ] {
        let sandbox = Sandbox::new();
        sandbox.compile("odd_torch.c", "libtorch_cpu.so", &["-DLIBRARY", flag]);
        let job = sandbox.compile("odd_torch.c", "job", &["libtorch_cpu.so", NCCL, CUDA]);
        let run = |settings| sandbox.finish(sandbox.preloaded(&job, settings).env("ODD_TORCH", oddity)).succeeded();
        run("").said_nothing();
        assert_eq!(run("dir=run sites=1").err.matches("is not as expected").count(), usize::from(expected != all));
        let journal = &sandbox.journals("run")[0];
        let layers = journal.recent.iter().filter_map(|call| Some(journal.layers[&call.details.layer?].to_string()));
        assert_eq!(Vec::from_iter(layers), expected, "{flag} {oddity}");
    }
}
