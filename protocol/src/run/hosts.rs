//! What a rank's host did while `rangeshim explain` watched it: about 100 samples a second, each with a stack and the
//! state of the rank's GPU.
//!
//! The samples are lines of the rank's [file of times](super::times). Each line is a [`HostRecord`] with only the
//! names, frames and stacks that earlier lines lack. Stacks share their outer frames, so a new one usually takes a few
//! bytes:
//!
//! ```text
//! frames   0: train.py:9 in <module>   1: train.py:4 in step   2: train.py:5 in step
//! stacks   1: (0, 0)   2: (1, 1)   3: (1, 2)      stack 3 is frame 2, called from stack 1
//! ```

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Frame;

/// The mean time between two samples of a host.
pub const INTERVAL: Duration = Duration::from_millis(10);
/// The stack number of a sample whose stack could not be read. It is also the caller of an outermost frame.
pub const NO_STACK: u32 = 0;
/// No more stacks than this are numbered for one rank, which bounds the memory in the job.
const MOST_STACKS: usize = 1 << 18;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostRecord {
    /// The names of files and functions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    frames: Vec<StoredFrame>,
    /// The stack with the number `n` is at the index `n - 1`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stacks: Vec<StoredStack>,
    pub samples: Vec<HostSample>,
}

/// A frame's file, line and function. The file and the function are indices of names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct StoredFrame(u32, Option<u32>, u32);

/// The number of the stack that made a call, and the index of the frame that it called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct StoredStack(u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(i64, u32, u8)", into = "(i64, u32, u8)")]
pub struct HostSample {
    /// Nanoseconds after the [beginning](super::times::Header::began) of the file. Whole microseconds are stored.
    pub time: i64,
    pub stack: u32,
    pub state: HostState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostState {
    /// Whether none of the streams on which the rank launches its own kernels had work left. `None` if the driver could
    /// not be asked.
    pub is_gpu_idle: Option<bool>,
    /// Whether the process launched a kernel within half a millisecond of the sample.
    pub is_launching: bool,
    /// Set if the stack is that of the first launch since the previous sample. A native thread's stack can be read only
    /// by the thread itself.
    pub is_stack_of_a_launch: bool,
    /// Whether the rank has captured a call into a CUDA graph since the previous sample.
    pub has_captured: bool,
}

const GPU_IDLE: u8 = 1;
const GPU_BUSY: u8 = 2;
const LAUNCHING: u8 = 4;
const STACK_OF_A_LAUNCH: u8 = 8;
const CAPTURED: u8 = 16;

impl From<(i64, u32, u8)> for HostSample {
    fn from((microseconds, stack, bits): (i64, u32, u8)) -> HostSample {
        let state = HostState {
            is_gpu_idle: (bits & (GPU_IDLE | GPU_BUSY) != 0).then_some(bits & GPU_IDLE != 0),
            is_launching: bits & LAUNCHING != 0,
            is_stack_of_a_launch: bits & STACK_OF_A_LAUNCH != 0,
            has_captured: bits & CAPTURED != 0,
        };
        HostSample { time: microseconds.saturating_mul(1000), stack, state }
    }
}

impl From<HostSample> for (i64, u32, u8) {
    fn from(HostSample { time, stack, state }: HostSample) -> (i64, u32, u8) {
        let bits = [
            (GPU_IDLE, state.is_gpu_idle == Some(true)),
            (GPU_BUSY, state.is_gpu_idle == Some(false)),
            (LAUNCHING, state.is_launching),
            (STACK_OF_A_LAUNCH, state.is_stack_of_a_launch),
            (CAPTURED, state.has_captured),
        ];
        (time / 1000, stack, bits.into_iter().filter(|(_, is_set)| *is_set).map(|(bit, _)| bit).sum())
    }
}

impl HostRecord {
    /// Adds the next line of a file.
    pub fn append(&mut self, mut next: HostRecord) {
        self.names.append(&mut next.names);
        self.frames.append(&mut next.frames);
        self.stacks.append(&mut next.stacks);
        self.samples.append(&mut next.samples);
    }

    /// All frames, in the order of their indices. One whose names are missing from a damaged record is `None`.
    pub fn frames(&self) -> impl Iterator<Item = Option<Frame<&str>>> {
        (0..self.frames.len() as u32).map(|index| self.frame(index))
    }

    /// For each stack from number 1 on, the number of the stack that called it, and the index of its innermost frame.
    pub fn stacks(&self) -> impl Iterator<Item = (u32, u32)> {
        self.stacks.iter().map(|&StoredStack(caller, frame)| (caller, frame))
    }

