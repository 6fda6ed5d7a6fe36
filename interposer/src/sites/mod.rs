//! Reads the stack of the calling thread, to tell where a call comes from. It takes no lock of Python's.

mod native;
mod python;

use std::collections::HashMap;

use parking_lot::Mutex;
use rangeshim_protocol::{Frame, Site};

use self::python::Interpreter;
use crate::base::clock;
use crate::base::hash::fingerprint;
use crate::base::thread::Thread;

/// Stacks that are remembered. Calls from any other have no site.
const MOST_STACKS: usize = 8192;

/// [`Stacks::sample`] reads a thread's stack so often before it begins to save time, and then spends one part in so
/// many of the thread's time on it.
const FREE_SAMPLES: u32 = 1024;
const SAMPLING_PART: u64 = 200;

/// It is never freed.
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub site: Site,
}

/// The stacks that have been seen, by a fingerprint of their addresses. Names are looked up only for a new one.
#[derive(Default)]
pub struct Stacks(Mutex<HashMap<u64, Option<&'static Stack>>>);

impl Stacks {
    /// This thread's Python stack, or its native one if it has no Python frame.
    pub fn current(&self) -> Option<&'static Stack> {
        let running = match python::interpreter() {
            Interpreter::Unknown => return None,
            Interpreter::Known(python) => {
                Some((python, python.running_frames()?)).filter(|(_, running)| !running.is_empty())
            }
            Interpreter::Absent => None,
        };
        if let Some((python, running)) = running {
            return self.remember(fingerprint(&running), || python.resolve_frames(&running));
        }
        let addresses = native::return_addresses();
        self.remember(fingerprint(&addresses), || Some(addresses.iter().filter_map(|it| native::frame(*it)).collect()))
    }

    /// [`Stacks::current`] for a caller that can do without it, at the time `now`.
    pub fn sample(&self, thread: &Thread, now: u64) -> Option<&'static Stack> {
        let taken = thread.stacks_sampled.get();
        if taken >= FREE_SAMPLES && now < thread.next_stack_sample.get() {
            return None;
        }
        let stack = self.current();
        thread.stacks_sampled.set(taken.saturating_add(1));
        thread.next_stack_sample.set(now + SAMPLING_PART * clock::now().saturating_sub(now).min(1_000_000));
        stack
    }

    /// Looking up names may take the dynamic loader's lock, so ours is not held meanwhile.
    fn remember(&self, key: u64, frames: impl FnOnce() -> Option<Vec<Frame>>) -> Option<&'static Stack> {
        match &*self.0.lock() {
            known if known.contains_key(&key) => return known[&key],
            known if known.len() >= MOST_STACKS => return None,
            _ => {}
        }
        let stack = frames().and_then(|frames| Some(Stack { site: Site::of(&frames)?, frames }));
        *self.0.lock().entry(key).or_insert_with(|| stack.map(|stack| &*Box::leak(Box::new(stack))))
    }
}
