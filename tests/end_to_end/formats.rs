//! HTML, Perfetto, CSV and `--compare`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::timing::{field, on_virtual_clock};

const HOSTILE: &str = "<script>document.title='run'</script><img/src=x>";

fn timed(sandbox: &Sandbox, run: &str, elements: u32) {
    let step = format!("1/sleep:20 allreduce:{elements} sync allgather stream:1 use:1 reduce use:0 stream:0 sync ");
    let command = sandbox.rangeshim_command(&format!("run --time --out {run} -- JOB -n 3 init {}", step.repeat(5)));
    sandbox.finish(&mut on_virtual_clock(sandbox, command)).succeeded();
}

/// Perfetto's own PyPI package lacks the trace processor, so this checks the rules of the format that it relies on.
#[test]
fn the_trace_has_a_named_track_for_each_rank_whose_slices_nest_and_end_together() {
    let sandbox = Sandbox::new();
    timed(&sandbox, "run", 1000);
    let trace = sandbox.rangeshim("report run --format perfetto").succeeded().json();
    let (mut open, mut named, mut ends) = (BTreeMap::<_, Vec<f64>>::new(), Vec::new(), BTreeMap::<_, Vec<f64>>::new());
    let (mut order, mut titles) = (BTreeMap::new(), BTreeMap::new());
    for event in trace["traceEvents"].as_array().unwrap() {
        let lane = (event["pid"].as_u64().unwrap(), event["tid"].as_u64());
        assert!(event["name"].is_string() && event["args"].is_object() && lane.0 != 0);
        if event["name"] == "process_sort_index" {
            order.insert(event["args"]["sort_index"].as_u64().unwrap(), lane.0);
            continue;
        }
        if event["name"] == "process_name" {
            titles.insert(lane.0, event["args"]["name"].as_str().unwrap());
        }
        if event["ph"] == "M" {
            assert!(
                ["process_name", "thread_name"].contains(&event["name"].as_str().unwrap())
                    && event["args"]["name"].is_string()
            );
            named.push(lane);
            continue;
        }
        let (start, length) = (event["ts"].as_f64().unwrap(), event["dur"].as_f64().unwrap());
        assert!(
            event["ph"] == "X"
                && start >= 0.0
                && length >= 0.0
                && named.contains(&lane)
                && named.contains(&(lane.0, None))
        );
        let around = open.entry(lane).or_default();
        around.retain(|end| *end > start);
        assert!(
            around.iter().all(|end| start + length <= *end)
                && around.len() == usize::from(event["name"] == "waiting for peers")
        );
        around.push(start + length);
        if event["name"] == "allreduce 4000B float32 comm=0" {
            ends.entry(event["args"]["sequence"].as_u64()).or_default().push(start + length);
        }
    }
    assert_eq!(named.iter().filter(|(_, tid)| tid.is_none()).count(), 3);
    let from_the_top: Vec<_> = order.values().map(|pid| titles[pid].split_once(" on ").unwrap().0).collect();
    assert_eq!(from_the_top, ["rank 0", "rank 1", "rank 2"]);
    // The all-reduce ends on all ranks together. A step is a sleep of 20 ms and two transfers of 0.1 ms in a row.
    let first_end = ends[&Some(0)][0];
    let in_whole_microseconds = |ends: &Vec<f64>| Vec::from_iter(ends.iter().map(|end| (end - first_end).round()));
    let expected = [0.0, 20_200.0, 40_400.0, 60_600.0, 80_800.0].map(|end| [end; 3]);
    assert_eq!(Vec::from_iter(ends.values().map(in_whole_microseconds)), expected);
    sandbox.rangeshim("run --out plain -- JOB reduce").succeeded();
    sandbox.rangeshim("report plain --format perfetto").failed_with("`rangeshim run --time` takes them");
}

