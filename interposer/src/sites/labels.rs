//! The *labels* that the job has open: the ranges of PyTorch's `record_function`, those of NVTX, and DDP's buckets.
//!
//! One table holds the labels of all threads, because some kinds may be closed by another thread than opened them, and
//! because a backward pass runs on autograd's threads while the main thread holds the labels around it.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use parking_lot::Mutex;

/// A label is cut to this many bytes.
pub const LONGEST_LABEL: usize = 256;
/// If a job has more labels open than this, the oldest of the thread that has most are forgotten.
const MOST_OPEN: usize = 256;
/// A text that is registered with NVTX is forgotten once between this many and twice as many others have been
/// registered or used since its own last use.
const MOST_REGISTERED: usize = 1 << 14;
/// PyTorch ends a label through a member of the object that it has returned for it. That member follows the object's
/// reference counts, within this many bytes, and is itself much larger.
const FARTHEST_MEMBER: usize = 64;

pub type Label = Arc<str>;

/// How the job will say that a label ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LabelKey {
    /// By ending the `RecordFunction` inside the object at this address, on any thread.
    Recorded(usize),
    /// By popping the innermost range of this NVTX domain, on the same thread.
    Pushed { domain: usize },
    /// By giving this id of an NVTX range, on any thread.
    Started(u64),
    /// By returning from the reduction of DDP's bucket, on the same thread.
    Bucket,
}

/// A thread, as far as its labels are concerned.
#[derive(Clone, Copy, PartialEq)]
pub struct LabelThread {
    /// No later thread gets the same number, so none inherits the labels that an ended thread has left open.
    number: u64,
    is_main: bool,
    is_autograds: bool,
}

struct OpenLabel {
    key: LabelKey,
    thread: LabelThread,
    text: Label,
}

#[derive(Default)]
pub struct Labels {
    /// The open labels, oldest first.
    open: Vec<OpenLabel>,
    /// The texts that the job has registered with NVTX, by the handles that it got for them.
    registered: HashMap<usize, Label>,
    /// What `registered` held when it was last full.
    registered_earlier: HashMap<usize, Label>,
}

static TABLE: AtomicPtr<Mutex<Labels>> = AtomicPtr::new(std::ptr::null_mut());

/// Runs `work` on the labels of this process, under their lock.
pub fn with_labels<T>(work: impl FnOnce(&mut Labels) -> T) -> T {
    let mut table = TABLE.load(Acquire);
    if table.is_null() {
        let new = Box::into_raw(Box::default());
        table = TABLE.compare_exchange(table, new, AcqRel, Acquire).map_or_else(|earlier| earlier, |_| new);
    }
    // SAFETY: the pointer is that of a box, which is never freed.
    work(&mut unsafe { &*table }.lock())
}

/// Lets a forked child keep its parent's labels, unless another thread held their lock. The child then starts with
/// none.
pub fn reset_labels_after_fork() {
    // SAFETY: the pointer is null or that of a box, which is never freed.
    if unsafe { TABLE.load(Acquire).as_ref() }.is_some_and(Mutex::is_locked) {
        TABLE.store(std::ptr::null_mut(), Release);
    }
}

impl LabelThread {
    pub fn current() -> LabelThread {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static THIS: OnceCell<LabelThread> = const { OnceCell::new() });
        let identify = || {
            let mut name = [0u8; 16];
            // SAFETY: Linux writes the thread's name, which is at most 16 bytes with its terminator, to `name`.
            unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
            // SAFETY: asking for the ids of the thread and of the process has no preconditions.
            let is_main = unsafe { libc::syscall(libc::SYS_gettid) == i64::from(libc::getpid()) };
            LabelThread {
                number: THREADS.fetch_add(1, Relaxed),
                is_main,
                is_autograds: name.starts_with(b"pt_autograd"),
            }
        };
        THIS.with(|this| *this.get_or_init(identify))
    }
}

impl Labels {
    pub fn open(&mut self, thread: LabelThread, key: LabelKey, text: Label) {
        if self.open.len() == MOST_OPEN {
            self.forget_one();
        }
        self.open.push(OpenLabel { key, thread, text });
    }

    /// Forgets the oldest label of the thread that has most open, and so is likely to be leaking them.
    fn forget_one(&mut self) {
        let mut counts = HashMap::<u64, usize>::new();
        self.open.iter().for_each(|label| *counts.entry(label.thread.number).or_default() += 1);
        let likelihood = |at: &usize| (counts[&self.open[*at].thread.number], !self.open[*at].thread.is_main);
        if let Some(oldest) = (0..self.open.len()).rev().max_by_key(likelihood) {
            self.open.remove(oldest);
        }
    }

