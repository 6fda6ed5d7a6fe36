//! JSON files that appear whole or not at all, because other nodes read them while they are written.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn draft_json(folder: &Path, value: &impl Serialize) -> Result<tempfile::NamedTempFile> {
    let mut draft = draft_in(folder)?;
    draft.write_all(&serde_json::to_vec_pretty(value)?)?;
    Ok(draft)
}

/// A file to fill and then rename, with the permissions that a new file normally gets.
pub fn draft_in(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666)).tempfile_in(folder)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || anyhow::Ok(draft_json(path.parent().unwrap_or(path), value)?.persist(path)?);
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a file, and its folder, unless the file is there. Says whether it has.
pub fn create_json(path: &Path, value: &impl Serialize) -> Result<bool> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    match draft_json(folder, value)?.persist_noclobber(path) {
        Ok(_) => Ok(true),
        Err(error) if error.error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error.error.into()),
    }
}

/// Like [`read_json`], for a file that another node may just have written.
pub fn read_json_afresh<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    // Opening the folder makes a network file system look at it afresh.
    _ = path.parent().map(std::fs::read_dir);
    read_json(path)
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match rangeshim_protocol::files::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        bytes => (|| anyhow::Ok(serde_json::from_str(str::from_utf8(&bytes?)?.trim_start_matches('\u{feff}'))?))()
            .with_context(|| format!("cannot read {}", path.display())),
    }
}