    pub fn frame(&self, index: u32) -> Option<Frame<&str>> {
        let name = |at: u32| self.names.get(at as usize).map(String::as_str);
        let &StoredFrame(file, line, function) = self.frames.get(index as usize)?;
        Some(Frame { file: name(file)?, line, function: name(function)? })
    }

    /// The file, line and function of each frame of the stack with this `number`, innermost first. In a damaged record,
    /// the stack ends where it refers to something that is missing.
    pub fn stack(&self, number: u32) -> impl Iterator<Item = Frame<&str>> {
        let stored = |number: u32| {
            let stack = self.stacks.get(number.checked_sub(1)? as usize)?;
            // A caller is always numbered before what it calls. Checking that rules out a circle.
            (stack.0 < number).then_some(stack)
        };
        std::iter::successors(stored(number), move |stack| stored(stack.0)).map_while(|stack| self.frame(stack.1))
    }
}

/// Numbers the stacks of one rank, and gathers its samples into lines.
#[derive(Default)]
pub struct HostWriter {
    names: HashMap<String, u32>,
    frames: HashMap<StoredFrame, u32>,
    stacks: HashMap<StoredStack, u32>,
    unwritten: HostRecord,
}

impl HostWriter {
    /// Adds a sample. Its `frames` have the innermost first.
    pub fn add(&mut self, time: i64, frames: &[&Frame], state: HostState) {
        let stack = frames.iter().rev().try_fold(NO_STACK, |caller, frame| self.number_of_stack(caller, frame));
        self.unwritten.samples.push(HostSample { time, stack: stack.unwrap_or(NO_STACK), state });
    }

    /// The line that holds the samples since the last call, if there are any.
    pub fn take_line(&mut self) -> Option<HostRecord> {
        (!self.unwritten.samples.is_empty()).then(|| std::mem::take(&mut self.unwritten))
    }

    fn number_of_stack(&mut self, caller: u32, frame: &Frame) -> Option<u32> {
        if self.stacks.len() >= MOST_STACKS {
            return None;
        }
        let frame = StoredFrame(self.index_of_name(&frame.file), frame.line, self.index_of_name(&frame.function));
        let next_frame = self.frames.len() as u32;
        let frame = *self.frames.entry(frame).or_insert_with(|| {
            self.unwritten.frames.push(frame);
            next_frame
        });
        let stack = StoredStack(caller, frame);
        let next_stack = self.stacks.len() as u32 + 1;
        Some(*self.stacks.entry(stack).or_insert_with(|| {
            self.unwritten.stacks.push(stack);
            next_stack
        }))
    }

    fn index_of_name(&mut self, name: &str) -> u32 {
        if let Some(index) = self.names.get(name) {
            return *index;
        }
        let index = self.names.len() as u32;
        self.names.insert(name.into(), index);
        self.unwritten.names.push(name.into());
        index
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(number: u32) -> Frame {
        Frame { file: format!("file{}.py", number % 2), line: Some(number), function: format!("f{}", number % 3) }
    }

    proptest! {
        #[test]
        fn samples_read_back_whatever_the_lines_that_hold_them(
            samples in prop::collection::vec((prop::collection::vec(0..6u32, 0..5), any::<Option<bool>>(), any::<bool>()), 0..20)
        ) {
            let mut writer = HostWriter::default();
            let mut record = HostRecord::default();
            let mut expected = Vec::new();
            for (at, (numbers, is_gpu_idle, ends_a_line)) in samples.iter().enumerate() {
                let frames = Vec::from_iter(numbers.iter().copied().map(frame));
                let state = HostState { is_gpu_idle: *is_gpu_idle, is_launching: at % 2 == 0, is_stack_of_a_launch: at % 3 == 0, has_captured: at % 5 == 0 };
                writer.add(at as i64 * 1000, &Vec::from_iter(&frames), state);
                expected.push((at as i64 * 1000, frames, state));
                if *ends_a_line || at + 1 == samples.len() {
                    let line = serde_json::to_string(&writer.take_line().unwrap()).unwrap();
                    record.append(serde_json::from_str(&line).unwrap());
                }
            }
            let read = record.samples.iter().map(|it| (it.time, record.stack(it.stack).map(Frame::into_owned).collect(), it.state));
            prop_assert_eq!(Vec::from_iter(read), expected);
        }
    }

    #[test]
    fn a_damaged_stack_ends_and_never_goes_in_a_circle() {
        let line = r#"{"names":["a"],"frames":[[0,1,0],[7,1,0]],"stacks":[[2,0],[1,0],[0,1],[0,9]],"samples":[]}"#;
        let record: HostRecord = serde_json::from_str(line).unwrap();
        assert_eq!([0, 1, 2, 3, 4, 5].map(|number| record.stack(number).count()), [0, 0, 1, 0, 0, 0]);
    }
}
