//! The files inside this binary, and the folder that they are unpacked to.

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

type Embedded = (&'static str, &'static [u8]);

macro_rules! embed {
    ($name:literal) => {
        ($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
    };
}

const LIBRARY: Embedded = embed!("librangeshim.so");
const STANDINS: [Embedded; 3] = [embed!("standin-job"), embed!("libcuda.so.1"), embed!("libnccl.so.2")];

/// The variable that names a folder for the library, for other nodes or for a container.
pub const LIB_DIR: &str = "RANGESHIM_LIB_DIR";

/// The path for `LD_PRELOAD`.
pub fn library() -> Result<PathBuf> {
    library_in(None)
}

fn library_in(chosen: Option<PathBuf>) -> Result<PathBuf> {
    let Some(chosen) = chosen.or_else(|| vars::path(LIB_DIR)) else { return unpack(&[LIBRARY]) };
    let folder = std::path::absolute(&chosen)?.join(folder_name(&[LIBRARY]));
    share(&folder).with_context(|| format!("the library cannot go in {}", chosen.display()))?;
    Ok(folder.join(LIBRARY.0))
}

/// The stand-in job, which finds the stand-in libraries beside itself.
pub fn standin_job() -> Result<PathBuf> {
    unpack(&STANDINS)
}

pub fn print_library_path(chosen: Option<PathBuf>) -> Result<ExitCode> {
    output::result([library_in(chosen)?.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}

/// A folder is named for its content, so that an upgrade never touches a library that a running job has mapped.
fn folder_name(files: &[Embedded]) -> String {
    let mut checksum = crc32fast::Hasher::new();
    files.iter().for_each(|(_, bytes)| checksum.update(bytes));
    format!("{}-{:08x}", env!("CARGO_PKG_VERSION"), checksum.finalize())
}

/// Returns the first file's path.
fn unpack(files: &[Embedded]) -> Result<PathBuf> {
    let fill = |folder: &Path| files.iter().try_for_each(|file| place(folder, file));
    Ok(with_private_folder(&folder_name(files), fill)?.join(files[0].0))
}

/// Puts the library where the user has asked. Anyone may read it, since a container may run as another
/// user; and it may be someone else's, or read-only, if the library is there already.
fn share(folder: &Path) -> Result<()> {
    check_name(folder)?;
    if !folder.exists() {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        // Past the umask.
        _ = fs::set_permissions(folder, Permissions::from_mode(0o755));
    }
    check_folder(folder)?;
    place(folder, &LIBRARY)
}

/// Runs `fill` on the folder `name`, in the first place where both it and loading from it work.
pub fn with_private_folder(name: &str, fill: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let own = format!("rangeshim-{}", rustix::process::geteuid().as_raw());
    let places = [
        vars::path("XDG_CACHE_HOME").map(|cache| cache.join("rangeshim")),
        vars::path("HOME").map(|home| home.join(".cache/rangeshim")),
        Some(std::env::temp_dir().join(&own)),
        Some(Path::new("/var/tmp").join(&own)),
    ];
    let mut refusals = String::new();
    for place in places.into_iter().flatten().filter(|place| place.is_absolute()) {
        let folder = place.join(name);
        match make_private(&place).and_then(|()| make_private(&folder)).and_then(|()| fill(&folder)) {
            Ok(()) => return Ok(folder),
            Err(error) => refusals += &format!("\n  {}: {error}", place.display()),
        }
    }
    bail!("there is nowhere to unpack the library; set XDG_CACHE_HOME to a folder of your own{refusals}")
}

fn make_private(folder: &Path) -> Result<()> {
    check_name(folder)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    ensure!(fs::symlink_metadata(folder)?.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
    check_folder(folder)
}

fn check_name(folder: &Path) -> Result<()> {
    let is_special = |byte: &u8| matches!(byte, b':' | b' ');
    ensure!(!folder.as_os_str().as_bytes().iter().any(is_special), "LD_PRELOAD cannot hold a space or a colon");
    Ok(())
}

/// Code in this folder runs inside the user's jobs, so only its owner may be able to change it.
fn check_folder(folder: &Path) -> Result<()> {
    let facts = fs::symlink_metadata(folder)?;
    ensure!(facts.is_dir(), "it is a symbolic link, or no folder");
    ensure!(facts.mode() & 0o022 == 0, "others can write to it");
    ensure!(!rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}

/// By rename, so that tasks which start together never load half a file.
fn place(folder: &Path, (name, bytes): &Embedded) -> Result<()> {
    let path = folder.join(name);
    if fs::read(&path).is_ok_and(|present| present == *bytes) {
        return Ok(());
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(0o555))?;
    file.into_temp_path().persist(path)?;
    Ok(())
}
