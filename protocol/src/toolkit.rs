//! Where NVIDIA's tools are usually installed.

use std::fs;
use std::path::PathBuf;

use crate::vars;

/// Folders whose subfolders are installations, and how those are named.
const USUAL: [(&str, &str); 6] = [
    ("/usr/local", "cuda"),
    ("/usr/local", "NVIDIA-Nsight-Compute"),
    ("/opt/nvidia/nsight-compute", ""),
    ("/opt/nvidia/nsight-systems", ""),
    ("/opt/nvidia/nsight-systems-cli", ""),
    ("/opt", "cuda"),
];

/// The folders that variables name, and then the usual ones.
pub fn folders() -> impl Iterator<Item = PathBuf> {
    named_folders().chain(usual_folders())
}

pub fn named_folders() -> impl Iterator<Item = PathBuf> {
    ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(vars::path)
}

pub fn usual_folders() -> impl Iterator<Item = PathBuf> {
    USUAL.into_iter().flat_map(|(parent, prefix)| {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let mut folders: Vec<_> = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path())
            .collect();
        // The plain `cuda` link first, and then the highest version.
        folders.sort_by_key(|folder| (!folder.ends_with(prefix), std::cmp::Reverse(folder.clone())));
        folders
    })
}
