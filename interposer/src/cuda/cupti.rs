//! Which CUPTI a job gets: the one that it has loaded or installed, or else a toolkit's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rangeshim_cupti::{Cupti, Error};

use crate::loader::scope;

pub fn load(given: Option<&Path>) -> Result<&'static Cupti, Error> {
    let loaded = scope::paths();
    let is_cupti =
        |path: &&PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libcupti"));
    let wheels = loaded.iter().filter_map(|path| path.ancestors().find(|folder| folder.ends_with("nvidia"))?.parent());
    let installed = wheels.collect::<BTreeSet<_>>().into_iter().flat_map(rangeshim_cupti::in_wheels);
    let in_toolkits = std::iter::once_with(rangeshim_cupti::in_toolkits).flatten();
    let usual = loaded.iter().filter(is_cupti).cloned().chain(installed).chain(in_toolkits);
    let found = Cupti::find(given, usual);
    // Copies that were refused must leave no message for the job to find.
    // SAFETY: `dlerror` has no preconditions, and its result is not used.
    unsafe { libc::dlerror() };
    found
}
