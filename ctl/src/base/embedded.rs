//! Unpacks the files that are embedded in this binary: the `LD_PRELOAD` library, and the stand-ins that imitate CUDA,
//! NCCL, CUPTI and a job on the CPU.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rangeshim_protocol::vars;
use rustix::fs::StatVfsMountFlags;

use super::output;

/// A file that the build script has made, and whose content is part of this binary.
struct EmbeddedFile {
    name: &'static str,
    bytes: &'static [u8],
}

macro_rules! embed {
    ($name:literal) => {
        EmbeddedFile { name: $name, bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $name)) }
    };
}

const LIBRARY: EmbeddedFile = embed!("librangeshim.so");
const STANDINS: [EmbeddedFile; 6] = [
    embed!("standin-job"),
    embed!("libcuda.so.1"),
    embed!("libnccl.so.2"),
    EmbeddedFile { name: STAND_IN_CUPTI, bytes: include_bytes!(concat!(env!("OUT_DIR"), "/standin-cupti.so")) },
    EmbeddedFile { name: DEMO_PYTHON_SCRIPT, bytes: include_bytes!("../../standin/train.py") },
    EmbeddedFile { name: DEMO_SHELL_SCRIPT, bytes: include_bytes!("../../standin/train.sh") },
];

/// The stand-in for CUPTI does not have CUPTI's name, so that it is loaded only where it is asked for by its path.
pub const STAND_IN_CUPTI: &str = "standin-cupti.so";
pub const DEMO_PYTHON_SCRIPT: &str = "train.py";
pub const DEMO_SHELL_SCRIPT: &str = "train.sh";

/// The environment variable by which the demo tells its job where the stand-ins are. The report of a run that is made
/// while it is set says that no GPU was used.
pub const STAND_INS_VARIABLE: &str = "RANGESHIM_STAND_INS";

/// The environment variable by which the user chooses where our `LD_PRELOAD` library is unpacked, so that other nodes
/// or a container can see the library.
pub const LIB_DIR: &str = "RANGESHIM_LIB_DIR";

/// The bits of a file mode that let the group and others write.
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// Unpacks our embedded library if it is not on disk yet, and returns its path for `LD_PRELOAD`.
pub fn library() -> Result<PathBuf> {
    library_in(None)
}

/// Unpacks our embedded `LD_PRELOAD` library, and returns its path. It goes below the `chosen` folder, or else below
/// `RANGESHIM_LIB_DIR`, or else into a private folder of the user's.
fn library_in(chosen: Option<PathBuf>) -> Result<PathBuf> {
    let Some(chosen) = chosen.or_else(|| vars::path(LIB_DIR)) else {
        return Ok(unpack_privately(&[LIBRARY])?.join(LIBRARY.name));
    };
    let folder = std::path::absolute(&chosen)?.join(folder_name(&[LIBRARY]));
    unpack_shared_library(&folder).with_context(|| format!("the library cannot go in {}", chosen.display()))?;
    Ok(folder.join(LIBRARY.name))
}

/// Unpacks the CPU imitations of the CUDA driver, NCCL and CUPTI, with their jobs. Returns their folder.
pub fn stand_ins() -> Result<PathBuf> {
    unpack_privately(&STANDINS)
}

