//! Checks which NCCL a Python or a program uses, and whether that is a shared library, whose calls we can intercept.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::check::{Check, Verdict};
use crate::cli;
use crate::nvidia::machine;

/// The major and minor version of the oldest NCCL that rangeshim supports.
const OLDEST_NCCL: (u32, u32) = (2, 12);

/// The start of the line that NCCL prints under `NCCL_DEBUG=VERSION`. We search binaries for it, to learn their NCCL
/// version.
const BANNER: &[u8] = b"NCCL version 2.";
/// Where the version number begins in [`BANNER`].
const VERSION_OFFSET: usize = "NCCL version ".len();

/// Checks the NCCL of the program named by `--binary`, or of the Python named by `--python`. With neither flag it
/// checks the NCCL of `python3`, or else the NCCL on the library path.
pub fn check_nccl(doctor: &cli::Doctor) -> Check {
    let check = match (&doctor.binary, &doctor.python) {
        (Some(binary), _) => locate_binary(binary).and_then(|file| check_binary(&file)),
        (None, Some(python)) => check_python(python),
        (None, None) => {
            check_python(Path::new("python3")).or_else(|_| check_shared_nccl(&machine::nccl()?, "on the library path"))
        }
    };
    check.unwrap_or_else(|error| {
        Check::new("nccl", Verdict::Failed, format!("{error:#}"))
            .with_fix("name your job's interpreter with --python PATH, or its program with --binary PATH")
    })
}

/// The absolute path of `binary`, which is a file or the name of a program on `PATH`.
fn locate_binary(binary: &Path) -> Result<PathBuf> {
    if binary.is_file()
        && let Ok(file) = std::path::absolute(binary)
    {
        return Ok(file);
    }
    which::which(binary).with_context(|| format!("there is no file {}", binary.display()))
}

/// Checks the NCCL that the PyTorch of `python` is linked with, or else the NCCL wheel of that Python.
///
/// PyTorch is not imported, because that is slow, and can fail for reasons other than NCCL.
fn check_python(python: &Path) -> Result<Check> {
    let module_folders = machine::python_path(python)?;
    let find_file = |name: &str| module_folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    if let Some(torch) = find_file("torch/lib/libtorch_cuda.so") {
        return check_binary(&torch);
    }
    let wheel = find_file("nvidia/nccl/lib/libnccl.so.2")
        .with_context(|| format!("{} has no PyTorch for CUDA, and no NCCL wheel", python.display()))?;
    check_shared_nccl(&wheel, "from its wheel")
}

/// Checks how a program or library is linked with NCCL. A static link fails the check, because `LD_PRELOAD` cannot
/// intercept its calls.
fn check_binary(file: &Path) -> Result<Check> {
    if let Some(NcclDependency { name, path }) = nccl_dependency(file)? {
        if path.is_file() {
            return check_shared_nccl(&path, &format!("linked by {}", file.display()));
        }
        let found = format!("{} needs {name}, which the loader does not find", file.display());
        return Ok(Check::new("nccl", Verdict::Failed, found).with_fix("add NCCL's folder to LD_LIBRARY_PATH"));
    }
    // `file` needs no shared NCCL. So if NCCL's version banner is inside the file itself, NCCL is linked in statically.
    let Some(version) = nccl_version_in(file)? else {
        return Ok(Check::new("nccl", Verdict::Warning, format!("{} is not linked with NCCL", file.display()))
            .with_fix("if it loads NCCL later, that works too: check with `rangeshim list -- JOB`"));
    };
    let found = format!("{version} is linked statically into {}, so its calls cannot be seen", file.display());
    Ok(Check::new("nccl", Verdict::Failed, found).with_fix(
        "use a build that loads libnccl.so.2, as PyTorch's wheels on PyPI do; kernel= works for other kernels",
    ))
}

/// A line of `ldd` such as `libnccl.so.2 => /usr/lib/libnccl.so.2 (0x7f…)`.
struct NcclDependency {
    name: String,
    /// Where the loader finds the library. If it finds none, this holds ldd's words `not found`, and is no file.
    path: PathBuf,
}

/// Asks `ldd` which shared NCCL library `file` needs, if any.
fn nccl_dependency(file: &Path) -> Result<Option<NcclDependency>> {
    let mut ldd = Command::new("ldd");
    // A preloaded NCCL would take the place of the one that `file` needs, and ldd would then not name the needed one.
    ldd.arg(file).env("LC_ALL", "C").env_remove("LD_PRELOAD").stdin(Stdio::null());
    let output = ldd.output().context("cannot run ldd")?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let nccl_line = listing.lines().find(|line| line.trim_start().starts_with("libnccl"));
    // The line reads `libnccl.so.2 => /usr/lib/libnccl.so.2 (0x7f…)`, or `libnccl.so.2 => not found`.
    let Some((name, path_and_address)) = nccl_line.and_then(|line| line.split_once(" => ")) else { return Ok(None) };
    let path = path_and_address.rsplit_once(" (0x").map_or(path_and_address, |(path, _)| path);
    Ok(Some(NcclDependency { name: name.trim().into(), path: path.into() }))
}

/// Checks that the shared NCCL `library` is not known to be too old. `how_found` tells the user why we looked at this
/// file.
fn check_shared_nccl(library: &Path, how_found: &str) -> Result<Check> {
    let version = nccl_version_in(library)?.unwrap_or("an unknown version".into());
    let found = format!("{version}, shared, at {}, {how_found}", library.display());
    let mut numbers = version.split('.').map_while(|number| number.parse().ok());
    let major_and_minor = numbers.next().zip(numbers.next());
    if major_and_minor.is_some_and(|known| known < OLDEST_NCCL) {
        let (major, minor) = OLDEST_NCCL;
        return Ok(Check::new("nccl", Verdict::Failed, found).with_fix(format!("use NCCL {major}.{minor} or later")));
    }
    Ok(Check::new("nccl", Verdict::Ok, found))
}

/// The version of the NCCL code in a binary file, as `2.21.5`, or `None` if the file holds no NCCL. It searches for
/// NCCL's version banner, a few megabytes at a time, because such a file can be a gigabyte long.
pub fn nccl_version_in(path: &Path) -> Result<Option<String>> {
    const CHUNK_BYTES: u64 = 4 << 20;
    // The file is read in chunks that overlap by this many bytes, which is enough to hold NCCL's version banner.
    const OVERLAP_BYTES: usize = 64;
    ensure!(path.is_file(), "{} is not a file", path.display());
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut buffer = Vec::new();
    loop {
        let is_at_end = (&file).take(CHUNK_BYTES).read_to_end(&mut buffer)? == 0;
        // If NCCL's version banner is near the buffer's end, its number may be cut off. It is then skipped, and found
        // again once the next chunk of the file has been read.
        if let Some(banner_at) = memchr::memmem::find(&buffer, BANNER)
            && (is_at_end || banner_at + OVERLAP_BYTES <= buffer.len())
        {
            let from_version = buffer[banner_at + VERSION_OFFSET..].iter();
            let version = from_version.take_while(|byte| matches!(byte, b'0'..=b'9' | b'.'));
            return Ok(Some(version.map(|byte| char::from(*byte)).collect()));
        }
        if is_at_end {
            return Ok(None);
        }
        buffer.drain(..buffer.len().saturating_sub(OVERLAP_BYTES));
    }
}
