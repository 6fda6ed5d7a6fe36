//! Looks for another profiler plugin in each of the ways in which NCCL would. It only reads files: loading a plugin
//! early would run its code before NCCL's settings are in force.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSymbol, ReadCache};
use rangeshim_protocol::vars;

use crate::base::forks;
use crate::loader::scope;

pub const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";

/// The variables that can bring in another profiler plugin. `NCCL_ENV_PLUGIN` names a plugin for NCCL's settings, which
/// could in turn set `NCCL_PROFILER_PLUGIN`.
const VARIABLES: [&str; 2] = [VARIABLE, "NCCL_ENV_PLUGIN"];
const DEFAULT_NAMES: [&str; 2] = ["libnccl-profiler.so", "libnccl-env.so"];

/// Returns the variable or the file through which the NCCL at `nccl_address` may find another profiler plugin, if there
/// is one.
pub fn find(nccl_address: usize) -> Option<String> {
    let config_files = read_config_files();
    if let Some(name) = VARIABLES.into_iter().find(|name| !values_of(name, &config_files).is_empty()) {
        return Some(name.into());
    }
    let search = LibrarySearch::new(nccl_address);
    let by_default_name = DEFAULT_NAMES.into_iter().flat_map(|name| search.files(name));
    // NCCL also looks for a profiler plugin inside its network plugin, so those files count if they export one.
    let network_plugins = network_plugin_names(&config_files).into_iter().flat_map(|name| search.files(&name));
    let mut found = by_default_name.chain(network_plugins.filter(|file| has_profiler(file)));
    found.next().map(|file| file.display().to_string())
}

/// Returns the contents of each configuration file that NCCL may read.
fn read_config_files() -> Vec<Vec<u8>> {
    // Some versions of NCCL look for `.nccl.conf` in `HOME`, and others in the account's home directory.
    let homes = [vars::path("HOME"), home_of_account()].into_iter().flatten().map(|home| home.join(".nccl.conf"));
    let files = vars::path("NCCL_CONF_FILE").into_iter().chain(homes).chain(["/etc/nccl.conf".into()]);
    files.filter_map(|file| fs::read(file).ok()).collect()
}

/// Returns every value that NCCL's setting `name` is given: in the environment, and then in the `config_files`.
fn values_of(name: &str, config_files: &[Vec<u8>]) -> Vec<String> {
    let in_environment = std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let lines = config_files.iter().flat_map(|file| file.split(|byte| *byte == b'\n'));
    let in_files = lines.filter_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
    in_environment.into_iter().chain(in_files.map(|value| String::from_utf8_lossy(value).trim().to_owned())).collect()
}

/// Returns the library names under which NCCL may look for a network plugin, which can hold a profiler plugin too.
fn network_plugin_names(config_files: &[Vec<u8>]) -> Vec<String> {
    let mut names = Vec::new();
    for list in values_of("NCCL_NET_PLUGIN", config_files) {
        for name in list.split(',') {
            names.push(name.to_owned());
            names.push(format!("libnccl-net-{name}.so"));
        }
    }
    names.push("libnccl-net.so".into());
    names
}

/// Returns the user's home directory as the password database has it.
fn home_of_account() -> Option<PathBuf> {
    let mut strings = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: `passwd` is plain data, and its strings lie in `strings` if an account was found.
    unsafe {
        let mut account: libc::passwd = std::mem::zeroed();
        // The lookup can load a name service's library with `dlopen`.
        forks::without_forks(|| {
            libc::getpwuid_r(libc::getuid(), &mut account, strings.as_mut_ptr(), strings.len(), &mut found)
        });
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
        // The loader's cache is not parsed. Its paths are stored as C strings, so every string that starts with a slash
        // is taken for one.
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
