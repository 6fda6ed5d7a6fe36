//! Finds a call's *site*: the one frame of its stack by which users know where the call comes from.
//!
//! ```text
//! frame, innermost first                            owner
//! site-packages/torch/distributed/c10d.py           Torch     `via`: the function next to NCCL, all_gather
//! site-packages/transformers/llama.py               Package   `inside`: the framework's line that makes the call
//! /home/me/train.py, in step                        User      the site: the innermost frame of the user's
//! /home/me/train.py, in <module>                    User
//! ```

use std::fmt;

use serde::{Deserialize, Serialize};

/// One frame of a Python or native stack. In a native frame, `file` is the shared library and there is no `line`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame<Name = String> {
    pub file: Name,
    pub line: Option<u32>,
    pub function: Name,
}

impl Frame<&str> {
    pub fn into_owned(self) -> Frame {
        Frame { file: self.file.into(), line: self.line, function: self.function.into() }
    }
}

/// The place that an NCCL call comes from: the innermost stack frame of the user's own code, or else the frame that
/// says most about the caller. The field names are keys in the output of `--format json`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub line: Option<u32>,
    pub function: String,
    /// The library function through which the call reached NCCL, if any stack frame lies between this call site and
    /// NCCL.
    pub via: Option<String>,
    /// The framework's own line that makes the call, if the site is the user's line that calls that framework. Under
    /// Hugging Face's `Trainer`, every call has the site `trainer.train()`, and only this tells the calls apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inside: Option<Box<Site>>,
}

/// A Python file is PyTorch's if its path contains one of these. They cover an installed PyTorch, a source checkout,
/// and the code that its compilers generate.
const TORCH_PATH_PARTS: [&str; 8] = [
    "-packages/torch/",
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/",
    "/torch/utils/",
    "/torch/_",
    "/torchinductor_",
    "<eval_with_key>",
];

/// The names of Python functions that only pass a call on, and so say nothing about where it comes from. So does any
/// function with `wrap` in its name.
const PYTHON_WRAPPERS: [&str; 9] = [
    "inner",
    "decorate_context",
    "decorate_autocast",
    "__call__",
    "apply",
    "_fn",
    "redispatch",
    "__torch_dispatch__",
    "__torch_function__",
];

/// All functions in PyTorch's files whose paths contain one of these only pass a call on.
const TORCH_WRAPPER_FILES: [&str; 6] = [
    "/torch/_ops.py",
    "/torch/_library/",
    "/torch/_compile.py",
    "/torch/_dynamo/",
    "/torch/nn/modules/module.py",
    "/torch/autograd/function.py",
];

/// A function whose name holds one of these is named for the collective that it makes on its caller's behalf.
const COLLECTIVE_WORDS: [&str; 6] = ["gather", "reduce", "broadcast", "scatter", "all_to_all", "barrier"];

/// The prefixes of native functions that only pass a call on, and so say nothing about where it comes from.
const NATIVE_WRAPPERS: [&str; 12] = [
    "c10::",
    "c10d::ProcessGroup",
    "c10d::ops::",
    "torch::cuda::nccl::",
    "torch::autograd::basicAutogradNotImplemented",
    "torch::autograd::autogradNotImplemented",
    "std::",
    "ffi_",
    "cudaLaunch",
    "cudaGraphLaunch",
    "nccl",
    "pnccl",
];

/// Whose code a Python frame runs. Later variants tell the user more about where a call comes from, and compare
/// greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    Interpreter,
    Torch,
    Package,
    User,
}

impl Owner {
    /// Tells from the path of a Python `file` whose code it holds.
    pub fn of(file: &str) -> Owner {
        let is_standard_library =
            file.starts_with("<frozen") || file.contains("/lib/python3") || file.contains("/lib64/python3");
        // An installed program starts from a script such as `/venv/bin/vllm`, which the user has not written.
        let is_launcher = !file.ends_with(".py") && file.rsplit('/').nth(1) == Some("bin");
        if TORCH_PATH_PARTS.iter().any(|part| file.contains(part)) {
            Owner::Torch
        } else if file.contains("/site-packages/") || file.contains("/dist-packages/") {
            Owner::Package
        } else if is_standard_library || is_launcher {
            Owner::Interpreter
        } else {
            Owner::User
        }
    }
}

impl Frame {
    fn is_native(&self) -> bool {
        self.line.is_none()
    }

    fn owner(&self) -> Owner {
        Owner::of(&self.file)
    }

    /// Whether this frame only passes a call on, as a decorator or PyTorch's dispatcher does.
    fn is_wrapper(&self) -> bool {
        let function = self.function.as_str();
        if self.is_native() {
            return NATIVE_WRAPPERS.iter().any(|prefix| function.starts_with(prefix));
        }
        // In a model's code, `forward` is where things happen. In PyTorch's, it is the entry of an autograd function.
        let is_torch_plumbing = self.owner() == Owner::Torch
            && (["forward", "backward"].contains(&function)
                || TORCH_WRAPPER_FILES.iter().any(|part| self.file.contains(part)));
        is_torch_plumbing
            || self.owner() == Owner::Interpreter
            || PYTHON_WRAPPERS.contains(&function)
            || function.contains("wrap")
    }

