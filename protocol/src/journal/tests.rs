use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::*;
use crate::{Call, Dtype, Op};

fn call(size: u64) -> Call {
    Call { op: Op::Send, size: Some(size), dtype: Dtype::parse("bf16"), comm: 3, nranks: 8, peer: Some(0) }
}

fn started() -> Box<Journal> {
    let journal = Journal::in_memory().unwrap();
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
    journal.note("careful");

    let snapshot = through_a_file(journal.as_mut_bytes()).unwrap();
    assert_eq!((snapshot.origin.pid, snapshot.origin.host.as_str()), (42, "node1"));
    assert_eq!(snapshot.identity, identity);
    assert_eq!(snapshot.selectors[1], Progress { selector: "op=send,skip=1".into(), matches: 1, ranges: 1 });
    let range = &snapshot.ranges[0];
    assert_eq!(range.label(5), "send 1KiB bfloat16 peer=0 comm=3 #1 rank=5");
    assert_eq!((range.state, range.flags, range.sequence, range.launches), (RangeState::Closed, Flags::GROUPED, 9, 3));
    let kernels: Vec<_> = range.kernels.iter().map(|kernel| (kernel.name.as_str(), kernel.launches)).collect();
    assert_eq!(kernels, [("first", 2), ("first_not", 1)]);
    assert_eq!(snapshot.notes, ["careful"]);
}

#[test]
fn overflow_is_counted_and_never_lost_in_silence() {
    let journal = started();
    for size in 0..3000 {
        journal.tally(&call(size));
        journal.log_call(&call(size), size);
        let index = journal.open_range(&Range::new(Subject::Call(call(size)), size, 0, size));
        journal.add_range_kernel(0, &format!("{index:0>100}"));
    }
    let snapshot = journal.snapshot();
    assert_eq!(snapshot.tallies.len() as u64 + snapshot.untallied, 3000);
    assert!(snapshot.tallies.len() > 1000);
    assert!(snapshot.recent.iter().map(|recent| recent.sequence).eq(3000 - 1024..3000));
    assert_eq!((snapshot.ranges.len(), snapshot.ranges_made), (MAX_RANGES, 3000));
    assert_eq!((snapshot.ranges[0].kernels.len(), snapshot.ranges[0].launches), (32, 3000));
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
    let mut journal = started();
    Journal::stamp_copy(journal.as_mut_bytes(), 99);
    assert_eq!(journal.snapshot().liveness, Liveness::Copied(99));
    journal.set_exited();
    assert_eq!(journal.snapshot().liveness, Liveness::Exited);
}

#[test]
fn bad_files_are_told_apart() {
    let mut journal = started();
    let bytes = journal.as_mut_bytes();
    assert!(matches!(through_a_file(&bytes[..1000]), Err(ReadError::CutOff(1000))));
    assert!(matches!(through_a_file(b""), Err(ReadError::CutOff(0))));
    assert!(matches!(through_a_file(b"something else"), Err(ReadError::Foreign)));
    bytes[8] = 2;
    assert!(matches!(through_a_file(bytes), Err(ReadError::Newer(2))));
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
