//! Format 3 of the journal, byte for byte. Words are little-endian, and all zeros means empty.
//!
//! Format 2 has the same layout, with zeros in [`RequestRecord`], in `signs_of_failure`, in the ids of layers and of
//! first sites, and in all flags of a communicator but the first. It has more text in place of the byte that holds each
//! warning's kind.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::details::{Details, TextId};
use crate::call::{Call, Dtype, Op, Reduction};
use crate::policy::Selection;

pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"RSHIMJNL");
pub(super) const VERSION: u64 = 3;

/// A journal has records for this many profiler ranges. Later ranges are still shown to the profiler, and counted.
pub const MAX_RANGES: usize = 256;
/// A journal describes this many communicators at one time.
pub const MAX_COMMS: usize = 1024;
pub(super) const MAX_TALLIES: usize = 1024;
pub(super) const MAX_NOTES: usize = 16;
pub(super) const MAX_ARRIVALS: usize = 63;
pub(super) const KERNELS_PER_RANGE: usize = 32;
pub(super) const NAME_BYTES: usize = 48 << 10;
/// Kernels that ran outside any profiler range may take this many bytes of the table of kernel names. Their names are
/// kept as suggestions, in case a selector matches nothing.
pub(super) const SUGGESTED_NAME_BYTES: usize = NAME_BYTES / 2;
pub(super) const TEXT_BYTES: usize = 64 << 10;

pub(super) const CAPACITY_AT: usize = offset_of!(Header, capacity);
pub(super) const CALLS_AT: usize = offset_of!(Header, calls);
pub(super) const RING_AT: usize = offset_of!(Journal, texts) + TEXT_BYTES;
const _: () = assert!(RING_AT.is_multiple_of(size_of::<RingRecord>()), "each call has a cache line to itself");

pub(super) const COMM_ENDED: u64 = 1;

pub(super) const CALL: u64 = 0;
pub(super) const APP: u64 = 1;
pub(super) const KERNEL: u64 = 2;

