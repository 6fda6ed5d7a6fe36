//! Where a call comes from: the frames of its stack, and the one place by which users know it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One frame of a stack. A native frame has its library for a file, and no line.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub file: String,
    pub line: Option<u32>,
    pub function: String,
}

/// The innermost frame of the user's own code, or the nearest thing to it. The field names are keys of `--format json`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub line: Option<u32>,
    pub function: String,
    /// The library function through which it reached NCCL, if there is one in between.
    pub via: Option<String>,
}

/// Parts of a path that show PyTorch's own code, installed or not, and the code that its compilers write.
const TORCH: [&str; 8] = [
    "-packages/torch/",
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/",
    "/torch/utils/",
    "/torch/_",
    "/torchinductor_",
    "<eval_with_key>",
];

/// Python functions that only pass a call on.
const PYTHON_WRAPPERS: [&str; 9] =
    ["wrapper", "wrapped", "inner", "decorate_context", "__call__", "apply", "forward", "backward", "_fn"];

/// How the names of native functions begin that only pass a call on.
const NATIVE_WRAPPERS: [&str; 8] = [
    "c10::",
    "c10d::ProcessGroup",
    "c10d::ops::",
    "torch::cuda::nccl::",
    "torch::autograd::basicAutogradNotImplemented",
    "torch::autograd::autogradNotImplemented",
    "std::",
    "ffi_",
];

/// Whose code a Python frame is, from the least telling to the most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Interpreter,
    Torch,
    Package,
    User,
}

impl Frame {
    fn owner(&self) -> Owner {
        let file = self.file.as_str();
        let is_launcher = !file.ends_with(".py") && file.rsplit('/').nth(1) == Some("bin");
        match () {
            () if TORCH.iter().any(|part| file.contains(part)) => Owner::Torch,
            () if file.contains("/site-packages/") || file.contains("/dist-packages/") => Owner::Package,
            () if file.starts_with("<frozen") || file.contains("/lib/python3") || file.contains("/lib64/python3") => {
                Owner::Interpreter
            }
            () if is_launcher => Owner::Interpreter,
            () => Owner::User,
        }
    }

    fn is_wrapper(&self) -> bool {
        match self.line {
            Some(_) => self.owner() == Owner::Interpreter || PYTHON_WRAPPERS.contains(&self.function.as_str()),
            None => NATIVE_WRAPPERS.iter().any(|start| self.function.starts_with(start)),
        }
    }

    /// Whether a glob, which ignores case, matches the function, or the file with or without `:line`. Leading folders
    /// of the file may be left out.
    pub fn matches(&self, glob: &str) -> bool {
        let glob = wildmatch::WildMatch::new_case_insensitive(glob);
        let tails = self.file.match_indices('/').map(|(at, _)| &self.file[at + 1..]);
        let has_file =
            |file: &str| glob.matches(file) || self.line.is_some_and(|line| glob.matches(&format!("{file}:{line}")));
        glob.matches(&self.function) || tails.chain([self.file.as_str()]).any(has_file)
    }
}

impl Site {
    /// The site of a stack that is all Python or all native, innermost frame first.
    ///
    /// Without a frame of the user's, it is the innermost of an installed package. On an autograd thread, where all
    /// are PyTorch's, it is the outermost, which is the hook that the thread runs.
    pub fn of(frames: &[Frame]) -> Option<Site> {
        let mut telling = (0..frames.len()).filter(|at| !frames[*at].is_wrapper());
        let at = match (frames.first()?.line, frames.iter().map(Frame::owner).max()?) {
            (None, _) => telling.next().unwrap_or(0),
            (_, best @ (Owner::User | Owner::Package)) => frames.iter().position(|frame| frame.owner() == best)?,
            _ => telling.next_back().unwrap_or(0),
        };
        let via = frames[..at].iter().find(|frame| !frame.is_wrapper()).or(frames[..at].first());
        let Frame { file, line, function } = frames[at].clone();
        Some(Site { file, line, function, via: via.map(|frame| frame.function.clone()) })
    }

    /// `train.py:42`, or for native code the function.
    fn place(&self) -> String {
        match self.line {
            Some(line) => format!("{}:{line}", self.file.rsplit('/').next().unwrap_or(&self.file)),
            None => self.function.clone(),
        }
    }

    /// Its place and function, on one line whatever the names hold.
    pub fn short_text(&self) -> String {
        let is_in_function = self.line.is_some() && self.function != "<module>";
        one_line(&if is_in_function { format!("{} in {}", self.place(), self.function) } else { self.place() })
    }
}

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

    /// Frames as `file:function`, where `@` stands for the folder of installed packages.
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
