use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::*;
use crate::call::{Call, Choice, Dtype, Op, Reduction, Site};
use crate::run::note::{Note, NoteKind};

fn call(size: u64) -> Call {
    Call { op: Op::Send, size: Some(size), dtype: Dtype::parse("bf16"), comm: 3, nranks: 8, peer: Some(0) }
}

fn started() -> Box<Journal> {
    let journal = Journal::in_memory(Journal::FEWEST_CALLS).unwrap();
    journal.begin(&Origin { host: "node1".into(), pid: 42, program: "python".into(), started: 7, original: None });
    journal
}

fn through_a_file(bytes: &[u8]) -> Result<Snapshot, ReadError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    read(file.path())
}

#[test]
fn what_is_written_reads_back() {
    let mut journal = started();
    let identity = Identity { rank: 5, local_rank: 1, world_size: Some(8), source: "RANK".into() };
    journal.set_identity(&identity, true);
    journal.set_selection(&"recv;send,skip=1".parse().unwrap());
    journal.count_match(1);
    let index = journal.open_range(&Range::new(Subject::Call(call(1024)), 9, 1, 1));
    journal.flag_range(index, Flags::GROUPED);
    for name in ["first", "first_not", "first"] {
        journal.add_range_kernel(index, name);
    }
    journal.close_range(index);
    journal.note(NoteKind::TimingStopped, "careful");

    let snapshot = through_a_file(journal.as_mut_bytes()).unwrap();
    assert_eq!((snapshot.origin.pid, snapshot.origin.host.as_str()), (42, "node1"));
    assert_eq!(snapshot.identity, identity);
    assert_eq!(snapshot.selectors[1], Progress { selector: "op=send,skip=1".into(), matches: 1, ranges: 1 });
    let range = &snapshot.ranges[0];
    assert_eq!(range.label(5), "send 1KiB bfloat16 peer=0 comm=3 #1 rank=5");
    assert_eq!((range.state, range.flags, range.sequence, range.launches), (RangeState::Closed, Flags::GROUPED, 9, 3));
    let kernels: Vec<_> = range.kernels.iter().map(|kernel| (kernel.name.as_str(), kernel.launches)).collect();
    assert_eq!(kernels, [("first", 2), ("first_not", 1)]);
    assert_eq!(snapshot.notes, [Note { kind: NoteKind::TimingStopped, text: "careful".into() }]);
}

#[test]
fn overflow_is_counted_and_never_lost_in_silence() {
    let journal = started();
    let comm = journal.add_comm(3, 1, "");
    for size in 0..3000 {
        journal.tally(&call(size));
        journal.log_call(comm, &call(size), size, &Details::default());
        let index = journal.open_range(&Range::new(Subject::Call(call(size)), size, 0, size));
        journal.add_range_kernel(0, &format!("{index:0>100}"));
    }
    let snapshot = journal.snapshot();
    let others = snapshot.tallies.last().unwrap();
    assert_eq!(
        (others.call.size, snapshot.tallies.len() as u64 - 1 + others.calls, snapshot.untallied),
        (None, 3000, 0)
    );
    assert!(snapshot.tallies.len() > 1000);
    assert!(snapshot.recent.iter().map(|recent| recent.sequence).eq(3000 - 1024..3000));
    assert_eq!((snapshot.ranges.len(), snapshot.ranges_made), (MAX_RANGES, 3000));
    assert_eq!((snapshot.ranges[0].kernels.len(), snapshot.ranges[0].launches), (32, 3000));
}

#[test]
fn a_call_reads_back_with_how_it_was_made_and_how_nccl_ran_it() {
    let mut journal = started();
    let site = Site::from(crate::Frame { file: "a\0\"b.py".into(), line: Some(7), function: "f".into() });
    let layer = crate::Layer::of_module("layers.3").unwrap();
    let choice = Choice::new("RING", "LL", 2);
    let comm = journal.add_comm(3, 1, "tp");
    let id = journal.add_text(&site);
    let details = Details {
        is_withdrawn: false,
        time: 1,
        stream: 2,
        reduction: Some(Reduction::Avg),
        is_replayed: true,
        group: 3,
        lane: 4,
        site: id,
        layer: journal.add_layer(&layer),
    };
    journal.set_call_choice(journal.log_call(comm, &call(8), 5, &details), journal.add_text(&choice).unwrap());
    assert_eq!(journal.add_text(&site), id);

    let snapshot = through_a_file(journal.bytes()).unwrap();
    let recent = snapshot.recent[0];
    assert_eq!((recent.call, recent.sequence, recent.details), (call(8), 5, details));
    assert_eq!(Vec::from_iter(snapshot.layers), [(details.layer.unwrap(), layer)]);
    assert_eq!((&snapshot.sites[&id.unwrap()], &snapshot.choices[&recent.choice.unwrap()]), (&site, &choice));
}

#[test]
fn layers_without_end_leave_room_for_sites() {
    let journal = started();
    let layer = |step: u32| crate::Layer::of_module(&format!("{step:0200}")).unwrap();
    assert!((0..400).any(|step| journal.add_layer(&layer(step)).is_none()));
    let site = Site::from(crate::Frame { file: "late.py".into(), line: Some(7), function: "f".into() });
    assert!(journal.add_text(&site).is_some());
    assert_eq!(journal.snapshot().lost_texts, 0);
}

