//! What a rank records, and that it outlives the rank.

use rangeshim_protocol::journal::{Liveness, RangeState};

use crate::support::{CUDA, JOB, LIBRARY, NCCL, Sandbox, eventually};

#[test]
fn each_rank_records_who_it_is_its_tallies_its_latest_calls_and_its_ranges() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,skip=1,span=2 dir=made/on/demand", "gather:64*1100 reduce:2*2 kernel:gemm*3 reduce:2");
    let journals = sandbox.journals("made/on/demand");
    assert!(journals.iter().map(|journal| (journal.identity.rank, journal.chosen)).eq([(0, true), (1, false)]));
    for journal in &journals {
        let tallies: Vec<_> = journal.tallies.iter().map(|tally| format!("{} x{}", tally.call, tally.calls)).collect();
        assert_eq!(tallies, ["gather 512B float32 peer=0 comm=0 x1100", "reduce 8B float32 peer=0 comm=0 x3"]);
        assert_eq!((journal.selectors[0].matches, journal.recent.last().unwrap().sequence), (3, 1102));
        assert_eq!((journal.origin.program.as_str(), journal.liveness), ("standin-job", Liveness::Exited));
    }
    let kernels: Vec<_> =
        journals[0].ranges[0].kernels.iter().map(|kernel| (kernel.name.as_str(), kernel.launches)).collect();
    assert_eq!(kernels, [("ncclDevKernel_Reduce_standin", 2), ("gemm", 3)]);
    assert_eq!((journals[0].ranges[0].sequence, journals[1].ranges.len()), (1101, 0));
}

#[test]
fn a_range_survives_being_killed_inside_the_profilers_stop() {
    let sandbox = Sandbox::new();
    let done =
        sandbox.finish(sandbox.preloaded(JOB, "select=reduce dir=run STANDIN_KILL_AT=1").args(["reduce", "gather"]));
    let journal = &sandbox.journals("run")[0];
    assert_eq!((done.code, journal.liveness), (137, Liveness::Current));
    assert_eq!((journal.ranges[0].state, journal.ranges[0].launches), (RangeState::Closed, 1));
}

#[test]
fn a_lost_connection_is_recorded_when_the_job_polls_for_it_and_no_other_error_is() {
    let (success, system_error, remote_error) = (0, 2, 6);
    for (state, is_lost) in [(success, false), (system_error, false), (remote_error, true)] {
        let sandbox = Sandbox::new();
        let program = sandbox.compile("polling_threads.c", "polling", &[NCCL, CUDA]);
        sandbox.finish(&mut sandbox.preloaded(program, &format!("dir=run STANDIN_ASYNC_ERROR={state}"))).succeeded();
        assert_eq!(sandbox.journals("run")[0].pulse.has_lost_a_peer, is_lost, "{state}");
    }
}

#[test]
fn a_network_file_system_is_never_mapped_and_gets_stamped_copies() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    let mut job = sandbox.preloaded(JOB, &format!("select=reduce dir=nfs LD_PRELOAD={LIBRARY}:{}", nfs.display()));
    let running = sandbox.start(job.args(["reduce", "await:go", "gather"]));
    let copied = || sandbox.journals("nfs").iter().filter(|journal| journal.recent.len() == 1).count() == 2;
    eventually(copied, || "a copy from each rank".into());
    let early = sandbox.journals("nfs").remove(0);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", early.origin.pid)).unwrap();
    let original = early.origin.original.unwrap();
    assert!(
        matches!(early.liveness, Liveness::Copied(_))
            && maps.contains(original.to_str().unwrap())
            && !maps.contains("/nfs/")
    );

    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait().succeeded().said_nothing();
    let last = sandbox.journals("nfs").remove(0);
    assert_eq!((last.liveness, last.recent.len(), original.exists()), (Liveness::Exited, 2, false));
}

#[test]
fn a_command_brings_in_what_killed_ranks_left_on_the_node() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    let mut run = sandbox.rangeshim_command("run --out nfs -- JOB reduce*7 kill");
    assert_eq!(sandbox.finish(run.env("LD_PRELOAD", nfs)).code, 137);
    let journals = sandbox.journals("nfs");
    assert_eq!(journals.len(), 2);
    for journal in journals {
        assert_eq!((journal.liveness, journal.recent.len()), (Liveness::Current, 7));
        assert!(!journal.origin.original.unwrap().exists());
    }
}

#[test]
fn a_stale_copy_reads_as_unknown_and_a_damaged_journal_is_named() {
    let sandbox = Sandbox::new();
    sandbox.finish(sandbox.preloaded(JOB, "select=send dir=run").args(["-n", "1", "kill"]));
    let file = std::fs::read_dir(sandbox.path("run")).unwrap().next().unwrap().unwrap().path();
    let mut copy = rangeshim_protocol::journal::copy(&file).unwrap();
    copy.set_copied(1);
    let bytes = copy.bytes();
    std::fs::write(&file, bytes).unwrap();
    let done = sandbox.rangeshim("report run").succeeded().said_once("stopped before it copied its latest calls");
    assert!(!done.err.contains("matched nothing"));
    std::fs::write(&file, &bytes[..100]).unwrap();
    sandbox.rangeshim("report run").failed_with("is cut off after 100 of");
}
