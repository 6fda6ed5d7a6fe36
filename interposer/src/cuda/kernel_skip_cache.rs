//! The kernels that no selector matches, by handle, so that launching one needs no look at its name.
//! NCCL's own kernels are never skipped, so their names are cached instead.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rangeshim_protocol::KernelName;
use rangeshim_protocol::fast_path::slot_of;

use crate::cuda::function::Function;

const SET_BITS: u32 = 11;
const WAYS: usize = 4;
const SALT_STEP: usize = 0x9e37_79b9_7f4a_7c15;

/// Each entry is a handle plus the salt of its time, so a new salt empties the table.
static SETS: [[AtomicUsize; WAYS]; 1 << SET_BITS] = [const { [const { AtomicUsize::new(0) }; WAYS] }; 1 << SET_BITS];
static SALT: AtomicUsize = AtomicUsize::new(SALT_STEP);
static EVICTIONS: AtomicUsize = AtomicUsize::new(0);

const NAME_BITS: u32 = 4;

thread_local! {
    /// The latest of NCCL's kernels that this thread has launched, each with its entry.
    static NCCL_NAMES: [Cell<Option<(usize, &'static KernelName)>>; 1 << NAME_BITS] =
        const { [const { Cell::new(None) }; 1 << NAME_BITS] };
}

/// A kernel's place in the cache. It is taken before the policy is consulted: if the policy is replaced meanwhile,
/// the entry has the old salt, and keeping it has no effect.
pub struct CacheEntry {
    set: &'static [AtomicUsize; WAYS],
    entry: usize,
}

impl CacheEntry {
    #[inline(always)]
    pub fn of(function: Function) -> CacheEntry {
        CacheEntry { set: &SETS[slot_of(function.0, SET_BITS)], entry: function.0.wrapping_add(SALT.load(Acquire)) }
    }

    #[inline(always)]
    fn matching_ways(&self) -> impl Iterator<Item = &AtomicUsize> {
        self.set.iter().filter(|way| way.load(Relaxed) == self.entry)
    }

    pub fn nccl_name(&self) -> Option<&'static KernelName> {
        let (entry, name) = NCCL_NAMES.with(|names| names[slot_of(self.entry, NAME_BITS)].get())?;
        (entry == self.entry).then_some(name)
    }

    pub fn keep_nccl_name(&self, name: &'static KernelName) {
        NCCL_NAMES.with(|names| names[slot_of(self.entry, NAME_BITS)].set(Some((self.entry, name))));
    }

    pub fn mark_skippable(&self) {
        if self.matching_ways().next().is_none() {
            let free = self.set.iter().find(|way| way.load(Relaxed) == 0);
            free.unwrap_or_else(|| &self.set[EVICTIONS.fetch_add(1, Relaxed) % WAYS]).store(self.entry, Relaxed);
        }
    }
}

#[inline(always)]
pub fn contains(function: Function) -> bool {
    CacheEntry::of(function).matching_ways().next().is_some()
}

/// The driver has handed out this handle, which may have been another kernel's before an unload.
pub fn forget(function: Function) {
    CacheEntry::of(function).matching_ways().for_each(|way| way.store(0, Relaxed));
}

/// Empties the cache, after a new policy is in place or kernels have been unloaded.
pub fn forget_all() {
    SALT.fetch_add(SALT_STEP, Release);
}
