//! Two ranks can be in one process and on one GPU. Each is still a rank of its own.

use rangeshim_protocol::journal::Flags;
use serde_json::json;

use crate::counters::with_cupti;
use crate::support::Sandbox;
use crate::timing::{millis_by_rank, timed_exactly};

/// One thread for both ranks, and a thread for each.
const FORMS: [&str; 4] = ["-n 1 -g 2 -s", "-n 1 -g 2 -s initall", "-n 1 -g 2 -s -t", "-n 1 -g 2 -s -t -e"];

#[test]
fn each_has_its_own_journal_with_all_its_communicators() {
    for form in FORMS {
        let sandbox = Sandbox::new();
        sandbox.job("dir=run", &format!("{form} reduce*3 1/sleep:20 0/sleep:40 init use:1 gather*2")).said_nothing();
        let journals = sandbox.journals("run");
        let seen = journals.iter().map(|journal| {
            (journal.identity.rank, journal.comms.iter().map(|comm| (comm.rank, comm.collectives)).collect::<Vec<_>>())
        });
        assert_eq!(seen.collect::<Vec<_>>(), [(0, vec![(0, 3), (0, 2)]), (1, vec![(1, 3), (1, 2)])], "{form}");
    }
}

#[test]
fn either_gets_its_range_which_says_that_it_holds_the_kernels_of_both() {
    for (form, rank) in FORMS.into_iter().flat_map(|form| [(form, 0), (form, 1)]) {
        let sandbox = Sandbox::new();
        let script = format!("{form} reduce {rank}/sleep:50 reduce*2");
        sandbox.job(&format!("select=reduce,skip=1 ranks={rank} dir=run"), &script).said_nothing();
        assert_eq!(sandbox.timeline(0), "Reduce Reduce [ Reduce Reduce ] Reduce Reduce", "{form}");
        let range = &sandbox.rangeshim("report run --format json").json()["ranges"][0];
        let seen = ["rank", "calls", "launches"].map(|key| &range[key]);
        assert_eq!(json!([seen, range["flags"][0]]), json!([[rank, 1, 2], "other_ranks"]), "{form}");
    }
}

#[test]
fn a_range_on_a_gpu_of_its_own_holds_no_kernel_of_a_sibling() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,skip=1 dir=run", "-n 1 -g 2 stream:3 reduce*2");
    assert!(!sandbox.journals("run")[0].ranges[0].flags.has(Flags::SIBLINGS));
}

#[test]
fn each_is_timed_by_itself_and_the_late_one_is_named() {
    for form in FORMS.into_iter().chain(["-n 1 -g 2 -s -t -b", "-n 1 -g 2 -s -b"]) {
        let report = timed_exactly(&Sandbox::new(), "", &format!("{form} {}", "1/busy:100 allreduce:256 ".repeat(6)));
        let timing = &report["timings"][0];
        let samples = [0, 1].map(|rank| &timing["ranks"][rank]["samples"]);
        let seen = json!([timing["size"], timing["calls"], samples, timing["late_rank"], timing["flags"]]);
        assert_eq!(seen, json!([1024, 1, [5, 5], 1, ["shared_gpu"]]), "{form}");
        assert_eq!(millis_by_rank(timing, "time_ns"), [100.1, 0.1], "{form}");
    }
}

#[test]
fn they_take_turns_at_the_counters() {
    for form in FORMS {
        let sandbox = with_cupti();
        let settings = "select=reduce ranks=all metrics=dram__bytes_read.sum,lts__t_bytes.sum cupti=lib64 dir=run";
        sandbox.job(settings, &format!("{form} reduce*12")).said_nothing();
        let report = sandbox.rangeshim("report run --format json").succeeded().json();
        for rank in 0..2 {
            let range = &report["ranges"][rank];
            assert_eq!((&range["rank"], &range["counters"]["missing"]), (&json!(rank), &json!([])), "{form}");
            assert!(range["flags"].as_array().unwrap().contains(&json!("other_ranks")), "{form}");
        }
    }
}

#[test]
fn a_kernel_belongs_to_the_rank_of_its_thread() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=kernel=*gemm ranks=1 dir=run wait=100ms", "-n 1 -g 2 -s -t 0/kernel:its_gemm 1/kernel:our_gemm");
    let matches: Vec<_> = sandbox.journals("run").iter().map(|journal| journal.selectors[0].matches).collect();
    assert_eq!(matches, [1, 1]);
    assert!(sandbox.journals("run")[1].ranges[0].label(1).contains("our_gemm"));
}

#[test]
fn splits_and_transfers_stay_with_their_rank() {
    let sandbox = Sandbox::new();
    let script = "-n 2 -g 2 -s -t split:2 use:1 allreduce:8 allreduce:9 use:0 0/send:4:1 1/recv:4:0";
    sandbox.job("select=comm=1,skip=1 ranks=3 dir=run", script).said_nothing();
    let journals = sandbox.journals("run");
    let seen = journals.iter().map(|it| (it.identity.rank, it.comms[1].rank, it.recent.len(), it.ranges.len()));
    assert_eq!(seen.collect::<Vec<_>>(), [(0, 0, 3, 0), (1, 0, 3, 0), (2, 1, 2, 0), (3, 1, 2, 1)]);
}

const UNDER_NCU: &str = "select=allreduce,skip=1 dir=run NV_NSIGHT_INJECTION_PORT_BASE=1";

fn holds_and_launches(sandbox: &Sandbox) -> String {
    let trace = sandbox.trace(0);
    let words = trace.iter().filter_map(|line| line.split(' ').next());
    words.filter(|word| ["host", "wait", "launch", "start", "stop"].contains(word)).collect::<Vec<_>>().join(" ")
}

#[test]
fn under_ncu_their_kernels_in_a_range_wait_for_the_last_launch() {
    for form in FORMS {
        let sandbox = Sandbox::new();
        sandbox.job(UNDER_NCU, &format!("{form} allreduce*3")).said_nothing();
        let seen = holds_and_launches(&sandbox);
        let forms = ["host launch wait launch", "host wait launch launch"];
        assert!(
            forms.map(|inside| format!("launch launch start {inside} stop launch launch")).contains(&seen),
            "{seen}"
        );
    }
}

#[test]
fn a_sibling_that_comes_too_late_is_not_waited_for_and_the_range_keeps_the_skew() {
    let sandbox = Sandbox::new();
    sandbox.job(UNDER_NCU, "-n 1 -g 2 -s -t allreduce 1/sleep:2000 allreduce*2").said_nothing();
    assert!(sandbox.journals("run")[0].ranges[0].skew_ns > 100_000_000);
}

#[test]
fn no_kernel_is_held_without_a_profiler_that_counts_or_on_a_gpu_of_its_own() {
    for (settings, form) in [("select=allreduce", "-n 1 -g 2 -s"), (UNDER_NCU, "-n 1 -g 2")] {
        let sandbox = Sandbox::new();
        sandbox.job(settings, &format!("{form} allreduce*2"));
        assert!(!holds_and_launches(&sandbox).contains("host"), "{form}");
    }
}
