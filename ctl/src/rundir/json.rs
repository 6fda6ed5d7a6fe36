//! JSON files that appear whole or not at all, because other nodes read them while they are written.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Writes `value` as JSON to a temporary file in `folder`, for the caller to rename.
fn draft_json(folder: &Path, value: &impl Serialize) -> Result<tempfile::NamedTempFile> {
    let mut draft = draft_in(folder)?;
    draft.write_all(&serde_json::to_vec_pretty(value)?)?;
    Ok(draft)
}

/// Makes a temporary file in `folder`, to be filled and then renamed. It has the permissions that a new file normally
/// gets, and not the private ones of a temporary file.
pub fn draft_in(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666)).tempfile_in(folder)
}

/// Writes `value` as JSON to `path`, replacing any file there in one step.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || anyhow::Ok(draft_json(path.parent().unwrap_or(path), value)?.persist(path)?);
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes `value` as JSON to `path` unless that file exists, and returns whether it has written it. Of several
/// processes that try at once, only one does. The folder is made if it is missing.
pub fn create_json(path: &Path, value: &impl Serialize) -> Result<bool> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    match draft_json(folder, value)?.persist_noclobber(path) {
        Ok(_) => Ok(true),
        Err(error) if error.error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error.error.into()),
    }
}

/// Reads a JSON file that another node may just have written on a network file system. Returns `None` if there is no
/// such file.
pub fn read_json_afresh<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    // Opening the folder makes a network file system refresh its cached listing, so that a new file shows.
    _ = path.parent().map(std::fs::read_dir);
    read_json(path)
}

/// Reads a JSON file, or returns `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let value = match rangeshim_protocol::files::read(path) {
        Ok(bytes) => parse_json(&bytes),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(error.into()),
    };
    value.with_context(|| format!("cannot read {}", path.display()))
}

/// Parses JSON that may begin with a byte order mark, as some editors add.
fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    const BYTE_ORDER_MARK: char = '\u{feff}';
    Ok(serde_json::from_str(str::from_utf8(bytes)?.trim_start_matches(BYTE_ORDER_MARK))?)
}
