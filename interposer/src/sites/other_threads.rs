//! Reads the Python stacks of other threads while they run, for the samples of `rangeshim explain`.

use std::collections::HashMap;

use rangeshim_protocol::Frame;

use super::python::{self, Interpreter, PythonThread, RunningFrame};

/// The names of this many frames are remembered. Once there are more, all are looked up anew.
const MOST_FRAMES: usize = 1 << 16;

#[derive(Default)]
pub struct StackSampler {
    main_thread: Option<PythonThread>,
    /// The name and line of each frame that has been seen, or `None` if it has no line.
    frames: HashMap<RunningFrame, Option<Frame>>,
}

impl StackSampler {
    /// Returns the stack, innermost frame first, of the first of `threads` that is running Python code, or else that of
    /// the main thread. Autograd's threads run no Python code for most of a backward pass, and the threads that launch
    /// JAX's kernels never do. The stack is empty if it cannot be read.
    pub fn sample(&mut self, threads: &[PythonThread]) -> Vec<&Frame> {
        let Interpreter::Known(python) = python::interpreter() else { return Vec::new() };
        self.main_thread = self.main_thread.or_else(|| python.main_thread());
        let mut stacks = threads.iter().chain(&self.main_thread).filter_map(|thread| python.running_frames(*thread));
        let Some(running) = stacks.find(|frames| !frames.is_empty()) else { return Vec::new() };
        if self.frames.len() > MOST_FRAMES {
            self.frames.clear();
        }
        for frame in &running {
            if !self.frames.contains_key(frame) {
                let Some(resolved) = python.resolve(frame) else { return Vec::new() };
                self.frames.insert(*frame, resolved);
            }
        }
        running.iter().filter_map(|frame| self.frames[frame].as_ref()).collect()
    }
}
