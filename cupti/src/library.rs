//! Finds and loads CUPTI.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rangeshim_protocol::toolkit;

use crate::Error;

/// The API version of CUDA 12.6, the first with the range profiler.
const OLDEST: u32 = 24;

/// CUPTI opens these by their bare names, and so finds those beside it only if they are loaded.
const HELPERS: [&str; 2] = ["libnvperf_host.so", "libnvperf_target.so"];

/// A loaded CUPTI. It is never unloaded, because the driver may keep pointers into it.
pub struct Cupti {
    library: Library,
    pub path: PathBuf,
    pub(crate) version: u32,
}

/// The copies of CUPTI in a folder, the newest first.
fn in_folder(folder: PathBuf) -> Vec<PathBuf> {
    let is_cupti = |name: &str| name.strip_prefix("libcupti.so.").is_some_and(|major| major.parse::<u8>().is_ok());
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_cupti)).collect();
    found.sort_by_key(|entry| std::cmp::Reverse(entry.file_name()));
    found.into_iter().map(|entry| entry.path()).collect()
}

/// Those that NVIDIA's wheels have put among a Python's packages.
pub fn in_wheels(packages: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(packages.join("nvidia")).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries.map(|entry| entry.path().join("lib")).collect();
    folders.sort();
    folders.into_iter().flat_map(in_folder).collect()
}

/// Those of CUDA toolkits, and those on the library path.
pub fn in_toolkits() -> impl Iterator<Item = PathBuf> {
    let inside = toolkit::folders().flat_map(|root| ["extras/CUPTI/lib64", "lib64", "lib"].map(|name| root.join(name)));
    let path = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default()).collect::<Vec<_>>();
    let system = PathBuf::from(format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    inside.chain(path).chain([system]).flat_map(in_folder)
}

impl Cupti {
    /// The one that is `given`, as a file or a folder, or else the first of `usual` that will do.
    pub fn find(given: Option<&Path>, usual: impl Iterator<Item = PathBuf>) -> Result<&'static Cupti, Error> {
        if let Some(path) = given {
            return Cupti::open(in_folder(path.into()).first().map_or(path, PathBuf::as_path));
        }
        let mut refusals = String::new();
        for path in usual {
            match Cupti::open(&path) {
                Ok(cupti) => return Ok(cupti),
                Err(error) => refusals += &format!("; {error}"),
            }
        }
        Err(Error::Other(format!(
            "no usable CUPTI was found in the job, among its packages or in a CUDA toolkit. Install one for CUDA 12.6 or \
             later (`pip install nvidia-cuda-cupti`), or name it with --cupti PATH{refusals}"
        )))
    }

    fn open(path: &Path) -> Result<&'static Cupti, Error> {
        let load = |path: &Path| {
            // SAFETY: NVIDIA's libraries are made to be loaded into a running process.
            unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        };
        let refuse = |why: &str| Error::Other(format!("{} {why}", path.display()));
        let library = load(path).map_err(|error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            refuse(&format!("cannot be loaded: {cause}"))
        })?;
        let cupti = Box::leak(Box::new(Cupti { library, path: path.into(), version: 0 }));
        let mut version = 0u32;
        // SAFETY: the function writes one such number.
        unsafe { cupti.call("cuptiGetVersion", &mut version) }.map_err(|_| refuse("is not CUPTI"))?;
        if version < OLDEST {
            return Err(refuse("is older than the CUPTI of CUDA 12.6, the oldest that works"));
        }
        cupti.version = version;
        HELPERS.iter().filter_map(|name| load(&path.with_file_name(name)).ok()).for_each(std::mem::forget);
        Ok(cupti)
    }

    /// # Safety
    /// The function must take one pointer, to a `T` like this one.
    pub(crate) unsafe fn call<T>(&self, function: &'static str, argument: &mut T) -> Result<(), Error> {
        // SAFETY: the caller vouches for the signature and the argument. The result is taken as a
        // plain integer, because a newer CUPTI has more values.
        let code = unsafe {
            let found = self.library.get::<unsafe extern "C" fn(*mut c_void) -> c_int>(function);
            found.map_err(|_| Error::Other(format!("this CUPTI lacks {function}")))?(
                std::ptr::from_mut(argument).cast(),
            )
        };
        if code == 0 { Ok(()) } else { Err(Error::Call { function, code }) }
    }
}