#[test]
fn two_runs_stand_side_by_side() {
    let sandbox = crate::counters::with_cupti();
    for (run, launches) in [("few", 2), ("many", 5)] {
        let job = format!("JOB start kernel:gemm*{launches} stop");
        sandbox
            .rangeshim(&format!("counters --cupti lib64 --out {run} --select app --metrics lts__t_bytes.sum -- {job}"))
            .succeeded();
    }
    let row = sandbox.rangeshim("report many --compare few --format json").succeeded().json()["rows"][0].clone();
    assert_eq!(["value", "other_value", "ratio"].map(|key| row[key].clone()), [json!(500.0), json!(200.0), json!(2.5)]);
    assert!(sandbox.rangeshim("report many --compare few").out.contains("lts__t_bytes.sum  500       200        2.50"));

    timed(&sandbox, "small", 1);
    timed(&sandbox, "large", 2);
    let rows = sandbox.rangeshim("report small --compare large --format json").succeeded().json()["rows"].clone();
    let has = |start: &str, holds: fn(&Value) -> bool| {
        rows.as_array().unwrap().iter().any(|row| row["subject"].as_str().unwrap().starts_with(start) && holds(row))
    };
    assert!(has("allgather", |row| row["ratio"].as_f64().is_some_and(|ratio| (ratio - 1.0).abs() < 1e-3)));
    assert!(has("allreduce 8B", |row| field(row, "value").is_null()));
    sandbox.rangeshim("report small --compare few").failed_with("have no measurement of the same call in common");
}

#[test]
fn a_name_that_looks_like_a_formula_or_a_control_stays_text_in_csv() {
    let sandbox = Sandbox::new();
    timed(&sandbox, "run", 1);
    for file in std::fs::read_dir(sandbox.path("run/times")).unwrap().map(|entry| entry.unwrap().path()) {
        let renamed =
            std::fs::read_to_string(&file).unwrap().replace("ncclDevKernel_AllGather_standin", "=1+1\\u001b[2J");
        std::fs::write(file, renamed).unwrap();
    }
    assert!(sandbox.rangeshim("report run --format csv").out.contains(",'=1+1\u{fffd}[2J,"));
    assert!(sandbox.rangeshim("report run").out.contains("kernel   =1+1\u{fffd}[2J"));
}

/// The page's document, once Chromium has loaded it and run whatever it would run.
fn in_chromium(sandbox: &Sandbox, arguments: &str) -> String {
    std::fs::write(
        sandbox.path("page.html"),
        sandbox.rangeshim(&format!("report --format html {arguments}")).succeeded().out,
    )
    .unwrap();
    let offline =
        "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
    let mut chromium =
        sandbox.line(&format!("chromium --headless --disable-gpu {offline} --user-data-dir=profile --dump-dom"));
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox")).arg(sandbox.path("page.html"));
    sandbox.finish(&mut chromium).succeeded().out
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_the_chart_the_map_and_the_counters_and_keeps_names_as_text() {
    let sandbox = crate::counters::with_cupti();
    timed(&sandbox, "timed", 1000);
    let page = in_chromium(&sandbox, "timed --compare timed");
    let count = |text: &str| page.matches(text).count();
    assert_eq!((count("<circle"), count("<td class=\"cell"), count("id=\"comparison\"")), (2, 6, 1));
    assert!(page.contains("<td class=\"cell late\" title=\"rank 1 waited 0ns of") && count("NaN") == 0);

    let line =
        format!("counters --cupti lib64 --out counted --select kernel=* --metrics dram -- JOB kernel:{HOSTILE}*4");
    sandbox.rangeshim(&line).succeeded();
    let page = in_chromium(&sandbox, "counted");
    assert!(page.contains("<code>dram__bytes_read.sum</code></td><td class=\"number\">100</td>"));
    assert_eq!(page.matches("&lt;script&gt;").count(), 2);
    assert!(
        ["<script", "<img", "http:", "https:"].iter().all(|text| !page.contains(text))
            && page.contains("<title>rangeshim: counted")
    );
}