    /// The name of the installed package that holds this frame's file, such as `transformers`.
    fn package(&self) -> Option<&str> {
        self.file.rsplit_once("-packages/")?.1.split('/').next()
    }

    /// Whether `glob` matches this frame's function, or its file with or without `:line`. Case is ignored, and leading
    /// folders of the file may be left out.
    pub fn matches(&self, glob: &str) -> bool {
        let glob = wildmatch::WildMatch::new_case_insensitive(glob);
        let path_endings = self.file.match_indices('/').map(|(at, _)| &self.file[at + 1..]);
        let matches_file =
            |file: &str| glob.matches(file) || self.line.is_some_and(|line| glob.matches(&format!("{file}:{line}")));
        glob.matches(&self.function) || path_endings.chain([self.file.as_str()]).any(matches_file)
    }
}

/// Chooses the stack frame to show as an NCCL call's origin, and returns its index in `frames`, which has the innermost
/// frame first. Returns `None` for an empty stack.
///
/// The user's own code is preferred, and then an installed package's. Failing both, or in a native stack, it passes
/// over wrappers such as decorators, which only pass the call on. If all frames are wrappers, it takes the innermost.
fn most_telling_frame(frames: &[Frame]) -> Option<usize> {
    let is_telling = |frame: &Frame| !frame.is_wrapper();
    // A stack is all native or all Python. In a native stack, take the innermost frame that is not a mere wrapper.
    if frames.first()?.is_native() {
        return Some(frames.iter().position(is_telling).unwrap_or(0));
    }
    // Find whose code in this Python stack says most about the NCCL call's origin. From least to most, `Owner` ranks
    // Python's own code, PyTorch's, another installed package's, and the user's.
    match frames.iter().map(Frame::owner).max()? {
        Owner::User => frames.iter().position(|frame| frame.owner() == Owner::User),
        Owner::Package => {
            framework_frame(frames).or_else(|| frames.iter().position(|frame| frame.owner() == Owner::Package))
        }
        // This Python stack has only PyTorch's or Python's own code, as on an autograd thread. As the NCCL call's
        // origin, show the outermost frame that does more than pass the call on. On such a thread, that frame is the
        // autograd hook that is running.
        Owner::Torch | Owner::Interpreter => Some(frames.iter().rposition(is_telling).unwrap_or(0)),
    }
}

/// Returns the index of the innermost frame of an installed package other than PyTorch that is no wrapper.
///
/// A package that was only asked for the collective is passed over, since all its callers share its lines:
///
/// ```text
/// accelerate/utils/operations.py, in _gpu_gather_one
/// accelerate/accelerator.py, in gather                     the package is entered by the name of a collective
/// transformers/trainer.py, in _get_num_items_in_batch      the result
/// ```
fn framework_frame(frames: &[Frame]) -> Option<usize> {
    let is_of_a_framework = |at: &usize| frames[*at].owner() == Owner::Package && !frames[*at].is_wrapper();
    let places = Vec::from_iter((0..frames.len()).filter(is_of_a_framework));
    let mut packages = places.chunk_by(|one, next| frames[*one].package() == frames[*next].package());
    let is_a_helper = |places: &[usize]| {
        let entry = &frames[places[places.len() - 1]].function;
        COLLECTIVE_WORDS.iter().any(|word| entry.contains(word))
    };
    packages.find(|places| !is_a_helper(places)).map(|places| places[0])
}

impl From<Frame> for Site {
    fn from(Frame { file, line, function }: Frame) -> Site {
        Site { file, line, function, via: None, inside: None }
    }
}

impl Site {
    /// Finds where in the job's code an NCCL call comes from. The call's stack, `frames`, is all Python or all native,
    /// and has the innermost frame first.
    pub fn of(frames: &[Frame]) -> Option<Site> {
        let site_index = most_telling_frame(frames)?;
        let nearer_to_nccl = &frames[..site_index];
        // `via` is the library function through which the job's code reached NCCL, such as `all_gather`. In native code
        // even a wrapper says something, such as `ProcessGroupNCCL::allreduce`, and is named if nothing else can be.
        let native_wrapper = nearer_to_nccl.first().filter(|frame| frame.is_native());
        let via = nearer_to_nccl.iter().find(|frame| !frame.is_wrapper()).or(native_wrapper);
        let inside = framework_frame(nearer_to_nccl).map(|at| Box::new(frames[at].clone().into()));
        Some(Site { via: via.map(|frame| frame.function.clone()), inside, ..frames[site_index].clone().into() })
    }

    /// Returns the call site's file name and line, as in `train.py:42`. For native code, which has no line, it returns
    /// the function's name.
    fn place(&self) -> String {
        match self.line {
            Some(line) => format!("{}:{line}", self.file.rsplit('/').next().unwrap_or(&self.file)),
            None => self.function.clone(),
        }
    }

