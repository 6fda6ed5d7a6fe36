//! Finds Nsight Systems.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rangeshim_protocol::toolkit;

use super::programs;

pub struct Nsys {
    pub path: PathBuf,
    pub version: String,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Where an nsys would be in Nsight Compute's folder, or in a toolkit or conda prefix that holds one.
fn bundled_in(root: PathBuf) -> impl Iterator<Item = PathBuf> {
    let is_nsight = |folder: &PathBuf| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"nsight-compute"))
    };
    let installations = entries(&root).filter(is_nsight).chain([root]);
    installations.flat_map(|folder| entries(&folder.join("host"))).map(|folder| folder.join("nsys"))
}

impl Nsys {
    /// The one given, or else the first on PATH, in a toolkit, or inside Nsight Compute.
    pub fn find(given: Option<&Path>) -> Result<Nsys> {
        if let Some(path) = given {
            let inside = [path.join("nsys"), path.join("bin/nsys")].into_iter().find(|path| path.is_file());
            return Nsys::open(inside.unwrap_or(path.into()))
                .with_context(|| format!("{} is not Nsight Systems", path.display()));
        }
        let prefixes = programs::copies_of("ncu").filter_map(|ncu| Some(ncu.parent()?.parent()?.to_owned()));
        let bundled = toolkit::folders().chain(prefixes).flat_map(bundled_in);
        programs::copies_of("nsys").chain(bundled).find_map(Nsys::open).context(
            "no nsys was found on PATH, in CUDA_HOME, or under /usr/local and /opt. Install Nsight Systems, or name it with --nsys PATH",
        )
    }

    fn open(path: PathBuf) -> Option<Nsys> {
        let printed = Command::new(&path).arg("--version").stdin(Stdio::null()).output().ok()?.stdout;
        Some(Nsys {
            version: String::from_utf8_lossy(&printed).split_once("Nsight Systems version ")?.1.trim().into(),
            path,
        })
    }

    /// Some installations of nsys leave a `.qdstrm`, although they have the program that makes a report of it.
    pub fn importer(&self) -> Option<PathBuf> {
        let installation = self.path.canonicalize().ok()?.parent()?.parent()?.to_owned();
        entries(&installation).map(|folder| folder.join("QdstrmImporter")).find(|path| path.is_file())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn nsight_compute_is_looked_into_also_from_the_prefix_around_it() {
        let prefix = tempfile::tempdir().unwrap();
        let own = prefix.path().join("nsight-compute-2025.3.1");
        let nsys = own.join("host/target-linux-x64/nsys");
        std::fs::create_dir_all(nsys.parent().unwrap()).unwrap();
        for root in [prefix.path().to_owned(), own] {
            assert!(super::bundled_in(root).eq([nsys.clone()]));
        }
    }
}
