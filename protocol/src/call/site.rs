//! Finds a call's *site*: the one frame of its stack by which users know where the call comes from.
//!
//! ```text
//! frame, innermost first                            owner
//! site-packages/torch/distributed/c10d.py           Torch     `via`: the function next to NCCL, all_gather
//! site-packages/transformers/llama.py               Package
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

/// The names of Python functions that only pass a call on, and so say nothing about where it comes from.
const PYTHON_WRAPPERS: [&str; 9] =
    ["wrapper", "wrapped", "inner", "decorate_context", "__call__", "apply", "forward", "backward", "_fn"];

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
        if self.is_native() {
            NATIVE_WRAPPERS.iter().any(|prefix| self.function.starts_with(prefix))
        } else {
            self.owner() == Owner::Interpreter || PYTHON_WRAPPERS.contains(&self.function.as_str())
        }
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
        // Take the innermost frame of the user's code, or, without one, of an installed package.
        best_owner @ (Owner::User | Owner::Package) => frames.iter().position(|frame| frame.owner() == best_owner),
        // This Python stack has only PyTorch's or Python's own code, as on an autograd thread. As the NCCL call's
        // origin, show the outermost frame that does more than pass the call on. On such a thread, that frame is the
        // autograd hook that is running.
        Owner::Torch | Owner::Interpreter => Some(frames.iter().rposition(is_telling).unwrap_or(0)),
    }
}

impl Site {
    /// Finds where in the job's code an NCCL call comes from. The call's stack, `frames`, is all Python or all native,
    /// and has the innermost frame first.
    pub fn of(frames: &[Frame]) -> Option<Site> {
        let site_index = most_telling_frame(frames)?;
        let nearer_to_nccl = &frames[..site_index];
        // `via` is the library function through which the job's code reached NCCL, such as `all_gather`. A wrapper,
        // which only passes the call on, is named only if there is no other frame to name.
        let via = nearer_to_nccl.iter().find(|frame| !frame.is_wrapper()).or(nearer_to_nccl.first());
        let Frame { file, line, function } = frames[site_index].clone();
        Some(Site { file, line, function, via: via.map(|frame| frame.function.clone()) })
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
}

/// Replaces line breaks and other control characters in `name` with `?`.
fn one_line(name: &str) -> String {
    name.replace(char::is_control, "?")
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.short_text())?;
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
        assert_eq!(site(frames), "train.py:5 in step, via all_gather");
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
