//! Hangs in which some ranks wait outside NCCL, or have finished.

use serde_json::json;

use crate::stalls::{ended_for, verdicts_at_the_end_of};
use crate::support::{JOB, Sandbox};

#[test]
fn a_rank_that_skips_a_barrier_in_shared_memory_is_named_and_between_two_ranks_both_are() {
    assert_eq!(ended_for("-n 4 allreduce sync 0/meet 1/meet 3/meet allreduce"), json!([["cycle", [2], [0, 1, 3]]]));
    assert_eq!(ended_for("-n 4 allreduce sync 1/meet allreduce"), json!([["missing", [1], [0, 2, 3]]]));
    assert_eq!(ended_for("allreduce sync 1/meet allreduce"), json!([["missing", [0, 1], []]]));
}

#[test]
fn ranks_in_a_barrier_on_the_host_are_victims_of_one_that_sleeps() {
    let job = "-n 4 allreduce sync 2/await:never 0/meet 1/meet allreduce";
    assert_eq!(ended_for(job), json!([["missing", [2], [0, 1, 3]]]));
}

#[test]
fn the_rank_with_a_barrier_too_many_is_named_and_not_those_that_have_finished() {
    let verdicts = |job: &str| verdicts_at_the_end_of(&Sandbox::new(), &format!("-- JOB {job}"));
    assert_eq!(verdicts("-n 4 allreduce:64*4 0/allreduce allreduce destroy"), json!([["mismatch", [0], []]]));
    assert_eq!(verdicts("-n 4 allreduce:64*4 0/allreduce allreduce"), json!([["mismatch", [0], []]]));
    assert_eq!(verdicts("allreduce:64*4 0/allreduce allreduce destroy"), json!([["mismatch", [0, 1], []]]));
}

#[test]
fn ranks_that_exit_with_an_error_are_the_culprits_although_they_are_the_majority() {
    let sandbox = Sandbox::new();
    let rank = crate::support::fixture("rank");
    let job = "allreduce sync 0/allreduce 0/sync destroy exit:1";
    let script = format!("for r in 0 1 2; do RANK=$r {} {JOB} 3 {job} & done; wait", rank.display());
    let done = sandbox.finish(sandbox.rangeshim_command("run --stall-timeout 2s -- sh -c").arg(script));
    done.said_once("Missing: ranks 1-2 exited first");
}