    /// Formats the site as in `train.py:42 in step`. The text is one line, whatever characters the names hold.
    pub fn short_text(&self) -> String {
        let is_in_function = self.line.is_some() && self.function != "<module>";
        one_line(&if is_in_function { format!("{} in {}", self.place(), self.function) } else { self.place() })
    }

    /// Formats the site with the framework's line, as in `train.py:42, inside trainer.py:2700 in training_step`.
    pub fn text_with_inside(&self) -> String {
        match &self.inside {
            Some(inside) => format!("{}, inside {}", self.short_text(), inside.short_text()),
            None => self.short_text(),
        }
    }
}

/// Replaces line breaks and other control characters in `name` with `?`.
pub(super) fn one_line(name: &str) -> String {
    name.replace(char::is_control, "?")
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text_with_inside())?;
        self.via.as_ref().map_or(Ok(()), |via| write!(f, ", via {}", one_line(via)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a Python stack from words of the form `file:function`, where `@` stands for the folder of installed
    /// packages.
    fn python(frames: &str) -> Vec<Frame> {
        let frame = |(line, text): (u32, &str)| {
            let (file, function) = text.split_once(':').unwrap();
            let file = file.replace('@', "/opt/torch/lib/python3.12/site-packages");
            Frame { file, line: Some(line), function: function.into() }
        };
        (1..).zip(frames.split_whitespace()).map(frame).collect()
    }

    fn site(frames: &str) -> String {
        Site::of(&python(frames)).unwrap().to_string()
    }

    #[test]
    fn it_is_the_innermost_line_of_the_user_and_the_library_function_next_to_nccl() {
        let frames = "@/torch/distributed/c10d.py:all_gather @/torch/log.py:wrapper @/transformers/llama.py:forward \
                      /usr/lib/python3.12/contextlib.py:inner /home/torch/train.py:step /home/torch/train.py:<module>";
        assert_eq!(site(frames), "train.py:5 in step, inside llama.py:3 in forward, via all_gather");
        assert_eq!(site("train.py:<module>"), "train.py:1");
    }

    #[test]
    fn an_installed_program_is_known_by_its_package_and_an_autograd_thread_by_its_hook() {
        assert_eq!(
            site("@/torch/c10d.py:all_reduce @/vllm/linear.py:forward /venv/bin/vllm:<module>"),
            "linear.py:2 in forward, via all_reduce"
        );
        let hook = "@/torch/c10d.py:reduce_scatter @/torch/fsdp.py:post_backward @/torch/fsdp.py:backward @/torch/function.py:apply";
        assert_eq!(site(hook), "fsdp.py:2 in post_backward, via reduce_scatter");
    }

    #[test]
    fn a_trainers_calls_are_told_apart_by_its_own_lines_and_not_by_those_of_its_helpers() {
        let by_helper = "@/torch/c10d.py:all_gather @/accelerate/ops.py:_gather_one @/accelerate/ops.py:wrapper \
                         @/accelerate/accelerator.py:gather";
        let in_trainer = "@/transformers/trainer.py:count_items @/transformers/trainer.py:train";
        assert_eq!(
            site(&format!("{by_helper} {in_trainer} train.py:<module>")),
            "train.py:7, inside trainer.py:5 in count_items, via all_gather"
        );
        assert_eq!(site(&format!("{by_helper} {in_trainer}")), "trainer.py:5 in count_items, via all_gather");
        assert_eq!(site(&format!("{by_helper} train.py:<module>")), "train.py:5, via all_gather");
        assert_eq!(site(by_helper), "ops.py:2 in _gather_one, via all_gather");
    }

    #[test]
    fn pytorchs_dispatcher_is_never_the_site_or_the_function_next_to_nccl() {
        let dispatcher =
            "@/torch/_ops.py:redispatch @/torch/_library/autograd.py:forward_no_grad @/torch/_ops.py:__call__";
        let collective = format!("{dispatcher} @/torch/distributed/_functional_collectives.py:all_reduce");
        assert_eq!(site(&format!("{collective} train.py:step")), "train.py:5 in step, via all_reduce");
        assert_eq!(site(&format!("{collective} {dispatcher}")), "_functional_collectives.py:4 in all_reduce");
    }

    #[test]
    fn native_code_is_known_by_the_first_function_that_is_no_wrapper() {
        let frames = ["c10d::ProcessGroupNCCL::allreduce", "c10::Dispatcher::call", "c10d::Reducer::all_reduce_bucket"]
            .map(|function| Frame { file: "libtorch.so".into(), line: None, function: function.into() });
        let expected = "c10d::Reducer::all_reduce_bucket, via c10d::ProcessGroupNCCL::allreduce";
        assert_eq!(Site::of(&frames).unwrap().to_string(), expected);
    }

    #[test]
    fn a_glob_matches_the_function_or_the_end_of_the_path() {
        let frame = &python("/home/run/train.py:step")[0];
        let globs = ["*train.py:1", "train.py:1", "run/Train.py", "step", "/home/*:?"];
        assert!(globs.iter().all(|glob| frame.matches(glob)));
        assert!(!["rain.py:1", "train.py:11", "ste", "run"].iter().any(|glob| frame.matches(glob)));
    }
}
