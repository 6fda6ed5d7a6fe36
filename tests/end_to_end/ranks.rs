//! Who is which rank (rule 6), and how communicators are known.

use std::fs;
use std::process::Command;

use rangeshim_protocol::journal::{Flags, RangeState, Snapshot};
use rangeshim_protocol::reading::{self, Reading};
use rangeshim_protocol::{files, times};

use crate::requests::await_last_window;
use crate::support::{CUDA, NCCL, Sandbox, eventually};

/// The processes that made a range.
fn marking(sandbox: &Sandbox, processes: u32) -> Vec<u32> {
    (0..processes).filter(|process| sandbox.timeline(*process).contains('[')).collect()
}

#[test]
fn the_rank_list_decides_who_marks() {
    for (ranks, expected) in
        [("", &[0][..]), ("1,3", &[1, 3]), ("1-2", &[1, 2]), ("local:2", &[2]), ("all", &[0, 1, 2, 3])]
    {
        let sandbox = Sandbox::new();
        sandbox.job(&format!("select=allreduce,skip=1 ranks={ranks}"), "-n 4 allreduce*3").said_nothing();
        assert_eq!(marking(&sandbox, 4), expected);
    }
}

#[test]
fn the_environment_is_read_at_the_first_communicator() {
    let sandbox = Sandbox::new();
    sandbox.job("dir=run", "-e bare 0/setenv:RANK=1 1/setenv:RANK=0 setenv:RANGESHIM_SELECT=reduce init reduce");
    assert_eq!(marking(&sandbox, 2), [1]);
    assert_eq!(sandbox.journals("run")[0].identity.source, "RANK");
}

#[test]
fn with_no_usable_variable_the_first_communicator_of_several_ranks_tells() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce ranks=1 dir=run SLURM_PROCID=0 SLURM_NTASKS=1", "-e bare alone init use:1 reduce");
    assert_eq!(marking(&sandbox, 2), [1]);
    let identities: Vec<_> =
        sandbox.journals("run").into_iter().map(|each| (each.identity.rank, each.identity.source)).collect();
    assert_eq!(identities, [(0, "communicator".into()), (1, "communicator".into())]);
}

/// The command for `pairs_then_all.c`, whose four workers first meet in pairs.
fn server(sandbox: &Sandbox, settings: &str) -> Command {
    let program = sandbox.compile("pairs_then_all.c", "server", &[NCCL, CUDA]);
    sandbox.preloaded(program, &format!("dir=run {settings}"))
}

/// Runs that server briefly, and returns its journals in the order of its workers.
fn served(settings: &str) -> Vec<Snapshot> {
    let sandbox = crate::counters::with_cupti();
    for file in ["warm", "stop"] {
        fs::write(sandbox.path(file), "").unwrap();
    }
    sandbox.finish(&mut server(&sandbox, settings)).succeeded();
    let mut journals = sandbox.journals("run");
    journals.sort_by_key(|journal| journal.comms[1].rank);
    journals
}

#[test]
fn without_a_launcher_the_largest_communicator_numbers_the_ranks() {
    let journals = served("select=count=1 ranks=2");
    let outcome = Vec::from_iter(journals.iter().map(|it| (it.identity.rank, it.chosen, it.ranges.len())));
    assert_eq!(outcome, [(0, false, 0), (1, false, 0), (2, true, 1), (3, false, 0)]);
}

#[test]
fn a_rank_that_loses_its_number_ends_its_range_and_leaves_the_claim_to_the_rank_that_keeps_the_number() {
    let journals = served("select=span=999 ranks=0");
    assert_eq!(Vec::from_iter(journals.iter().map(|it| it.chosen)), [true, false, false, false]);
    let (warm_up, wanted) = (&journals[2].ranges[0], &journals[0].ranges[0]);
    assert!(warm_up.state == RangeState::Closed && warm_up.flags.has(Flags::CUT_SHORT), "{warm_up:?}");
    assert_eq!(wanted.call().unwrap().nranks, 4);
}

#[test]
fn a_rank_that_loses_its_number_withdraws_the_reading_that_it_has_begun() {
    let sandbox = crate::counters::with_cupti();
    fs::write(sandbox.path("warm"), "").unwrap();
    // The reading needs six passes, and the warm-up has four calls.
    let running = sandbox.start(&mut server(&sandbox, "select=count=1 ranks=0 metrics=pcie,dram cupti=lib64"));
    running.wait_for("rank 2 made a range as rank 0");
    let readings = || {
        let saved = files::with_extension(&sandbox.path("run").join(reading::FOLDER), "json").unwrap();
        let readings = saved.iter().filter_map(|file| Reading::read(file).ok());
        Vec::from_iter(readings.map(|reading| (reading.range.call().unwrap().nranks, reading.state)))
    };
    eventually(|| readings() == [(4, reading::State::Complete)], || format!("one reading, and not {:?}", readings()));
}

