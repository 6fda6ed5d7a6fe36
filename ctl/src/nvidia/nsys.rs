//! Finds Nsight Systems.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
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

pub fn output_flag(report: &Path) -> OsString {
    OsString::from_iter(["--output=".into(), programs::without_macros(report)])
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

    /// Releases before 2025 may know only an earlier spelling, which cannot leave hidden GPUs out.
    pub fn gpu_metrics_flag(&self) -> &'static str {
        if self.version.as_str() < "2025" { "--gpu-metrics-device=all" } else { "--gpu-metrics-devices=cuda-visible" }
    }

    /// Traces a program that does nothing, and fails unless that gives a report.
    pub fn try_a_report(&self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [report, stream] =
            ["nsys-rep", "qdstrm"].map(|extension| folder.path().join("trial").with_extension(extension));
        let mut command = Command::new(&self.path);
        command
            .args(["profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none"])
            .arg(output_flag(&report.with_extension("")))
            .arg("true");
        let mut last = command.env("TMPDIR", folder.path()).stdin(Stdio::null()).output()?;
        if let Some(mut importer) = self.import_command(&stream).filter(|_| stream.exists() && !report.exists()) {
            last = importer.output()?;
        }
        let said = String::from_utf8_lossy(&[last.stdout, last.stderr].concat()).into_owned();
        ensure!(
            report.exists(),
            "{} writes no report: {}",
            self.path.display(),
            said.trim().lines().last().unwrap_or("it gives no reason")
        );
        Ok(())
    }

    /// Some installations of nsys leave a `.qdstrm`, although they have the program that makes a report of it.
    pub fn import_command(&self, stream: &Path) -> Option<Command> {
        let installation = self.path.canonicalize().ok()?.parent()?.parent()?.to_owned();
        let importer =
            entries(&installation).map(|folder| folder.join("QdstrmImporter")).find(|path| path.is_file())?;
        let mut command = Command::new(importer);
        command.arg("--input-file").arg(stream).stdin(Stdio::null());
        Some(command)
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
