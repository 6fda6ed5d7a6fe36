//! A process that drives several GPUs has a rank for each.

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