/// Runs `rangeshim lib-path`: unpacks our `LD_PRELOAD` library, below the `chosen` folder if any, and prints its path.
pub fn print_library_path(chosen: Option<PathBuf>) -> Result<ExitCode> {
    output::result([library_in(chosen)?.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}

/// Returns the name of the folder that `files` are unpacked into. It holds our version and the files' checksum, so that
/// an upgrade never overwrites a library that a running job has mapped.
fn folder_name(files: &[EmbeddedFile]) -> String {
    let mut checksum = crc32fast::Hasher::new();
    for file in files {
        checksum.update(file.bytes);
    }
    format!("{}-{:08x}", env!("CARGO_PKG_VERSION"), checksum.finalize())
}

/// Writes `files` into a folder that only this user can open, and returns that folder.
fn unpack_privately(files: &[EmbeddedFile]) -> Result<PathBuf> {
    let fill = |folder: &Path| files.iter().try_for_each(|file| write_unless_present(folder, file));
    with_private_folder(&folder_name(files), fill)
}

/// Puts our `LD_PRELOAD` library in a `folder` that the user has chosen. Anyone may read the library, since a container
/// may run as another user. If the library is there already, the folder may be someone else's, or read-only.
fn unpack_shared_library(folder: &Path) -> Result<()> {
    check_fits_ld_preload(folder)?;
    if !folder.exists() {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        // The mode is set again, because the umask may have removed bits from it when the folder was created.
        _ = fs::set_permissions(folder, Permissions::from_mode(0o755));
    }
    check_safe_to_load_from(folder)?;
    write_unless_present(folder, &LIBRARY)
}

/// Makes a folder called `name` that only this user can open, calls `fill` on it, and returns its path. The folder goes
/// in the user's cache, or else in a temporary directory: the first place where those steps succeed and code can be
/// loaded.
pub fn with_private_folder(name: &str, fill: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let name_with_uid = format!("rangeshim-{}", rustix::process::geteuid().as_raw());
    let parents = [
        vars::path("XDG_CACHE_HOME").map(|cache| cache.join("rangeshim")),
        vars::path("HOME").map(|home| home.join(".cache/rangeshim")),
        Some(std::env::temp_dir().join(&name_with_uid)),
        Some(Path::new("/var/tmp").join(&name_with_uid)),
    ];
    let mut refusals = String::new();
    for parent in parents.into_iter().flatten().filter(|parent| parent.is_absolute()) {
        let folder = parent.join(name);
        match make_private(&parent).and_then(|()| make_private(&folder)).and_then(|()| fill(&folder)) {
            Ok(()) => return Ok(folder),
            Err(error) => refusals += &format!("\n  {}: {error}", parent.display()),
        }
    }
    bail!("there is nowhere to unpack the library; set XDG_CACHE_HOME to a folder of your own{refusals}")
}

/// Creates `folder` for this user alone if it is missing. Fails unless the folder belongs to this user, and a library
/// can safely be preloaded from it.
fn make_private(folder: &Path) -> Result<()> {
    check_fits_ld_preload(folder)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    ensure!(fs::symlink_metadata(folder)?.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
    check_safe_to_load_from(folder)
}

/// Fails if the path `folder` has a space or a colon, at which the dynamic loader splits `LD_PRELOAD`.
fn check_fits_ld_preload(folder: &Path) -> Result<()> {
    let is_separator = |byte: &u8| matches!(byte, b':' | b' ');
    ensure!(!folder.as_os_str().as_bytes().iter().any(is_separator), "LD_PRELOAD cannot hold a space or a colon");
    Ok(())
}

/// Fails unless code can be run from `folder`, and only the folder's owner can change its content. The latter matters
/// because what we unpack there runs inside the user's jobs.
fn check_safe_to_load_from(folder: &Path) -> Result<()> {
    let metadata = fs::symlink_metadata(folder)?;
    ensure!(metadata.is_dir(), "it is a symbolic link, or no folder");
    ensure!(metadata.mode() & WRITABLE_BY_OTHERS == 0, "others can write to it");
    ensure!(!rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}

/// Writes `file` into `folder`, unless the same content is there. The file is written under a temporary name and then
/// renamed, so that processes which start together never load half a file.
fn write_unless_present(folder: &Path, file: &EmbeddedFile) -> Result<()> {
    let path = folder.join(file.name);
    if fs::read(&path).is_ok_and(|present| present == file.bytes) {
        return Ok(());
    }
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(file.bytes)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o555))?;
    draft.into_temp_path().persist(path)?;
    Ok(())
}
