//! Where NVIDIA's tools are usually installed.

use std::fs;
use std::path::PathBuf;

use crate::vars;

/// Each entry is a folder that may hold installations of NVIDIA's tools, and the prefix of their subfolders' names.
const USUAL_PLACES: [(&str, &str); 6] = [
    ("/usr/local", "cuda"),
    ("/usr/local", "NVIDIA-Nsight-Compute"),
    ("/opt/nvidia/nsight-compute", ""),
    ("/opt/nvidia/nsight-systems", ""),
    ("/opt/nvidia/nsight-systems-cli", ""),
    ("/opt", "cuda"),
];

/// Lists the folders in which to look for NVIDIA's tools: first those that the environment names, then the usual ones.
pub fn folders() -> impl Iterator<Item = PathBuf> {
    named_folders().chain(usual_folders())
}

/// Lists the CUDA installations that environment variables name.
pub fn named_folders() -> impl Iterator<Item = PathBuf> {
    ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(vars::path)
}

/// Lists the installations of CUDA, Nsight Compute and Nsight Systems that are in their installers' default places.
pub fn usual_folders() -> impl Iterator<Item = PathBuf> {
    USUAL_PLACES.into_iter().flat_map(|(parent, prefix)| installations_in(parent, prefix))
}

/// Lists the entries of the folder `parent` whose names begin with `prefix`. One without a version, such as the link
/// `cuda`, comes first. The rest follow in descending order of name, which usually puts the highest version first.
fn installations_in(parent: &str, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut folders: Vec<_> = matching.map(|entry| entry.path()).collect();
    folders.sort_by_key(|folder| {
        let has_version = !folder.ends_with(prefix);
        (has_version, std::cmp::Reverse(folder.clone()))
    });
    folders
}
