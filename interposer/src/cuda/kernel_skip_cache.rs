//! A cache of the kernels that no selector matches, by handle. The launch hook "skips" such a kernel: it forwards the
//! launch without looking up the kernel's name. Kernels that communicate are as a rule not skipped, so their names
//! are cached instead.
//!
//! The cache is set-associative and takes no lock. It stores each handle plus a salt, so changing the salt empties it:
//!
//! ```text
//! salt 100   kernel 7 is marked as skippable    its set holds 107
//! salt 100   kernel 7 is launched               107 is in the set: skip it
//! salt 200   kernel 7 is launched               207 is not in the set: look at its name
//! ```

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rangeshim_protocol::KernelName;
use rangeshim_protocol::fast_path::slot_of;

use crate::cuda::function::Function;

/// The set-associative cache of kernels that no selector matches has `2^SET_BITS` sets, of `WAYS` kernels each.
const SET_BITS: u32 = 11;
const WAYS: usize = 4;
/// The cache stores each handle plus a salt, and is emptied by adding this to the salt. It is 2^64 divided by the
/// golden ratio, which keeps successive salts far apart.
const SALT_STEP: usize = 0x9e37_79b9_7f4a_7c15;

/// The kernels that no selector matches, as a set-associative cache. Each entry is a kernel's handle plus the value of
/// `SALT` at the time of storing, or 0 if the entry is free.
static SETS: [[AtomicUsize; WAYS]; 1 << SET_BITS] = [const { [const { AtomicUsize::new(0) }; WAYS] }; 1 << SET_BITS];
static SALT: AtomicUsize = AtomicUsize::new(SALT_STEP);
/// Counts the evictions from the cache's full sets. The count picks the entry to evict from a set, round robin.
static EVICTIONS: AtomicUsize = AtomicUsize::new(0);

/// Each thread caches the names of up to `2^NAME_BITS` kernels that communicate.
const NAME_BITS: u32 = 4;

thread_local! {
    /// The names of the communicating kernels that this thread has launched lately. Each name's key is the kernel's
    /// handle plus `SALT`, so that changing `SALT` invalidates them all.
    static RECENT_NAMES: [Cell<Option<(usize, &'static KernelName)>>; 1 << NAME_BITS] =
        const { [const { Cell::new(None) }; 1 << NAME_BITS] };
}

/// A kernel's key in the cache of kernels that no selector matches: its handle plus the current `SALT`. Make this
/// before checking the kernel against the selectors. If those are replaced meanwhile, `SALT` changes, so storing the
/// stale key has no effect.
pub struct CacheEntry {
    set: &'static [AtomicUsize; WAYS],
    entry: usize,
}

impl CacheEntry {
    #[inline(always)]
    pub fn of(function: Function) -> CacheEntry {
        CacheEntry { set: &SETS[slot_of(function.0, SET_BITS)], entry: function.0.wrapping_add(SALT.load(Acquire)) }
    }

    /// Returns the entries that hold this kernel, among those of the cache set to which its handle maps.
    #[inline(always)]
    fn matching_ways(&self) -> impl Iterator<Item = &AtomicUsize> {
        self.set.iter().filter(|way| way.load(Relaxed) == self.entry)
    }

    #[inline(always)]
    pub fn is_skippable(&self) -> bool {
        self.matching_ways().next().is_some()
    }

    pub fn name(&self) -> Option<&'static KernelName> {
        let (entry, name) = RECENT_NAMES.with(|names| names[slot_of(self.entry, NAME_BITS)].get())?;
        (entry == self.entry).then_some(name)
    }

    pub fn keep_name(&self, name: &'static KernelName) {
        RECENT_NAMES.with(|names| names[slot_of(self.entry, NAME_BITS)].set(Some((self.entry, name))));
    }

    /// Records in the cache that none of the user's selectors matches this kernel, so that its later launches are only
    /// forwarded to the driver. Does nothing if the kernel is cached already. If its cache set is full, another kernel
    /// is evicted.
    pub fn mark_skippable(&self) {
        // Unless the kernel is cached already, store it in a free entry (one that holds 0) of its cache set. If the set
        // is full, overwrite an entry, chosen round robin.
        if !self.is_skippable() {
            let free = self.set.iter().find(|way| way.load(Relaxed) == 0);
            let way = free.unwrap_or_else(|| &self.set[EVICTIONS.fetch_add(1, Relaxed) % WAYS]);
            way.store(self.entry, Relaxed);
        }
    }
}

#[inline(always)]
pub fn contains(function: Function) -> bool {
    CacheEntry::of(function).is_skippable()
}

/// Drops one kernel handle from the cache. The driver has just handed the handle out, and it may have been another
/// kernel's before an unload.
pub fn forget(function: Function) {
    CacheEntry::of(function).matching_ways().for_each(|way| way.store(0, Relaxed));
}

/// Empties the cache. Call this after the selectors have been replaced, or kernels have been unloaded.
pub fn forget_all() {
    SALT.fetch_add(SALT_STEP, Release);
}
