//! Tells where in the job's code and in its model an NCCL call comes from, by the calling thread's stack and labels.
//! This never takes Python's GIL or any other of its locks.

mod labels;
mod layers;
mod modules;
mod native;
mod other_threads;
mod python;

use std::collections::HashMap;

use parking_lot::Mutex;
use rangeshim_protocol::{Frame, Site};

pub use self::labels::{LONGEST_LABEL, Label, LabelKey, LabelThread, reset_labels_after_fork, with_labels};
pub use self::layers::{Layers, open_labels};
use self::modules::RunningModules;
pub use self::other_threads::StackSampler;
use self::python::Interpreter;
pub use self::python::PythonThread;
use crate::base::clock;
use crate::base::hash::fingerprint;
use crate::base::thread::Thread;

/// At most this many different stacks are remembered. A call from any further stack gets no call site.
const MOST_STACKS: usize = 8192;

/// [`Stacks::sample`] spends at most one part in this many of a thread's time on reading its stack.
const AFFORDABLE_PART: u64 = 200;
/// [`Stacks::sample`] can save up its share of this much time, and spend it on a burst of calls.
const LONGEST_SAVING_NS: u64 = 2_000_000_000;
/// In limiting the rate of stack samples, one read of a stack counts as taking at most this long. A single slow read
/// then cannot stop sampling for long.
const LONGEST_READING_NS: u64 = 100_000;

/// A call stack with the names of its frames, and the call site by which reports name it. These values are never freed.
pub struct Stack {
    /// The stack's frames, innermost first.
    pub frames: Vec<Frame>,
    pub site: Site,
}

/// What has been learnt from reading stacks.
#[derive(Default)]
pub struct Stacks {
    /// The call stacks that have been seen, keyed by a hash of their frames' addresses. The names of files and
    /// functions are looked up only for a new stack.
    seen: Mutex<HashMap<u64, Option<&'static Stack>>>,
    modules: RunningModules,
}

/// Returns the calling thread as Python knows it, if it does.
pub fn python_thread() -> Option<PythonThread> {
    if let Interpreter::Known(python) = python::interpreter() { python.this_thread() } else { None }
}

/// Whether the process has no Python at all, so that only native stacks can say where its threads are.
pub fn is_all_native() -> bool {
    matches!(python::interpreter(), Interpreter::Absent)
}

impl Stacks {
    /// Returns the calling thread's Python stack, or its native stack if it has no Python frame. Returns `None` if the
    /// stack cannot be read.
    pub fn current(&self) -> Option<&'static Stack> {
        self.python_stack_or(|| self.native_stack())
    }

    /// Returns the calling thread's Python stack, or `None` if it has no Python frame. Unlike a native stack, that is
    /// read without the dynamic loader's lock.
    pub fn current_in_python(&self) -> Option<&'static Stack> {
        self.python_stack_or(|| None)
    }

    fn python_stack_or(&self, without_python: impl FnOnce() -> Option<&'static Stack>) -> Option<&'static Stack> {
        let python = match python::interpreter() {
            // The process has a Python whose frames we cannot read, such as an unsupported version.
            Interpreter::Unknown => return None,
            Interpreter::Absent => return without_python(),
            Interpreter::Known(python) => python,
        };
        let running = python.this_thread().map_or(Some(Vec::new()), |thread| python.running_frames(thread))?;
        if running.is_empty() {
            return without_python();
        }
        // Python stacks are cached by a hash of their frames' raw addresses, so that file and function names are
        // resolved only the first time that a stack is seen.
        let resolve = || {
            let frames: Option<Vec<_>> = running.iter().map(|frame| python.resolve(frame)).collect();
            Some(frames?.into_iter().flatten().collect())
        };
        self.remember(fingerprint(&running), resolve)
    }

    fn native_stack(&self) -> Option<&'static Stack> {
        let addresses = native::return_addresses();
        let resolve_frames = || Some(addresses.iter().filter_map(|address| native::frame(*address)).collect());
        self.remember(fingerprint(&addresses), resolve_frames)
    }

    /// Returns the dotted name of the `torch.nn.Module` that the calling thread is running, such as
    /// `model.layers.12.mlp`. Returns `None` for the outermost model itself, and whenever the name is in doubt.
    pub fn running_module(&self) -> Option<String> {
        let Interpreter::Known(python) = python::interpreter() else { return None };
        self.modules.name(python)
    }

    /// Returns the calling thread's stack, or `None` if reading stacks has lately cost the thread too much time. `now`
    /// is the present time, in nanoseconds since the Unix epoch.
    pub fn sample(&self, thread: &Thread, now: u64) -> Option<&'static Stack> {
        let paid_until = thread.stack_reads_paid_until.get().max(now.saturating_sub(LONGEST_SAVING_NS));
        if paid_until > now {
            return None;
        }
        let stack = self.current();
        let reading_ns = clock::now().saturating_sub(now).min(LONGEST_READING_NS);
        thread.stack_reads_paid_until.set(paid_until + AFFORDABLE_PART * reading_ns);
        stack
    }

    /// Returns the call stack whose addresses hash to `key`. For a new key, `frames` looks up the names of the frames.
    /// That may take the dynamic loader's lock, so this table's mutex is not held meanwhile.
    fn remember(&self, key: u64, frames: impl FnOnce() -> Option<Vec<Frame>>) -> Option<&'static Stack> {
        match &*self.seen.lock() {
            known if known.contains_key(&key) => return known[&key],
            known if known.len() >= MOST_STACKS => return None,
            _ => {}
        }
        // Resolve the frames' names, and pick the call site by which reports will name this stack. If either fails,
        // `None` is cached, so that the work is not repeated for the same stack.
        let stack = frames().and_then(|frames| Some(Stack { site: Site::of(&frames)?, frames }));
        // If another thread has added the same key meanwhile, its entry is kept.
        *self.seen.lock().entry(key).or_insert_with(|| stack.map(|stack| &*Box::leak(Box::new(stack))))
    }
}
