//! Reduces each sampled stack of a host to the line that a user would look at.
//!
//! ```text
//! frame, innermost first                        whose
//! lib/python3.12/queue.py, in get               Python's
//! torch/utils/data/dataloader.py, in _get_data  PyTorch's    it waits for a DataLoader's workers
//! transformers/trainer.py, in get_batch_samples a package's  `inside`
//! train.py, in <module>                         the user's   the site
//! ```

use rangeshim_protocol::hosts::HostRecord;
use rangeshim_protocol::{Frame, Owner, Site};
use rustc_hash::FxHashMap;

use crate::thresholds::EXCLUSIVE_SHARE;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostLine {
    /// The innermost line of the user's code, or else of an installed package, or else of anything.
    pub site: Site,
    /// The innermost line of a package, or else of PyTorch, that the site has called.
    pub inside: Option<Site>,
    pub data_loader: Option<DataLoaderUse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DataLoaderUse {
    /// The thread makes a batch itself, since the DataLoader has no workers.
    Loading,
    WaitingForWorkers,
}

/// What the functions on a stack say that the job is doing, if not training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Evaluation,
    Generation,
}

/// What a host waits for, by the innermost frame of its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HostWait {
    /// It is in a collective of `torch.distributed`. That blocks the host if the back end is Gloo.
    Peers,
    /// It waits for an event, a queue or a socket, in Python's standard library.
    Input,
}

impl HostWait {
    fn of(frame: Frame<&str>) -> Option<HostWait> {
        match (frame.file.rsplit('/').next()?, frame.function) {
            ("distributed_c10d.py", _) => Some(HostWait::Peers),
            ("threading.py", "wait") | ("selectors.py", "select") | ("queue.py" | "queues.py", "get") => {
                Some(HostWait::Input)
            }
            _ => None,
        }
    }
}

/// The frames of one stack that decide its line, as indices.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct TellingFrames {
    site: Option<(u32, Owner)>,
    inside: Option<(u32, Owner)>,
    data_loader: Option<DataLoaderUse>,
    purpose: Option<Purpose>,
    wait: Option<HostWait>,
}

impl TellingFrames {
    /// The telling frames of this stack once it has called `frame`, which has this `index` and `owner`.
    fn after_calling(mut self, index: u32, frame: Frame<&str>, owner: Owner) -> TellingFrames {
        if self.site.is_none_or(|(_, best)| owner >= best) {
            self.site = Some((index, owner));
            self.inside = None;
        } else if owner != Owner::Interpreter && self.inside.is_none_or(|(_, best)| owner >= best) {
            self.inside = Some((index, owner));
        }
        self.wait = HostWait::of(frame);
        // PyTorch's DataLoader and torchdata's have these names in common.
        match frame.function {
            "_next_data" if frame.file.ends_with("dataloader.py") => self.data_loader = Some(DataLoaderUse::Loading),
            "_get_data" if frame.file.ends_with("dataloader.py") => {
                self.data_loader = Some(DataLoaderUse::WaitingForWorkers)
            }
            "generate" => self.purpose = Some(Purpose::Generation),
            name if name.starts_with("evaluat") || name.starts_with("validat") => {
                self.purpose = Some(Purpose::Evaluation)
            }
            _ => {}
        }
        self
    }
}

/// The lines of one rank's stacks. Each distinct line is made once, when a sample first has it.
pub struct LineFinder<'a> {
    record: &'a HostRecord,
    /// The telling frames of each stack, by its number.
    of_stacks: Vec<TellingFrames>,
    indices: FxHashMap<TellingFrames, Option<u32>>,
    pub lines: Vec<HostLine>,
}