#[test]
fn a_long_ring_is_read_from_any_call_on() {
    let mut journal = Journal::in_memory(1 << 14).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    journal.begin(&Origin::default());
    let comm = journal.add_comm(0, 1, "");
    for sequence in 0..20_000 {
        journal.log_call(comm, &call(8), sequence, &Details::default());
    }
    std::fs::write(file.path(), journal.bytes()).unwrap();
    let oldest = 20_001 - (1 << 14);
    for (calls, first) in [
        (Calls::None, 20_001),
        (Calls::Latest, 20_001 - 2048),
        (Calls::After(9), oldest),
        (Calls::After(16_000), 16_001),
    ] {
        assert!(read_with(file.path(), calls).unwrap().recent.iter().map(|recent| recent.number).eq(first..=20_000));
    }
}

#[test]
fn communicators_that_have_ended_give_way_to_new_ones_and_live_ones_stay() {
    let journal = started();
    for index in 0..5000 {
        let comm = journal.add_comm(index, index.into(), "");
        if index % 1000 != 7 {
            journal.end_comm(comm);
        }
    }
    let snapshot = journal.snapshot();
    assert!(snapshot.comms.iter().filter(|comm| !comm.ended).map(|comm| comm.id).eq([7, 1007, 2007, 3007, 4007]));
    assert_eq!((snapshot.comms_made, snapshot.comm(4999).unwrap().id), (5000, 4999));
}

#[test]
fn texts_past_their_room_are_counted() {
    let journal = started();
    let kept = (0..100).filter(|number| journal.add_text(&format!("{number:1000}")).is_some()).count();
    assert_eq!((kept, journal.snapshot().lost_texts), (65, 35));
}

#[test]
fn threads_share_the_tallies() {
    let journal = started();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..10_000).for_each(|n| _ = journal.tally(&call(n % 100))));
        }
    });
    let tallies = journal.snapshot().tallies;
    assert_eq!(tallies.len(), 100);
    assert!(tallies.iter().all(|tally| tally.calls == 400));
}

#[test]
fn a_copy_carries_its_time_until_the_process_exits() {
    let journal = started();
    journal.set_copied(99);
    assert_eq!(journal.snapshot().liveness, Liveness::Copied(99));
    journal.set_exited();
    assert_eq!(journal.snapshot().liveness, Liveness::Exited);
}

#[test]
fn bad_files_are_told_apart() {
    let mut journal = started();
    let bytes = journal.as_mut_bytes();
    assert!(matches!(through_a_file(&bytes[..1000]), Err(ReadError::CutOff(1000, _))));
    assert!(matches!(through_a_file(b""), Err(ReadError::CutOff(0, _))));
    assert!(matches!(through_a_file(b"something else"), Err(ReadError::Foreign)));
    bytes[8] = 4;
    assert!(matches!(through_a_file(bytes), Err(ReadError::Newer(4))));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]
    #[test]
    fn garbage_behind_a_good_header_stays_within_bounds(pattern in proptest::collection::vec(0u8..4, 1..200)) {
        let mut journal = started();
        journal.as_mut_bytes()[16..].iter_mut().zip(pattern.iter().cycle()).for_each(|(byte, value)| *byte = *value);
        prop_assert!(journal.snapshot().ranges.len() <= MAX_RANGES);
    }
}

#[test]
fn ranks_that_launch_one_kernel_are_peers_only_if_what_it_tells_puts_them_in_one_set() {
    // The peers of rank 0 among four, if each tells `nranks` and its entry of `members`, and has these communicators.
    let peers = |nranks: u32, members: [u32; 4], comms: &[[u32; 2]]| {
        let comm = |id, nranks, rank| Communicator { id, nranks, rank, collectives: 1, ..Communicator::default() };
        let journal = |rank: u32| {
            let joined =
                |(id, pair): (u64, &[u32; 2])| Some(comm(id, 2, pair.iter().position(|it| *it == rank)? as u32));
            Snapshot {
                identity: Identity { rank, world_size: Some(4), ..Identity::default() },
                comms: (1..).zip(comms).filter_map(joined).collect(),
                implied_comms: vec![comm(99, nranks, members[rank as usize])],
                ..Snapshot::default()
            }
        };
        Vec::from_iter((1..4).filter(|rank| journal(0).shares_comm(99, &journal(*rank))))
    };
    let (grid, untold) = ([[0, 1], [2, 3], [0, 2], [1, 3]], [Communicator::UNKNOWN_RANK; 4]);
    assert_eq!(peers(4, untold, &[]), [1, 2, 3]);
    assert_eq!(peers(2, [0, 1, 0, 1], &[]), [1]);
    assert_eq!(peers(2, [0, 1, 0, 1], &grid), [1]);
    assert_eq!(peers(2, [0, 0, 1, 1], &grid), [2]);
    assert_eq!(peers(2, untold, &grid[..2]), [1]);
    assert!(peers(2, untold, &grid).is_empty() && peers(0, untold, &grid[..2]).is_empty());
}
