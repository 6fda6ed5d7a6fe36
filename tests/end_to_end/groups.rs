//! Communicators by their members and names.

use serde_json::json;

use crate::support::{Sandbox, timeline};

const NAMED: &str = "named:mesh_dp:1 split:2 named:mesh_tp:2 split:3";

#[test]
fn a_row_has_its_groups_name_and_members() {
    let sandbox = Sandbox::new();
    let job = format!("JOB -n 6 {NAMED} {}", "use:1 reduce:9 use:2 reduce:5 use:0 reduce ".repeat(3));
    let listing = sandbox.rangeshim(&format!("list --format json -- {job}")).succeeded().json();
    let rows = listing["collectives"].as_array().unwrap().iter().map(|row| json!([row["group"], row["members"]]));
    assert_eq!(json!(Vec::from_iter(rows)), json!([["mesh_dp:1", "0,2,4"], ["mesh_tp:2", "0,3"], [null, "0-5"]]));
    assert!(sandbox.rangeshim(&format!("list -- {job}")).out.contains("dp (mesh_dp:1): every 2nd from 0, and others"));
}

#[test]
fn a_name_selects_and_a_split_without_a_configuration_keeps_it() {
    let script = "named:tp initconfig named: use:1 split:1 use:0 reduce use:1 gather use:2 scatter";
    assert_eq!(timeline("group=*TP*,count=all", script), "Reduce [ Gather ] [ Scatter ]");
}

#[test]
fn a_purpose_selects_whatever_the_framework_calls_its_groups() {
    let groups =
        "named:mesh_fsdp:1 split:1 named:TENSOR_MODEL_PARALLEL_GROUP split:1 use:1 gather use:2 scatter use:0 reduce";
    assert_eq!(timeline("group=dp,count=all", groups), "[ Gather ] Scatter Reduce");
    assert_eq!(timeline("group=tp,count=all", groups), "Gather [ Scatter ] Reduce");
}

#[test]
fn a_mistyped_name_gets_those_that_were_seen() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=group=pp", &format!("{NAMED} reduce"))
        .said_once("its groups are named dp (mesh_dp:1), tp (mesh_tp:2)");
    sandbox.job("select=group=pp", "reduce").said_once("neither NCCL nor PyTorch has a name");
}

#[test]
fn ids_agree_after_a_shrink_that_some_ranks_did_not_call() {
    let sandbox = Sandbox::new();
    sandbox.job("dir=run", "-n 3 shrink:1 shrink:1 split:1 shrink:0").said_nothing();
    let ids =
        Vec::from_iter(sandbox.journals("run").iter().map(|it| Vec::from_iter(it.comms.iter().map(|comm| comm.id))));
    let &[world, first, second, split, last] = &ids[2][..] else { panic!("{ids:?}") };
    assert_eq!((&ids[0], &ids[1]), (&vec![world, first, second, split], &vec![world, split, last]));
    assert_eq!(std::collections::HashSet::from([world, first, second, split, last]).len(), 5);
}
