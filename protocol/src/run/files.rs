//! Finds, reads and writes the files of a run directory, which holds one command's results. Users and their tools may
//! have left anything there.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;

/// A file of more than this many bytes is refused when it is to be read whole. None that rangeshim writes and reads
/// whole comes near that size.
pub const MOST_BYTES: u64 = 256 << 20;

/// The files with this extension in `folder`, in order. Hidden ones are left out, such as the `._` files of macOS.
pub fn with_extension(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let shown = fs::read_dir(folder)?.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut files = Vec::from_iter(
        shown.map(|entry| entry.path()).filter(|file| file.extension().is_some_and(|its| its == extension)),
    );
    files.sort();
    Ok(files)
}

/// Reads a whole file. It refuses anything that could block, such as a FIFO, and a file that would fill the memory.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    // `length` fails for anything but a plain file.
    if length(path)? > MOST_BYTES {
        return Err(io::Error::other(format!("it is larger than {}", crate::text::size::format(MOST_BYTES))));
    }
    fs::read(path)
}

/// Returns the length of a plain file, and fails for anything else.
pub fn length(path: &Path) -> io::Result<u64> {
    let facts = path.metadata()?;
    if facts.is_file() { Ok(facts.len()) } else { Err(io::Error::other("it is not a file")) }
}

/// Writes `content` as JSON to a temporary file and renames that to `path`, so that no reader sees half a file. It
/// fails if the file would exceed `most_bytes`.
pub fn write_json(path: &Path, content: &impl Serialize, most_bytes: u64) -> io::Result<()> {
    let partial = path.with_extension(format!("{}.partial", std::process::id()));
    let bytes = serde_json::to_vec(content)?;
    if bytes.len() as u64 > most_bytes {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    written.inspect_err(|_| _ = fs::remove_file(&partial))
}
