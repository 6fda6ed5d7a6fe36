//! Looks for another profiler plugin in each of the ways in which NCCL would. It only reads files: loading a plugin
//! early would run its code before NCCL's settings are in force.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSymbol, ReadCache};
use rangeshim_protocol::vars;

use crate::loader::scope;

pub const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";

/// The variables that can name a profiler plugin. A plugin for NCCL's settings could set the first, so it counts as one
/// too.
const VARIABLES: [&str; 2] = [VARIABLE, "NCCL_ENV_PLUGIN"];
const DEFAULT_NAMES: [&str; 2] = ["libnccl-profiler.so", "libnccl-env.so"];

/// Returns the variable or the file through which the NCCL at `nccl_address` may find another profiler plugin, if there
/// is one.
pub fn find(nccl_address: usize) -> Option<String> {
    // Some versions of NCCL look for `.nccl.conf` in `HOME`, and others in the account's home directory.
    let homes = [vars::path("HOME"), home_of_account()].into_iter().flatten().map(|home| home.join(".nccl.conf"));
    let files = vars::path("NCCL_CONF_FILE").into_iter().chain(homes).chain(["/etc/nccl.conf".into()]);
    let files: Vec<_> = files.filter_map(|file| fs::read(file).ok()).collect();
    let values = |name: &'static str| {
        let lines = files.iter().flat_map(|file| file.split(|byte| *byte == b'\n'));
        let in_files = lines.filter_map(move |line| line.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        let set = std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        set.into_iter().chain(in_files.map(|value| String::from_utf8_lossy(value).trim().to_owned()))
    };
    if let Some(name) = VARIABLES.into_iter().find(|name| values(name).next().is_some()) {
        return Some(name.into());
    }
    let search = LibrarySearch::new(nccl_address);
    let named: Vec<_> = values("NCCL_NET_PLUGIN").collect();
    let named =
        named.iter().flat_map(|list| list.split(',')).flat_map(|name| [name.into(), format!("libnccl-net-{name}.so")]);
    let networks = named.chain(["libnccl-net.so".into()]).flat_map(|name| search.files(&name));
    let mut found =
        DEFAULT_NAMES.into_iter().flat_map(|name| search.files(name)).chain(networks.filter(|file| has_profiler(file)));
    found.next().map(|file| file.display().to_string())
}

/// Returns the user's home directory as the password database has it.
fn home_of_account() -> Option<PathBuf> {
    let mut strings = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: `passwd` is plain data, and its strings lie in `strings` if an account was found.
    unsafe {
        let mut account: libc::passwd = std::mem::zeroed();
        libc::getpwuid_r(libc::getuid(), &mut account, strings.as_mut_ptr(), strings.len(), &mut found);
        (!found.is_null() && !account.pw_dir.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(account.pw_dir).to_bytes()).into())
    }
}

/// Where the dynamic loader may find a library that NCCL asks for.
struct LibrarySearch {
    folders: Vec<PathBuf>,
    /// The libraries that are loaded, and those in the loader's cache.
    known: Vec<PathBuf>,
}

impl LibrarySearch {
    /// Collects the places where the NCCL at `nccl_address` would find a library that it opens by name.
    fn new(nccl_address: usize) -> LibrarySearch {
        let beside_nccl = scope::path_of(nccl_address).and_then(|path| Some(path.parent()?.to_owned()));
        let listed = vars::path("LD_LIBRARY_PATH").map(|list| Vec::from_iter(std::env::split_paths(&list)));
        let system =
            ["/usr/lib", "/usr/lib64", &format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH)].map(PathBuf::from);
        let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
        let cached = cache
            .split(|byte| *byte == 0)
            .filter(|text| text.starts_with(b"/"))
            .map(|text| OsStr::from_bytes(text).into());
        LibrarySearch {
            folders: listed.into_iter().flatten().chain(beside_nccl).chain(system).collect(),
            known: scope::loaded_paths().into_iter().chain(cached).collect(),
        }
    }

    /// Returns every existing file that `dlopen(name)` might load.
    fn files(&self, name: &str) -> Vec<PathBuf> {
        let known = self.known.iter().filter(|file| file.ends_with(name)).cloned();
        let by_path = name.contains('/').then(|| name.into());
        self.folders
            .iter()
            .map(|folder| folder.join(name))
            .chain(known)
            .chain(by_path)
            .filter(|file| file.is_file())
            .collect()
    }
}

/// Whether the ELF file `library` exports a profiler plugin, as a network plugin may do besides.
fn has_profiler(library: &Path) -> bool {
    let Ok(file) = File::open(library).map(ReadCache::new) else { return false };
    ElfFile64::<NativeEndian, _>::parse(&file).is_ok_and(|library| {
        library.dynamic_symbols().any(|it| it.name().is_ok_and(|name| name.starts_with("ncclProfiler_v")))
    })
}
