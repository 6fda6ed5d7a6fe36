//! A process that drives several GPUs has a rank for each. Also what ranks and communicators share, and what they do
//! not.

use serde_json::{Value, json};

use crate::counters::{TWO, counters, occurrences, with_cupti};
use crate::support::Sandbox;

#[test]
fn the_range_is_on_the_chosen_ranks_context_however_the_gpus_are_driven() {
    for (how, process) in
        [("-n 1 -g 4 initall", 0), ("-n 1 -g 4", 0), ("-n 1 -g 4 -t", 0), ("-n 2 -g 2", 1), ("-n 2 -g 2 -t", 1)]
    {
        let sandbox = Sandbox::new();
        sandbox.job("select=reduce,skip=1 ranks=2 dir=run", &format!("{how} reduce*3")).said_nothing();
        assert_eq!(sandbox.markers(process), ["start gpu=2", "stop gpu=2"], "{how}");
        let journals = sandbox.journals("run");
        let seen =
            journals.iter().map(|journal| (journal.identity.rank, journal.selectors[0].matches, journal.ranges.len()));
        assert!(seen.eq([(0, 3, 0), (1, 3, 0), (2, 3, 1), (3, 3, 0)]), "{how}");
        assert_eq!((journals[2].ranges[0].calls, journals[2].ranges[0].launches), (1, 1));
    }
}

#[test]
fn on_one_thread_the_range_encloses_the_whole_group() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce ranks=all", "-n 1 -g 2 stream:3 reduce gather");
    assert_eq!(sandbox.timeline(0), "[ [ Reduce Reduce ] ] Gather Gather");
    assert_eq!(sandbox.markers(0), ["start gpu=0", "start gpu=1", "stop gpu=0", "stop gpu=1"]);
}

#[test]
fn one_rank_from_the_launcher_does_not_serve_two_gpus_of_one_communicator() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce ranks=1 dir=run RANK=7", "-e -n 1 -g 2 reduce").said_nothing();
    assert!(sandbox.journals("run").iter().map(|journal| journal.identity.rank).eq([0, 1]));
    assert_eq!(sandbox.markers(0), ["start gpu=1", "stop gpu=1"]);
}

#[test]
fn a_launched_rank_that_touches_a_second_gpu_stays_one_rank() {
    let sandbox = Sandbox::new();
    sandbox.job("select=comm=1 ranks=1 dir=run", "device:5 init use:1 stream:3 reduce sync").said_nothing();
    assert_eq!(sandbox.journals("run").len(), 2);
    assert_eq!(sandbox.markers(1), ["start gpu=5", "stop gpu=5"]);
}

#[test]
fn mig_instances_of_one_gpu_are_different_gpus() {
    let line = format!("--select reduce --ranks all {TWO} -- JOB {}", "reduce sync ".repeat(8));
    let report = counters(&with_cupti(), &[("STANDIN_MIG", "1")], &line).succeeded().json();
    assert!(!report.to_string().contains("shared_gpu"), "{report}");
    // Each rank has counters of its own, so neither waits for its turn.
    assert_eq!([&occurrences(&report)[0][0], &occurrences(&report)[1][0]], [0, 0]);
}

/// The kind of each verdict on a job that first runs `setup`. Its two ranks then use communicators `one` and `other` in
/// opposite orders, each on a stream of its own. A long kernel keeps the job from ending if they do not deadlock.
fn verdicts_on_opposite_orders(variables: &[(&str, &str)], setup: &str, [one, other]: [u32; 2]) -> Vec<Value> {
    let on = |rank, comm, stream| format!("use:{comm} stream:{stream} {rank}/allreduce");
    let calls = [on(0, one, 1), on(0, other, 2), on(1, other, 2), on(1, one, 1)].join(" ");
    let sandbox = Sandbox::new();
    let line = format!("run --stall-timeout 2s -- JOB {setup} {calls} busy:100000 sync");
    assert_eq!(sandbox.finish(sandbox.rangeshim_command(&line).envs(variables.iter().copied())).code, 124);
    let status = sandbox.rangeshim("status --format json").succeeded().json();
    status["verdicts"].as_array().unwrap().iter().map(|verdict| verdict["kind"].clone()).collect()
}

#[test]
fn opposite_orders_are_a_cycle_on_communicators_that_were_split_with_split_share() {
    let cycle = [json!("cycle")];
    let parent_and_two_children = "bare splitshare:1 initconfig split:1 split:1";
    assert_eq!(verdicts_on_opposite_orders(&[], parent_and_two_children, [1, 2]), cycle);
    let with_a_grandchild = "split:1 use:1 split:1";
    assert_eq!(
        verdicts_on_opposite_orders(&[("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1")], with_a_grandchild, [0, 2]),
        cycle
    );
    let in_a_second_family = "bare splitshare:1 initconfig initconfig split:1 use:1 split:1";
    assert_eq!(verdicts_on_opposite_orders(&[], in_a_second_family, [1, 3]), cycle);
}

#[test]
fn opposite_orders_are_no_cycle_on_communicators_with_queues_of_their_own() {
    let stuck = [json!("stuck")];
    let only_the_child_has_it = "splitshare:1 named:child split:1";
    assert_eq!(verdicts_on_opposite_orders(&[], only_the_child_has_it, [0, 1]), stuck);
    let two_families = "bare splitshare:1 initconfig initconfig split:1 use:1 split:1";
    assert_eq!(verdicts_on_opposite_orders(&[], two_families, [2, 3]), stuck);
    let overridden = [("NCCL_COMM_SPLIT_SHARE_RESOURCES", "0")];
    assert_eq!(verdicts_on_opposite_orders(&overridden, "bare splitshare:1 initconfig split:1", [0, 1]), stuck);
}
