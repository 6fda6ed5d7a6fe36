//! Reads the stack of the calling thread, to tell where in the job's code an NCCL call comes from. This never takes
//! Python's GIL or any other of its locks.

mod native;
mod python;

use std::collections::HashMap;

use parking_lot::Mutex;
use rangeshim_protocol::{Frame, Site};

use self::python::Interpreter;
use crate::base::clock;
use crate::base::hash::fingerprint;
use crate::base::thread::Thread;

/// At most this many different stacks are remembered. A call from any further stack gets no call site.
const MOST_STACKS: usize = 8192;

/// [`Stacks::sample`] reads a thread's stack each time it is called, until it has done so this many times for that
/// thread. After that it limits its rate.
const FREE_SAMPLES: u32 = 1024;
/// Once a thread's stack has been read `FREE_SAMPLES` times, the next read must wait this many times as long as the
/// last one took. Reading stacks then takes about 0.5% of the thread's time.
const PAUSE_FACTOR: u64 = 200;
/// In limiting the rate of stack samples, one read of a stack counts as taking at most this long. A single slow read
/// then cannot stop sampling for long.
const LONGEST_READING_NS: u64 = 1_000_000;

/// A call stack with the names of its frames, and the call site by which reports name it. These values are never freed.
pub struct Stack {
    /// The stack's frames, innermost first.
    pub frames: Vec<Frame>,
    pub site: Site,
}

/// The call stacks that have been seen, keyed by a hash of their frames' addresses. The names of files and functions
/// are looked up only for a new stack.
#[derive(Default)]
pub struct Stacks(Mutex<HashMap<u64, Option<&'static Stack>>>);

impl Stacks {
    /// Returns the calling thread's Python stack, or its native stack if it has no Python frame. Returns `None` if the
    /// stack cannot be read.
    pub fn current(&self) -> Option<&'static Stack> {
        match python::interpreter() {
            // The process has a Python whose frames we cannot read, such as an unsupported version.
            Interpreter::Unknown => return None,
            Interpreter::Known(python) => {
                let running = python.running_frames()?;
                if !running.is_empty() {
                    // Python stacks are cached by a hash of their frames' raw addresses, so that file and function
                    // names are resolved only the first time that a stack is seen.
                    return self.remember(fingerprint(&running), || python.resolve_frames(&running));
                }
            }
            Interpreter::Absent => {}
        }
        let addresses = native::return_addresses();
        let resolve_frames = || Some(addresses.iter().filter_map(|address| native::frame(*address)).collect());
        self.remember(fingerprint(&addresses), resolve_frames)
    }

    /// Returns the calling thread's stack, or `None` if reading stacks has lately cost the thread too much time. `now`
    /// is the present time, in nanoseconds since the Unix epoch.
    pub fn sample(&self, thread: &Thread, now: u64) -> Option<&'static Stack> {
        // A thread's first `FREE_SAMPLES` reads of its stack are not limited. After those, no read is made until
        // `PAUSE_FACTOR` times the last one's duration has passed, which bounds the share of the thread's time that
        // goes to reading stacks.
        let reads_so_far = thread.stacks_sampled.get();
        if reads_so_far >= FREE_SAMPLES && now < thread.next_stack_sample.get() {
            return None;
        }
        let stack = self.current();
        thread.stacks_sampled.set(reads_so_far.saturating_add(1));
        // The time that this read of the stack took sets the pause before the next read. It is capped, so that one slow
        // read cannot stop sampling for long.
        let reading_ns = clock::now().saturating_sub(now).min(LONGEST_READING_NS);
        thread.next_stack_sample.set(now + PAUSE_FACTOR * reading_ns);
        stack
    }

    /// Returns the call stack whose addresses hash to `key`. For a new key, `frames` looks up the names of the frames.
    /// That may take the dynamic loader's lock, so this table's mutex is not held meanwhile.
    fn remember(&self, key: u64, frames: impl FnOnce() -> Option<Vec<Frame>>) -> Option<&'static Stack> {
        match &*self.0.lock() {
            known if known.contains_key(&key) => return known[&key],
            known if known.len() >= MOST_STACKS => return None,
            _ => {}
        }
        // Resolve the frames' names, and pick the call site by which reports will name this stack. If either fails,
        // `None` is cached, so that the work is not repeated for the same stack.
        let stack = frames().and_then(|frames| Some(Stack { site: Site::of(&frames)?, frames }));
        // If another thread has added the same key meanwhile, its entry is kept.
        *self.0.lock().entry(key).or_insert_with(|| stack.map(|stack| &*Box::leak(Box::new(stack))))
    }
}