#[test]
fn explain_goes_on_when_a_rank_loses_the_number_0_and_covers_the_ranks_by_their_new_numbers() {
    let sandbox = crate::explain::with_cupti();
    let _running = sandbox.start(&mut server(&sandbox, "explain=1 for=500ms cupti=lib64"));
    eventually(|| sandbox.path("run").join(times::FOLDER).exists(), || "times of the second pair".into());
    fs::write(sandbox.path("warm"), "").unwrap();
    await_last_window(&sandbox);
    let report = || sandbox.rangeshim("report run --format json");
    eventually(|| report().json()["step"].is_object(), || report().out);
    let step = report().json()["step"].take();
    let ranks = Vec::from_iter(step["ranks"].as_array().unwrap().iter().map(|it| &it["rank"]));
    assert_eq!(ranks, [0, 1, 2, 3]);
    assert_eq!(step["series"][0]["op"], "allreduce");
}

#[test]
fn a_second_claimant_of_a_rank_is_refused_by_name_in_each_launch() {
    let sandbox = Sandbox::new();
    for _launch in 0..2 {
        let done = sandbox.job("select=reduce dir=run RANGESHIM_RANK=0", "-e reduce*2");
        assert_eq!(marking(&sandbox, 2).len(), 1);
        let refusal = done.said_once("has already claimed rank 0").err;
        assert_eq!(refusal.matches("standin-job (pid ").count(), 2, "{refusal}");
    }
}

#[test]
fn a_range_that_was_made_under_a_wrong_guess_is_pointed_out() {
    let done = Sandbox::new().job("select=kernel=gemm", "-e bare kernel:gemm init");
    done.said_once("rank 1 made a range as rank 0");
}

#[test]
fn every_way_to_make_a_communicator_gives_it_a_number_and_an_id_that_members_share() {
    let sandbox = Sandbox::new();
    let made = "initconfig initscalable split:2 ( split:1 ) grow without:0 shrink:1";
    let used = "use:5 reduce use:4 reduce use:3 reduce use:2 reduce use:1 reduce use:6 1/reduce 2/reduce 3/reduce \
                use:7 0/reduce 2/reduce 3/reduce";
    sandbox.job("dir=run", &format!("-n 4 {made} {used}")).said_nothing();
    let journals = sandbox.journals("run");
    let shapes = |rank: usize| journals[rank].comms.iter().map(|comm| (comm.rank, comm.nranks)).collect::<Vec<_>>();
    assert_eq!(shapes(3), [(3, 4), (3, 4), (3, 4), (1, 2), (3, 4), (3, 4), (2, 3), (2, 3)]);
    assert_eq!(shapes(0), [(0, 4), (0, 4), (0, 4), (0, 2), (0, 4), (0, 4), (0, 3)]);
    assert!(journals[3].recent.iter().map(|recent| recent.call.comm).eq([5, 4, 3, 2, 1, 6, 7]));

    let ids = |rank: usize| journals[rank].comms.iter().map(|comm| comm.id).collect::<Vec<_>>();
    assert_eq!(ids(3).iter().collect::<std::collections::HashSet<_>>().len(), 8);
    let shared: Vec<_> = ids(2).iter().zip(ids(3)).map(|(a, b)| *a == b).collect();
    assert_eq!(shared, [true, true, true, false, true, true, true, true]);
    assert_eq!((ids(1)[3], ids(0)[6]), (ids(3)[3], ids(3)[7]));
}

/// The stand-in always gives a new communicator the address of the last one that ended.
#[test]
fn a_reused_address_is_a_new_communicator() {
    let sandbox = Sandbox::new();
    sandbox.job("select=comm=2 dir=run", "init use:1 reduce destroy use:0 split:1 use:2 gather abort");
    assert_eq!(sandbox.timeline(0), "Reduce [ Gather ]");
    let journal = &sandbox.journals("run")[0];
    assert!(journal.comms.iter().map(|comm| comm.ended).eq([false, true, true]));
    assert_eq!(journal.ranges[0].sequence, 0);
}

#[test]
fn both_ends_of_a_transfer_give_it_the_same_sequence_number() {
    let sandbox = Sandbox::new();
    sandbox.job("dir=run", "-n 3 reduce 0/send:1:2 2/recv:1:0 0/send:1:1*2 1/recv:1:0*2 reduce");
    let sequences =
        |rank: usize| sandbox.journals("run")[rank].recent.iter().map(|call| call.sequence).collect::<Vec<_>>();
    assert_eq!([sequences(0), sequences(1), sequences(2)], [vec![0, 0, 0, 1, 1], vec![0, 0, 1, 1], vec![0, 0, 1]]);
}
