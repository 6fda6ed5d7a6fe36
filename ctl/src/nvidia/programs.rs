//! Finds NVIDIA's programs.

use std::path::PathBuf;

use rangeshim_protocol::toolkit;

/// Every copy of a program, those on PATH first.
pub fn copies_of(program: &'static str) -> impl Iterator<Item = PathBuf> {
    let installed = toolkit::folders().flat_map(move |folder| [folder.join("bin").join(program), folder.join(program)]);
    which::which_all(program).into_iter().flatten().chain(installed.filter(|path| path.is_file()))
}