impl<'a> LineFinder<'a> {
    pub fn new(record: &'a HostRecord) -> LineFinder<'a> {
        let mut owners = FxHashMap::default();
        let mut with_owner =
            |frame: Frame<&'a str>| (frame, *owners.entry(frame.file).or_insert_with(|| Owner::of(frame.file)));
        let frames = Vec::from_iter(record.frames().map(|frame| frame.map(&mut with_owner)));
        let mut of_stacks = vec![TellingFrames::default()];
        for (caller, index) in record.stacks() {
            let outer = of_stacks.get(caller as usize).copied().unwrap_or_default();
            let frame = frames.get(index as usize).copied().flatten();
            of_stacks.push(frame.map_or(outer, |(frame, owner)| outer.after_calling(index, frame, owner)));
        }
        LineFinder { record, of_stacks, indices: FxHashMap::default(), lines: Vec::new() }
    }

    pub fn purpose_of(&self, stack: u32) -> Option<Purpose> {
        self.of_stacks.get(stack as usize)?.purpose
    }

    pub fn wait_of(&self, stack: u32) -> Option<HostWait> {
        self.of_stacks.get(stack as usize)?.wait
    }

    /// The index in `lines` of the line of the stack with this number, if it has any frame.
    pub fn line_of(&mut self, stack: u32) -> Option<u32> {
        let mut frames = TellingFrames { wait: None, ..*self.of_stacks.get(stack as usize)? };
        let is_native = self.record.frame(frames.site?.0)?.line.is_none();
        if is_native {
            // Which native frame tells most depends on the whole stack, so each stack has an entry of its own.
            frames = TellingFrames { site: Some((stack, Owner::Interpreter)), inside: frames.site, ..frames };
        }
        if let Some(known) = self.indices.get(&frames) {
            return *known;
        }
        let line = if is_native { self.native_line(stack) } else { self.python_line(frames) };
        let index = line.map(|line| {
            self.lines.push(line);
            self.lines.len() as u32 - 1
        });
        *self.indices.entry(frames).or_insert(index)
    }

    /// Finds the calls that a job makes only now and then, such as that of an evaluation. `all` has the stack of each
    /// of a rank's samples, and `within` has those from its unusually long spans.
    ///
    /// The result is indexed by a stack's number. It gives the number of that stack's shortest outer part that ends in
    /// a site, and that is sampled almost only in the long spans.
    pub fn occasional_calls(&self, all: &[u32], within: &[u32]) -> Vec<Option<u32>> {
        let callers = Vec::from_iter(self.record.stacks());
        // A stack's number is higher than its caller's, so one pass from the last adds each count to all outer parts.
        let count_with_callers = |stacks: &[u32]| {
            let mut counts = vec![0u32; callers.len() + 1];
            stacks.iter().filter(|stack| **stack as usize <= callers.len()).for_each(|it| counts[*it as usize] += 1);
            for (at, (caller, _)) in callers.iter().enumerate().rev().filter(|(at, it)| it.0 as usize <= *at) {
                counts[*caller as usize] += counts[at + 1];
            }
            counts
        };
        let [in_all, within] = [all, within].map(count_with_callers);
        let mut parts = vec![None];
        for (stack, &(caller, frame)) in (1..).zip(&callers) {
            let ends_in_a_site = self.of_stacks[stack].site.is_some_and(|(site, _)| site == frame);
            let is_only_within = f64::from(within[stack]) >= EXCLUSIVE_SHARE * f64::from(in_all[stack].max(1));
            let outer = parts.get(caller as usize).copied().flatten();
            parts.push(outer.or((ends_in_a_site && is_only_within).then_some(stack as u32)));
        }
        parts
    }

    fn native_line(&self, stack: u32) -> Option<HostLine> {
        let site = Site::of(&Vec::from_iter(self.record.stack(stack).map(Frame::into_owned)))?;
        Some(HostLine { site: Site { via: None, inside: None, ..site }, inside: None, data_loader: None })
    }

    fn python_line(&self, frames: TellingFrames) -> Option<HostLine> {
        let site = |(index, _): (u32, Owner)| Some(Site::from(self.record.frame(index)?.into_owned()));
        Some(HostLine {
            site: site(frames.site?)?,
            inside: frames.inside.and_then(site),
            data_loader: frames.data_loader,
        })
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::hosts::{HostState, HostWriter};

    use super::*;

    /// The line of a stack of words like `file:function`, outermost first, in which `@` is the folder of packages.
    fn line(stack: &str) -> String {
        let frame = |(line, word): (u32, &str)| {
            let (file, function) = word.split_once(':').unwrap();
            Frame {
                file: file.replace('@', "/lib/python3.12/site-packages"),
                line: Some(line),
                function: function.into(),
            }
        };
        let frames = Vec::from_iter((1..).zip(stack.split(' ')).map(frame));
        let mut writer = HostWriter::default();
        writer.add(0, &Vec::from_iter(frames.iter().rev()), HostState::default());
        let record = writer.take_line().unwrap();
        let mut finder = LineFinder::new(&record);
        let at = finder.line_of(record.samples[0].stack).unwrap();
        let HostLine { site, inside, data_loader } = &finder.lines[at as usize];
        format!("{site} / {} / {data_loader:?}", inside.as_ref().map_or("-".into(), Site::to_string))
    }

    #[test]
    fn it_is_the_users_innermost_line_and_the_packages_inside_it() {
        let stack = "train.py:main @/hf/trainer.py:train @/hf/llama.py:forward @/torch/nn/linear.py:forward";
        assert_eq!(line(stack), "train.py:1 in main / llama.py:3 in forward / None");
        assert_eq!(
            line(&format!("{stack} hooks.py:log /lib/python3.12/json.py:dumps")),
            "hooks.py:5 in log / - / None"
        );
        assert_eq!(line("/lib/python3.12/runpy.py:run @/titan/train.py:step"), "train.py:2 in step / - / None");
    }

    #[test]
    fn a_data_loader_either_loads_or_waits() {
        let next = "train.py:main @/torch/utils/data/dataloader.py:_next_data";
        assert_eq!(line(&format!("{next} data.py:__getitem__")), "data.py:3 in __getitem__ / - / Some(Loading)");
        assert_eq!(
            line(&format!("{next} @/torch/utils/data/dataloader.py:_get_data /lib/python3.12/queue.py:get")),
            "train.py:1 in main / dataloader.py:3 in _get_data / Some(WaitingForWorkers)"
        );
    }
}
