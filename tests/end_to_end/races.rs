//! Interleavings of threads that a job meets only now and then. Each fixture forces one, by pausing a thread
//! inside a stand-in function.

use rangeshim_protocol::journal::{self, Flags};

use crate::counters::with_cupti;
use crate::support::{CUDA, JOB, NCCL, Sandbox, eventually};

const LINKED: [&str; 3] = ["-rdynamic", NCCL, CUDA];

#[test]
fn replacing_the_selection_cuts_short_only_the_ranges_of_the_old_one() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("arms_twice.c", "program", &LINKED);
    sandbox.finish(&mut sandbox.preloaded(program, "ranks=all dir=run wait=100ms")).succeeded();
    let ranges: Vec<_> = sandbox.journals("run").into_iter().flat_map(|journal| journal.ranges).collect();
    let held: Vec<_> = ranges.iter().map(|range| (range.launches, range.flags.has(Flags::CUT_SHORT))).collect();
    assert_eq!(held, [(1, true), (3, false)]);
}

#[test]
fn a_match_of_a_replaced_selection_that_is_still_waiting_in_a_group_gets_no_range() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,span=3", "( reduce arm:gather ) reduce gather");
    assert_eq!(sandbox.timeline(0), "Reduce Reduce [ Gather ]");
}

#[test]
fn a_thread_that_is_late_to_close_one_pass_leaves_the_next_pass_open() {
    let sandbox = with_cupti();
    let program = sandbox.compile("closes_late.c", "program", &LINKED);
    let settings = "select=send,span=2 metrics=dram cupti=lib64 dir=run";
    sandbox.finish(&mut sandbox.preloaded(program, settings)).succeeded();
    assert_eq!(sandbox.timeline(0), "[ SendRecv SendRecv ] [ SendRecv SendRecv ]");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_kernel_selector_that_arrives_while_a_communicator_is_being_made_is_not_lost() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile_over_nothing("arms_between_instructions.c");
    let moments = sandbox.finish(&mut sandbox.preloaded(program, "log=off")).succeeded().out;
    assert!(moments.trim().parse::<u32>().unwrap() > 50, "only {moments} instructions were stepped through");
}

#[test]
fn a_library_that_calls_a_hook_as_it_is_loaded_does_not_deadlock_with_the_first_communicator() {
    let sandbox = Sandbox::new();
    let plugin = sandbox.compile("profiles_on_load.c", "plugin.so", &[CUDA]);
    let program = sandbox.compile("loads_meanwhile.c", "program", &LINKED);
    sandbox.finish(sandbox.preloaded(program, "select=count=all time=1 dir=run").arg(plugin)).succeeded();
    assert_eq!((sandbox.timeline(0).as_str(), sandbox.journals("run").len()), ("warm [", 1));
}

/// Under the step `growing`, a call's number, its sequence number plus one and its count of elements are equal.
#[test]
fn a_journal_that_is_read_while_it_is_written_has_no_torn_record() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.preloaded(JOB, "dir=run");
    let _running = sandbox.start(job.env_remove("STANDIN_TRACE").args(["-n", "1", "growing:1000000000000"]));
    eventually(|| sandbox.journals("run").iter().any(|journal| !journal.recent.is_empty()), || "a call".into());
    let file = std::fs::read_dir(sandbox.path("run")).unwrap().next().unwrap().unwrap().path();
    let mut records = 0;
    for _ in 0..600 {
        let journal = journal::read(&file).unwrap();
        for recent in journal.recent.iter().chain(&journal.comms[0].latest) {
            assert_eq!((recent.sequence + 1, recent.call.size), (recent.number, Some(4 * recent.number)));
            records += 1;
        }
    }
    assert!(records > 60_000, "only {records} records were kept");
}

#[test]
fn other_threads_are_held_while_a_range_of_a_selection_that_is_gone_stops() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("launches_during_disarm.c", "program", &LINKED);
    sandbox.finish(&mut sandbox.preloaded(program, "select=send,span=9")).succeeded();
    assert_eq!(sandbox.timeline(0), "[ SendRecv ] SendRecv");
}

#[test]
fn a_primary_context_that_is_made_again_at_once_is_not_taken_for_the_old_one() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("retains_at_once.c", "program", &LINKED);
    sandbox.finish(&mut sandbox.preloaded(program, "select=send")).succeeded();
    assert_eq!(sandbox.timeline(0), "[ SendRecv ]");
}

#[test]
fn a_stream_and_a_context_can_be_destroyed_while_the_driver_leaves_our_question_unanswered() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("destroys_during_a_question.c", "program", &LINKED);
    sandbox.finish(&mut sandbox.preloaded(program, "dir=run")).succeeded().said_nothing();
}
