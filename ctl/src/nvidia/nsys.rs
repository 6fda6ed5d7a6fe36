//! Finds Nsight Systems.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::toolkit;

use super::programs;

/// A dry run on a machine without nsys prints the flags of this release.
const ASSUMED_VERSION: &str = "2025";

/// An Nsight Systems that is installed, or that a dry run assumes.
pub struct Nsys {
    pub path: PathBuf,
    pub version: String,
}

/// Yields the paths in `folder`, or none if it cannot be read.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Yields the paths at which Nsight Compute may bundle an nsys. `root` is Nsight Compute's own folder, or a CUDA
/// toolkit or conda prefix that holds that folder.
fn bundled_in(root: PathBuf) -> impl Iterator<Item = PathBuf> {
    let is_nsight = |folder: &PathBuf| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"nsight-compute"))
    };
    let installations = entries(&root).filter(is_nsight).chain([root]);
    // Nsight Compute keeps its nsys at `host/PLATFORM/nsys`.
    installations.flat_map(|folder| entries(&folder.join("host"))).map(|folder| folder.join("nsys"))
}

/// Returns the `--output=` flag that makes nsys write its report to this path.
pub fn output_flag(report: &Path) -> OsString {
    OsString::from_iter(["--output=".into(), programs::without_macros(report)])
}

impl Nsys {
    /// Like [`Nsys::find`], but if this machine has no nsys, it warns and assumes that the job's machine has one.
    pub fn find_for_dry_run(given: Option<&Path>) -> Result<Nsys> {
        Nsys::find(given).or_else(|error| {
            let consequence = format!("The flags are those of release {ASSUMED_VERSION} and later");
            let path = programs::assume_for_dry_run("nsys", given, &consequence).ok_or(error)?;
            Ok(Nsys { path, version: ASSUMED_VERSION.into() })
        })
    }

    /// Returns the nsys at the `given` file or folder. Without one, returns the first nsys on PATH, in a CUDA toolkit,
    /// or inside Nsight Compute.
    pub fn find(given: Option<&Path>) -> Result<Nsys> {
        if let Some(path) = given {
            let inside = [path.join("nsys"), path.join("bin/nsys")].into_iter().find(|path| path.is_file());
            return Nsys::open(inside.unwrap_or(path.into()))
                .with_context(|| format!("{} is not Nsight Systems", path.display()));
        }
        // An ncu at `PREFIX/bin/ncu` gives `PREFIX`, below which Nsight Compute and its own nsys may be installed.
        let ncu_prefixes = programs::copies_of("ncu").filter_map(|ncu| Some(ncu.parent()?.parent()?.to_owned()));
        let bundled = toolkit::folders().chain(ncu_prefixes).flat_map(bundled_in);
        programs::copies_of("nsys").chain(bundled).find_map(Nsys::open).context(
            "no nsys was found on PATH, in CUDA_HOME, or under /usr/local and /opt. Install Nsight Systems, or name it with --nsys PATH",
        )
    }

    /// Asks the program at `path` for its version. Returns `None` unless it is Nsight Systems.
    fn open(path: PathBuf) -> Option<Nsys> {
        let stdout = Command::new(&path).arg("--version").stdin(Stdio::null()).output().ok()?.stdout;
        let banner = String::from_utf8_lossy(&stdout);
        let (_, version) = banner.split_once("Nsight Systems version ")?;
        Some(Nsys { path, version: version.trim().into() })
    }

    /// Returns the flag that makes this nsys sample GPU metrics. Releases before 2025 may know only an older flag,
    /// which samples all GPUs, even those that `CUDA_VISIBLE_DEVICES` hides.
    pub fn gpu_metrics_flag(&self) -> &'static str {
        if self.version.as_str() < "2025" { "--gpu-metrics-device=all" } else { "--gpu-metrics-devices=cuda-visible" }
    }

    /// Checks that this nsys works: traces a program that does nothing, and fails unless that gives a report.
    pub fn try_a_report(&self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let stem = folder.path().join("trial");
        let report = stem.with_extension("nsys-rep");
        let raw_stream = stem.with_extension("qdstrm");
        let mut command = Command::new(&self.path);
        command
            .args(["profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none"])
            .arg(output_flag(&stem))
            .arg("true");
        let mut last_output = command.env("TMPDIR", folder.path()).stdin(Stdio::null()).output()?;
        // nsys first writes a raw `.qdstrm` file. Some installations leave that unconverted, so we run their converter.
        if raw_stream.exists()
            && !report.exists()
            && let Some(mut importer) = self.import_command(&raw_stream)
        {
            last_output = importer.output()?;
        }
        let printed = String::from_utf8_lossy(&[last_output.stdout, last_output.stderr].concat()).into_owned();
        let reason = printed.trim().lines().last().unwrap_or("it gives no reason");
        ensure!(report.exists(), "{} writes no report: {reason}", self.path.display());
        Ok(())
    }

    /// Returns the command that converts a raw `.qdstrm` file to a report, or `None` if this nsys comes without the
    /// converter. Some installations of nsys leave the raw file unconverted, although they have the converter.
    pub fn import_command(&self, stream: &Path) -> Option<Command> {
        // nsys is at `INSTALLATION/target-…/nsys`, and the converter is in a folder beside that, such as
        // `host-linux-x64`.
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