macro_rules! records {
    ($($record:item)*) => { $(#[derive(FromBytes, IntoBytes, KnownLayout)] #[repr(C)] $record)* };
}

records! {
    /// A journal as it lies in a file or in mapped memory.
    pub struct Journal {
        pub(super) header: Header,
        pub(super) comms: [CommRecord; MAX_COMMS],
        /// A hash table that counts how often the rank has made each distinct NCCL call.
        pub(super) tallies: [TallyRecord; MAX_TALLIES],
        /// A hash table that counts, without their sizes, the calls that found no room in `tallies`.
        pub(super) tallies_of_other_sizes: [TallyRecord; 256],
        pub(super) ranges: [RangeRecord; MAX_RANGES],
        /// The library's latest warnings. Each lies at its serial number modulo the array's length.
        pub(super) notes: [NoteRecord; MAX_NOTES],
        /// When the rank's CUDA streams reached its latest collectives. Each record lies at its key modulo the array's
        /// length.
        pub(super) arrivals: [ArrivalRecord; MAX_ARRIVALS],
        /// Kernel names, each ended by a zero byte.
        pub(super) names: [AtomicU8; NAME_BYTES],
        /// Call sites, layers and NCCL's choices of algorithm, as JSON, each after a zero byte. A [`TextId`] is an
        /// offset into this array.
        pub(super) texts: [AtomicU8; TEXT_BYTES],
        /// A ring buffer of the latest NCCL calls. Each lies at its number modulo the length, which is a power of two.
        pub(super) ring: [RingRecord],
    }

    pub(super) struct Header {
        pub magic: AtomicU64,
        pub version: AtomicU64,
        pub pid: AtomicU64,
        pub started: AtomicU64,
        pub exited: AtomicU64,
        /// When this copy of the journal was taken. It is 0 in the journal that the hooks write.
        pub copied: AtomicU64,
        pub host: Text<72>,
        pub program: Text<40>,
        pub request: RequestRecord,
        /// The path of the node-local journal that the hooks write, if the run directory is on a network file system
        /// and so gets only periodic copies.
        pub original: Text<256>,
        pub rank: AtomicU64,
        pub local_rank: AtomicU64,
        pub world_size: AtomicU64,
        pub rank_source: Text<32>,
        /// The GPU's UUID; zeros if it is not known.
        pub gpu: [AtomicU64; 2],
        /// The GPU's number of SMs, or 0 if that is not known.
        pub gpu_sms: AtomicU64,
        /// The most bytes that the GPU's DRAM moves in a second, or 0 if that is not known.
        pub gpu_dram_peak: AtomicU64,
        pub chosen: AtomicU64,
        /// Whether the rank has finished collecting GPU counters for its current policy.
        pub has_collected: AtomicU64,
        /// Tells whether the rank is making a communicator: bit 0 is set while it is, and bit 1 if that is a split. The
        /// high half is how many ranks take part.
        pub joining: AtomicU64,
        pub select: Text<{ Selection::MAX_TEXT }>,
        /// Identifies the set of selectors in force: by the serial number of the policy that holds them, or by the time
        /// at which the job set them through `rangeshim_arm`.
        pub selection_serial: AtomicU64,
        /// Whether new selectors are still inactive, because the rank has yet to reach the collective at which all
        /// ranks agreed to start using them.
        pub waiting: AtomicU64,
        pub matches: [AtomicU64; Selection::MAX_SELECTORS],
        pub made: [AtomicU64; Selection::MAX_SELECTORS],
        pub calls: AtomicU64,
        pub untallied: AtomicU64,
        pub untimed: AtomicU64,
        pub captured: AtomicU64,
        pub comms: AtomicU64,
        pub ranges: AtomicU64,
        /// The low half counts all warnings so far. The high half counts those from before the rank adopted its latest
        /// profiling request.
        pub notes: AtomicU64,
        pub name_bytes: AtomicU64,
        pub text_bytes: AtomicU64,
        /// How many call sites and choices of algorithm found no room in `texts`.
        pub lost_texts: AtomicU64,
        /// How many NCCL calls the journal's ring buffer has room for.
        pub capacity: AtomicU64,
        pub pulse: PulseRecord,
    }

    /// The fields of a `Request`, which identifies the latest policy that asked the rank to profile, time or trace
    /// anything.
    pub(super) struct RequestRecord {
        pub serial: AtomicU64,
        pub ordinal: AtomicU64,
        /// A `RequestKind`, or 0 while no policy has asked the rank for any profiling.
        pub kind: AtomicU64,
    }

    pub(super) struct NoteRecord {
        pub text: Text<383>,
        /// The low four bits are the warning's `NoteKind`. The high four tell in which lap of the ring buffer it was
        /// written, and are 0 during the write (see `notes.rs`).
        pub kind: AtomicU8,
    }

    pub(super) struct PulseRecord {
        pub machine: AtomicU64,
        pub restarts: AtomicU32,
        /// Bit 0 is set once NCCL has told the rank that its connection to another rank is lost, and bit 1 once the
        /// process exits with a status other than 0.
        pub signs_of_failure: AtomicU32,
        pub first: AtomicU64,
        pub latest: AtomicU64,
        /// A `Pause` packed into bits: the state in which the library found the rank while it made no NCCL call.
        pub pause: AtomicU64,
        /// The value of `Journal::activity`, a count of the rank's NCCL activity, when `pause` was recorded. Once that
        /// count has changed, `pause` is out of date.
        pub pause_at: AtomicU64,
        /// How often the rank has entered or left an NCCL call that makes a communicator, or has seen the end of work
        /// that it was polling for.
        pub other_activity: AtomicU64,
        pub joining_id: AtomicU64,
        pub nccl_launches: AtomicU64,
    }

    pub(super) struct CommRecord {
        /// The communicator's place in the order of creation, plus one. It is 0 while the record is being written.
        pub number: AtomicU64,
        pub id: AtomicU64,
        pub nranks: AtomicU64,
        pub rank: AtomicU64,
        /// The bit [`COMM_ENDED`], and the others that `comm_calls.rs` draws.
        pub flags: AtomicU64,
        pub collectives: AtomicU64,
        /// The number, among all the rank's calls, of the communicator's latest call. It is 0 while that call is being
        /// written.
        pub latest_number: AtomicU64,
        pub latest: CallRecord,
        pub latest_sequence: AtomicU64,
        pub name: Text<64>,
    }

    pub(super) struct ArrivalRecord {
        pub key: AtomicU64,
        pub ready: AtomicU64,
        /// When the rank launched the collective. It is 0 if the rank collects no GPU counters for this collective, and
        /// 1 while the rank holds the launch back to start its counters.
        pub launch: AtomicU64,
    }

    pub(super) struct TallyRecord {
        pub hash: AtomicU64,
        /// The call's arguments. The third and fourth bytes of their first word also hold the [`TextId`] of the site
        /// where such a call was first made.
        pub call: CallRecord,
        pub calls: AtomicU64,
    }

    pub struct RingRecord {
        /// The call's number on this rank, from 1; 0 while the record is being written.
        pub(super) number: AtomicU64,
        /// The call's arguments. The third byte of their first word also holds the reduction operator, and the fourth
        /// whether a CUDA graph replayed the call, and whether the call is withdrawn.
        pub(super) call: CallRecord,
        /// The call's sequence number, with the [`TextId`] of its layer in the highest 16 bits.
        pub(super) sequence: AtomicU64,
        pub(super) time: AtomicU64,
        pub(super) stream: AtomicU64,
        /// Four fields of 16 bits. From the low end, they identify the call's NCCL group, its communicator (as
        /// [`Details::lane`] does), its call site, and the algorithm that NCCL chose. The last two are [`TextId`]s.
        pub(super) links: AtomicU64,
    }

    pub(super) struct RangeRecord {
        /// A `RangeState`; 0 while the record is being written.
        pub state: AtomicU64,
        /// The low half holds the range's `Flags`, and the high half holds `Range::skew_ns`.
        pub flags: AtomicU64,
        /// What opened the profiler range: `CALL` for an NCCL call, `APP` for the job's own profiler start, or `KERNEL`
        /// plus the offset of a kernel's name.
        pub subject: AtomicU64,
        pub call: CallRecord,
        pub sequence: AtomicU64,
        pub selector: AtomicU64,
        pub occurrence: AtomicU64,
        pub calls: AtomicU64,
        pub launches: AtomicU64,
        /// The [`TextId`] of the call's site, with that of its layer in the highest 16 bits.
        pub site: AtomicU64,
        pub choice: AtomicU64,
        /// The kernels launched in the profiler range. Each word has the offset of a kernel's name in its high half,
        /// and that kernel's number of launches in its low half.
        pub kernels: [AtomicU64; KERNELS_PER_RANGE],
    }

    /// A [`Call`] in three words. The first has the op, the type and the communicator, the second has the
    /// communicator's size and the peer, and the third has the size in bytes.
    pub(super) struct CallRecord([AtomicU64; 3]);
}

/// A text of at most `N` bytes of UTF-8, padded with zero bytes.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(transparent)]
pub(super) struct Text<const N: usize>([AtomicU8; N]);

impl<const N: usize> Text<N> {
    /// Stores as much of `text` as fits.
    pub fn set(&self, text: &str) {
        let bytes = text.bytes().chain(std::iter::repeat(0));
        self.0.iter().zip(bytes).for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }

    pub fn get(&self) -> String {
        text_at(&self.0)
    }
}

/// The text up to the first zero byte.
pub(super) fn text_at(cells: &[AtomicU8]) -> String {
    let bytes: Vec<u8> = cells.iter().map(|cell| cell.load(Relaxed)).take_while(|byte| *byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

const NO_DTYPE: u8 = u8::MAX;
const NO_PEER: u32 = u32::MAX;
const NO_SIZE: u64 = u64::MAX;

/// Packs `call` into the three words of a [`CallRecord`]. The op is stored plus one, so that zeros mean no call.
#[inline]
pub(super) fn pack(call: &Call) -> [u64; 3] {
    let dtype = call.dtype.map_or(NO_DTYPE, Dtype::code);
    [
        (call.op as u64 + 1) | u64::from(dtype) << 8 | u64::from(call.comm) << 32,
        u64::from(call.nranks) | u64::from(call.peer.unwrap_or(NO_PEER)) << 32,
        call.size.unwrap_or(NO_SIZE),
    ]
}

pub(super) const CHOICE_SHIFT: u32 = 48;
const LAYER_SHIFT: u32 = 48;
const FIRST_SITE_SHIFT: u32 = 16;

/// Puts the id of a `layer` into the highest 16 bits of `word`, which must not need them.
#[inline(always)]
pub(super) fn pack_layer(word: u64, layer: Option<TextId>) -> u64 {
    word | u64::from(layer.map_or(0, TextId::get)) << LAYER_SHIFT
}

/// Undoes [`pack_layer`].
pub(super) fn unpack_layer(word: u64) -> (u64, Option<TextId>) {
    (word & ((1 << LAYER_SHIFT) - 1), TextId::new((word >> LAYER_SHIFT) as u16))
}

impl TallyRecord {
    pub fn set_first_site(&self, site: TextId) {
        self.call.0[0].fetch_or(u64::from(site.get()) << FIRST_SITE_SHIFT, Relaxed);
    }

    pub fn first_site(&self) -> Option<TextId> {
        TextId::new((self.call.0[0].load(Relaxed) >> FIRST_SITE_SHIFT) as u16)
    }
}

/// Packs a call's reduction operator, and whether a CUDA graph replayed it, into the bytes that [`pack`] leaves free in
/// its first word.
#[inline(always)]
pub(super) fn pack_manner(details: &Details) -> u64 {
    details.reduction.map_or(0, |reduction| reduction as u64) << 16 | u64::from(details.is_replayed) << 24
}

#[inline(always)]
pub(super) fn pack_links(details: &Details) -> u64 {
    u64::from(details.group) | u64::from(details.lane) << 16 | u64::from(details.site.map_or(0, TextId::get)) << 32
}

const WITHDRAWN: u64 = 1 << 25;

impl RingRecord {
    pub(super) fn set_withdrawn(&self) {
        self.call.0[0].fetch_or(WITHDRAWN, Relaxed);
    }

    /// Unpacks the call's [`Details`], such as its time, CUDA stream and NCCL group, from the record's packed words.
    pub(super) fn details(&self) -> Details {
        // The call's first word has the reduction operator in bits 16-23, and in bit 24 whether a CUDA graph replayed
        // the call.
        let what = self.call.0[0].load(Relaxed);
        // The word `links` packs 16-bit ids. From the low end, they identify the call's NCCL group, its communicator
        // (`lane`), and the place in the job's code that made it (`site`).
        let links = self.links.load(Relaxed);
        Details {
            time: self.time.load(Relaxed),
            stream: self.stream.load(Relaxed),
            reduction: Reduction::from_code((what >> 16) as u8),
            is_replayed: what >> 24 & 1 != 0,
            is_withdrawn: what & WITHDRAWN != 0,
            group: links as u16,
            lane: (links >> 16) as u16,
            site: TextId::new((links >> 32) as u16),
            layer: unpack_layer(self.sequence.load(Relaxed)).1,
        }
    }
}

/// Hashes `call` for the table that counts distinct calls. The hash is never 0, which marks a free slot there, and its
/// high bits are the well-mixed ones. The communicator's size is left out, since the communicator's index implies it.
#[inline(always)]
pub(super) fn hash(call: &Call) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    // `what` has the op in bits 0-7, the element type from bit 8, and the communicator's index in bits 32-63. The high
    // half of `who` is the peer's rank, or all ones if the call has no peer.
    let [what, who, size] = pack(call);
    // Pack the NCCL call's op, element type, communicator and peer into one word, to be hashed. The expression groups
    // as `what ^ (((peer + 1) << 12) & 0xffff_f000)`. So the peer goes into bits 12-31, which `what` leaves zero if the
    // element type is known. For a call with no peer, `peer + 1` is 2^32, which the mask drops.
    let all_but_size = what ^ (who >> 32).wrapping_add(1) << 12 & 0xffff_f000;
    // Mix the NCCL call's size and its other arguments into one hash. Multiplying by the large constant `ODD` spreads
    // each bit's effect to the higher bits. The rotation brings the size's well-mixed high bits down, so that the
    // second multiplication spreads them too.
    (size.wrapping_mul(ODD).rotate_left(29) ^ all_but_size).wrapping_mul(ODD) | 1
}

impl CallRecord {
    /// Stores an NCCL call's arguments, given as the three words that [`pack`] makes of them.
    #[inline(always)]
    pub fn set(&self, [what, who, size]: [u64; 3]) {
        self.0[0].store(what, Relaxed);
        self.0[1].store(who, Relaxed);
        self.0[2].store(size, Relaxed);
    }

    /// Unpacks the call, or returns `None` if the record is blank or has an unknown op.
    pub fn get(&self) -> Option<Call> {
        // The lowest byte of `what` is the NCCL operation's code plus one. So it is 0 in a record that was never
        // written, and such a record gives `None`.
        let [what, who, size] = self.0.each_ref().map(|cell| cell.load(Relaxed));
        Some(Call {
            op: *Op::ALL.get(usize::from(what as u8).checked_sub(1)?)?,
            dtype: Dtype::from_nccl(((what >> 8) as u8).into()),
            comm: (what >> 32) as u32,
            nranks: who as u32,
            peer: Some((who >> 32) as u32).filter(|peer| *peer != NO_PEER),
            size: Some(size).filter(|size| *size != NO_SIZE),
        })
    }
}
