//! Which NCCL a Python or a program has, and whether it is linked so that its calls can be seen.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Check, Verdict};
use crate::cli;
use crate::nvidia::machine;

const OLDEST: (u32, u32) = (2, 12);

/// The start of the line that NCCL prints under `NCCL_DEBUG=VERSION`.
const BANNER: &[u8] = b"NCCL version 2.";

pub fn check(doctor: &cli::Doctor) -> Check {
    let found = match (&doctor.binary, &doctor.python) {
        (Some(binary), _) => {
            let on_path = || which::which(binary).with_context(|| format!("there is no file {}", binary.display()));
            binary
                .is_file()
                .then(|| std::path::absolute(binary).ok())
                .flatten()
                .map_or_else(on_path, Ok)
                .and_then(|file| of_file(&file))
        }
        (None, Some(python)) => of_python(python),
        (None, None) => of_python(Path::new("python3")).or_else(|_| shared(&machine::nccl()?, "on the library path")),
    };
    found.unwrap_or_else(|error| {
        Check::new("nccl", Verdict::Failed, format!("{error:#}"))
            .fix("name your job's interpreter with --python PATH, or its program with --binary PATH")
    })
}

/// PyTorch is not imported: that is slow, and needs more than NCCL to work.
fn of_python(python: &Path) -> Result<Check> {
    let folders = machine::python_path(python)?;
    let first = |name: &str| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    match (first("torch/lib/libtorch_cuda.so"), first("nvidia/nccl/lib/libnccl.so.2")) {
        (Some(torch), _) => of_file(&torch),
        (None, wheel) => {
            let wheel =
                wheel.with_context(|| format!("{} has no PyTorch for CUDA, and no NCCL wheel", python.display()))?;
            shared(&wheel, "from its wheel")
        }
    }
}

fn of_file(file: &Path) -> Result<Check> {
    // A preloaded NCCL would take the place of the one that `file` needs, and ldd would then not name that.
    let mut ldd = Command::new("ldd");
    ldd.arg(file).env("LC_ALL", "C").env_remove("LD_PRELOAD").stdin(Stdio::null());
    let listed = ldd.output().context("cannot run ldd")?;
    let listed = String::from_utf8_lossy(&listed.stdout);
    let line = listed.lines().find(|line| line.trim_start().starts_with("libnccl"));
    if let Some((name, path)) = line.and_then(|line| line.split_once(" => ")) {
        let path = PathBuf::from(path.rsplit_once(" (0x").map_or(path, |(path, _)| path));
        if path.is_file() {
            return shared(&path, &format!("linked by {}", file.display()));
        }
        let found = format!("{} needs {}, which the loader does not find", file.display(), name.trim());
        return Ok(Check::new("nccl", Verdict::Failed, found).fix("add NCCL's folder to LD_LIBRARY_PATH"));
    }
    Ok(match version_in(file)? {
        Some(version) => Check::new(
            "nccl",
            Verdict::Failed,
            format!("{version} is linked statically into {}, so its calls cannot be seen", file.display()),
        )
        .fix("use a build that loads libnccl.so.2, as PyTorch's wheels on PyPI do; kernel= works for other kernels"),
        None => Check::new("nccl", Verdict::Warning, format!("{} is not linked with NCCL", file.display()))
            .fix("if it loads NCCL later, that works too: `rangeshim list -- JOB` tells"),
    })
}

fn shared(library: &Path, how: &str) -> Result<Check> {
    let version = version_in(library)?.unwrap_or("an unknown version".into());
    let mut numbers = version.split('.').map_while(|number| number.parse().ok());
    let check = |status| Check::new("nccl", status, format!("{version}, shared, at {}, {how}", library.display()));
    Ok(match numbers.next().zip(numbers.next()) {
        Some(known) if known < OLDEST => {
            check(Verdict::Failed).fix(format!("use NCCL {}.{} or later", OLDEST.0, OLDEST.1))
        }
        _ => check(Verdict::Ok),
    })
}

/// Reads in pieces, because such a file can be a gigabyte.
fn version_in(path: &Path) -> Result<Option<String>> {
    const OVERLAP: usize = 64;
    ensure!(path.is_file(), "{} is not a file", path.display());
    let (file, mut window) = (File::open(path).with_context(|| format!("cannot read {}", path.display()))?, Vec::new());
    loop {
        let more = (&file).take(1 << 22).read_to_end(&mut window)? != 0;
        let whole = |at: &usize| !more || at + OVERLAP <= window.len();
        if let Some(at) = memchr::memmem::find(&window, BANNER).filter(whole) {
            let version = window[at + BANNER.len() - 2..].iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.'));
            return Ok(Some(version.map(|byte| char::from(*byte)).collect()));
        }
        if !more {
            return Ok(None);
        }
        window.drain(..window.len().saturating_sub(OVERLAP));
    }
}
