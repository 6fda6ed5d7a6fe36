//! Where NVIDIA's tools are usually installed.

use std::fs;
use std::path::{Path, PathBuf};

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
/// `cuda`, comes first. The rest follow with the highest version first.
fn installations_in(parent: &str, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut folders: Vec<_> = matching.map(|entry| entry.path()).collect();
    folders.sort_by_key(|folder| {
        let has_version = !folder.ends_with(prefix);
        (has_version, std::cmp::Reverse((version_of(folder), folder.clone())))
    });
    folders
}

/// The numbers in the name of `folder`, as `[12, 10]` for `cuda-12.10`.
fn version_of(folder: &Path) -> Vec<u32> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    name.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_link_without_a_version_comes_first_and_then_the_highest_version() {
        let parent = tempfile::tempdir().unwrap();
        let expected = ["cuda", "cuda-12.10", "cuda-12.9", "cuda-9.2"].map(|name| parent.path().join(name));
        expected.iter().for_each(|folder| fs::create_dir(folder).unwrap());
        assert_eq!(installations_in(parent.path().to_str().unwrap(), "cuda"), expected);
    }
}