    pub fn is_open(&self, key: LabelKey) -> bool {
        self.open.iter().any(|label| label.key == key)
    }

    /// Closes the innermost label that `thread` ends by `key`, if there is one. For a `RecordFunction`, `key` has the
    /// address of the member itself.
    pub fn close(&mut self, thread: LabelThread, key: LabelKey) {
        let is_ended = |label: &OpenLabel| match (label.key, key) {
            (LabelKey::Recorded(object), LabelKey::Recorded(member)) => member.wrapping_sub(object) <= FARTHEST_MEMBER,
            (LabelKey::Started(_), _) => label.key == key,
            _ => label.key == key && label.thread == thread,
        };
        if let Some(at) = self.open.iter().rposition(is_ended) {
            self.open.remove(at);
        }
    }

    pub fn close_all(&mut self) {
        self.open.clear();
    }

    pub fn close_all_recorded(&mut self) {
        self.open.retain(|label| !matches!(label.key, LabelKey::Recorded(_)));
    }

    /// The labels that are open around what `thread` does now, innermost first.
    pub fn around(&self, thread: LabelThread) -> Vec<Label> {
        let own = self.open.iter().rev().filter(|label| label.thread == thread);
        let inherited = self.open.iter().rev().filter(|label| thread.is_autograds && label.thread.is_main);
        own.chain(inherited).map(|label| label.text.clone()).collect()
    }

    pub fn register(&mut self, handle: usize, text: Label) {
        if self.registered.len() == MOST_REGISTERED {
            self.registered_earlier = std::mem::take(&mut self.registered);
        }
        self.registered.insert(handle, text);
    }

    pub fn registered(&mut self, handle: usize) -> Option<Label> {
        if let Some(text) = self.registered_earlier.remove(&handle) {
            self.register(handle, text);
        }
        self.registered.get(&handle).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: LabelThread = LabelThread { number: 0, is_main: true, is_autograds: false };
    const AUTOGRAD: LabelThread = LabelThread { number: 1, is_main: false, is_autograds: true };
    const OTHER: LabelThread = LabelThread { number: 2, is_main: false, is_autograds: false };
    const PUSHED: LabelKey = LabelKey::Pushed { domain: 0 };

    fn around(labels: &Labels, thread: LabelThread) -> String {
        labels.around(thread).join(" ")
    }

    #[test]
    fn only_autograds_threads_are_inside_the_main_threads_labels() {
        let mut labels = Labels::default();
        labels.open(AUTOGRAD, PUSHED, "hook".into());
        labels.open(MAIN, PUSHED, "backward".into());
        labels.open(OTHER, PUSHED, "saving".into());
        assert_eq!([MAIN, AUTOGRAD, OTHER].map(|it| around(&labels, it)), ["backward", "hook backward", "saving"]);
    }

    #[test]
    fn each_kind_of_label_is_closed_by_its_own_end_alone() {
        let mut labels = Labels::default();
        labels.open(MAIN, PUSHED, "pushed".into());
        labels.open(MAIN, LabelKey::Recorded(4096), "recorded".into());
        labels.open(MAIN, LabelKey::Started(7), "started".into());
        for key in
            [LabelKey::Pushed { domain: 1 }, LabelKey::Recorded(4000), LabelKey::Recorded(4400), LabelKey::Bucket]
        {
            labels.close(MAIN, key);
        }
        labels.close(OTHER, PUSHED);
        assert_eq!(around(&labels, MAIN), "started recorded pushed");
        labels.close(OTHER, LabelKey::Recorded(4112));
        labels.close(OTHER, LabelKey::Started(7));
        assert_eq!(around(&labels, MAIN), "pushed");
    }

    #[test]
    fn a_thread_that_never_closes_its_labels_takes_bounded_room_and_none_of_anothers() {
        let mut labels = Labels::default();
        labels.open(MAIN, PUSHED, "train".into());
        (0..1000).for_each(|step| labels.open(OTHER, PUSHED, step.to_string().into()));
        assert_eq!((labels.around(OTHER).len(), &*labels.around(OTHER)[0]), (MOST_OPEN - 1, "999"));
        assert_eq!(around(&labels, MAIN), "train");
    }

    #[test]
    fn a_registered_text_that_is_in_use_outlasts_any_number_of_others() {
        let mut labels = Labels::default();
        labels.register(0, "forward".into());
        for step in 1..4 * MOST_REGISTERED {
            labels.register(step, "a step's number".into());
            assert!(labels.registered(0).is_some() && labels.registered(step).is_some());
        }
        assert!(labels.registered.len() + labels.registered_earlier.len() <= 2 * MOST_REGISTERED);
    }
}
