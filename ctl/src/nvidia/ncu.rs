//! Finds Nsight Compute (`ncu`), and queries its version, its options and its lists of metrics.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::programs;

/// The year and release of the oldest usable ncu, which is the first with `--replay-mode app-range`.
const OLDEST: (u32, u32) = (2023, 1);

/// An Nsight Compute that is new enough to profile ranges.
pub struct Ncu {
    pub path: PathBuf,
    /// The year and the release of this ncu, such as `(2025, 3)`.
    pub version: (u32, u32),
    /// This is false for an ncu that a dry run only assumes. Such an ncu is never run, and lists nothing.
    pub is_installed: bool,
}

impl Ncu {
    /// Like [`Ncu::find`], but if this machine has no ncu, it warns and assumes that the job's machine has one.
    pub fn find_for_dry_run(given: Option<&Path>) -> Result<Ncu> {
        Ncu::find(given).or_else(|error| {
            let unchecked = "The names in --metrics are not fully checked, and a flag may differ";
            let path = programs::assume_for_dry_run("ncu", given, unchecked).ok_or(error)?;
            Ok(Ncu { path, version: OLDEST, is_installed: false })
        })
    }

    /// Returns the ncu at the `given` file or folder. Without one, returns the first ncu that is new enough on PATH, in
    /// the CUDA toolkit, or in the usual folders. An unrelated program from npm is also called `ncu`, and is skipped.
    pub fn find(given: Option<&Path>) -> Result<Ncu> {
        if let Some(path) = given {
            let inside = [path.join("ncu"), path.join("bin/ncu")].into_iter().find(|path| path.is_file());
            return Ncu::open(inside.as_deref().unwrap_or(path));
        }
        let mut refusals = String::new();
        for path in programs::copies_of("ncu") {
            match Ncu::open(&path) {
                Ok(ncu) => return Ok(ncu),
                Err(error) => refusals += &format!("\n  {error:#}"),
            }
        }
        bail!(
            "no usable ncu was found on PATH, in CUDA_HOME, or under /usr/local and /opt. Install Nsight Compute {}.{} \
             or later, or name it with --ncu PATH{refusals}",
            OLDEST.0,
            OLDEST.1
        )
    }

    /// Asks the program at `path` for its version. Fails unless it is Nsight Compute, and new enough.
    fn open(path: &Path) -> Result<Ncu> {
        let mut ncu = Ncu { path: path.to_owned(), version: (0, 0), is_installed: true };
        let version = parse_version(&ncu.ask(["--version"])?);
        ncu.version = version.with_context(|| format!("{} is not Nsight Compute", path.display()))?;
        let (year, release) = ncu.version;
        let (oldest_year, oldest_release) = OLDEST;
        ensure!(
            ncu.version >= OLDEST,
            "{} is Nsight Compute {year}.{release}, and range profiling needs {oldest_year}.{oldest_release} or later",
            path.display()
        );
        Ok(ncu)
    }

    /// Runs ncu with `arguments` that start no job, such as `--version`, and returns its standard output.
    pub fn ask(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        ensure!(self.is_installed, "{} is not installed", self.path.display());
        // ncu formats its numbers for the locale, so a known locale is set.
        let output = Command::new(&self.path).args(arguments).env("LC_ALL", "C").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run ncu at {}", self.path.display()))?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        let complaint = || [text.trim(), String::from_utf8_lossy(&output.stderr).trim()].concat();
        ensure!(output.status.success(), "{} failed: {}", self.path.display(), complaint());
        Ok(text)
    }

    /// Returns the names in the list that ncu prints for `arguments` such as `--list-sets`. The result is empty if this
    /// ncu cannot give that list.
    pub fn names(&self, arguments: &[&str]) -> Vec<String> {
        first_column(&self.ask(arguments.iter().chain(&["--csv"])).unwrap_or_default())
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.ask(["--help"]).is_ok_and(|help| help.contains(option))
    }
}

/// Reads the year and the release from what `ncu --version` prints.
fn parse_version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split_once("Nsight Compute")?.1.split_once("Version ")?.1.split(['.', ' ', '\n']);
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Returns the first cell of each row of a list that ncu has printed, without the headings. The list may be CSV or a
/// padded table, because older versions print a table even when asked for CSV.
fn first_column(text: &str) -> Vec<String> {
    // In CSV the first cell is in quotes. In a padded table it ends at the first space.
    let cells = text.lines().filter_map(|line| line.strip_prefix('"').unwrap_or(line).split(['"', ' ']).next());
    // This drops the headings, and the lines that are rules of dashes, messages like `==WARNING==`, or indented.
    let is_name = |cell: &&str| {
        cell.starts_with(char::is_alphabetic) && !["Identifier", "Metric", "Device", "Chip"].contains(cell)
    };
    cells.filter(is_name).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_and_other_programs_are_not_mistaken() {
        let banner = "NVIDIA (R) Nsight Compute Command Line Profiler\nCopyright\nVersion 2025.3.1.0 (build 1)\n";
        assert_eq!(parse_version(banner), Some((2025, 3)));
        assert_eq!(parse_version("17.1.3\n"), None);
    }

    #[test]
    fn lists_are_read_as_csv_and_as_tables() {
        assert_eq!(first_column("\"Identifier\",\"Sections\"\n\"basic\",\"A, B\"\n"), ["basic"]);
        assert_eq!(first_column("Chip gh100\n---\nMetric Name  Type\nsm__a  Counter\n       more text\n"), ["sm__a"]);
    }
}
