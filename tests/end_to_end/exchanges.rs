//! Groups of sends and receives that cover every member.

use serde_json::json;

use crate::support::{Sandbox, timeline};

const EXCHANGE: &str = "( send:2:0 recv:2:0 send:2:1 recv:2:1 )";
const PIPELINE: &str = "( 0/send:2:1 0/recv:2:1 1/send:2:0 1/recv:2:0 )";

#[test]
fn only_a_selector_that_names_them_counts_them_and_their_calls_still_match() {
    let script = format!("{PIPELINE} {EXCHANGE} {EXCHANGE} reduce");
    assert_eq!(timeline("op=alltoallv,skip=1", &script), "SendRecv SendRecv [ SendRecv ] Reduce");
    assert_eq!(timeline("alltoallv,size=16", &script), "SendRecv [ SendRecv ] SendRecv Reduce");
    assert_eq!(timeline("op=send,skip=1", &script), "SendRecv [ SendRecv ] SendRecv Reduce");
    assert_eq!(timeline("skip=10", &script), "SendRecv SendRecv SendRecv [ Reduce ]");
}

#[test]
fn one_in_a_graph_counts_at_each_replay() {
    let script = format!("capture {EXCHANGE} endcapture replay*4");
    assert_eq!(timeline("op=alltoallv,skip=2", &script), "SendRecv SendRecv [ SendRecv ] SendRecv");
    let listing = Sandbox::new().rangeshim(&format!("list --format json -- JOB {script}")).succeeded().json();
    let row = &listing["collectives"][0];
    assert_eq!(
        json!([row["op"], row["calls"], row["size"], listing["steps"][0]["calls"]]),
        json!(["alltoallv", 4, 16, 4])
    );
}

#[test]
fn only_they_are_timed_if_only_they_are_selected() {
    let sandbox = Sandbox::new();
    let script = format!("{PIPELINE} {EXCHANGE} reduce ").repeat(3);
    sandbox.rangeshim(&format!("run --time --select alltoallv,count=all -- JOB {script}")).succeeded();
    let report = sandbox.rangeshim("report --format json").json();
    let labels: Vec<_> = report["timings"].as_array().unwrap().iter().map(|timing| &timing["label"]).collect();
    assert_eq!((json!(labels), &report["warnings"]), (json!(["alltoallv 16B float32 comm=0"]), &json!([])));
}

#[test]
fn a_selector_for_the_other_kind_of_all_to_all_is_told_so() {
    let sandbox = Sandbox::new();
    sandbox.job("select=alltoall dir=run", EXCHANGE).said_once("were exchanges, which is how PyTorch");
    sandbox.job("select=alltoall", EXCHANGE).said_once("which op=alltoallv matches");
    sandbox.job("select=alltoallv", "alltoall").said_once("An even all-to-all is op=alltoall");
}

#[test]
fn those_that_leave_out_empty_transfers_are_one_row_whose_selector_picks_a_whole_group() {
    let to_one = |count| format!("( 0/send:4:0 0/recv:4:0 0/send:{count}:1 1/recv:{count}:0 1/send:4:1 1/recv:4:1 )");
    let to_zero = |count| format!("( 0/send:3:0 0/recv:3:0 0/recv:{count}:1 1/send:{count}:0 1/send:3:1 1/recv:3:1 )");
    let groups = [to_one(2), EXCHANGE.into(), to_zero(5), to_one(7), PIPELINE.into(), to_one(3), to_zero(4)];
    let script = groups.map(|group| format!("{group} allreduce:64")).join(" ");
    let sandbox = Sandbox::new();
    let listing = sandbox.rangeshim(&format!("list --format json -- JOB {script}")).succeeded().json();
    let rows = listing["collectives"].as_array().unwrap();
    let seen = Vec::from_iter(rows.iter().map(|row| json!([row["op"], row["calls"], row["per_step"], row["ranks"]])));
    assert_eq!(seen, [json!(["allreduce", 7, 1, [0, 1]]), json!(["alltoallv", 7, 1, [0, 1]])]);
    let selector = "op=send+recv,dtype=float32,nranks=2,comm=0,skip=7";
    assert_eq!(rows[1]["selector"], selector);
    let start = "SendRecv AllReduce SendRecv AllReduce [ SendRecv ] AllReduce";
    assert!(timeline(selector, &script).starts_with(start));
}
