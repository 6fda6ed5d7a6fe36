//! Finds and loads CUPTI.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rangeshim_protocol::toolkit;

use crate::Error;

/// CUPTI's API version in CUDA 12.6, which is the first to have the range profiler.
const OLDEST_VERSION: u32 = 24;

/// A function that came with CUPTI 13.2, and so identifies that version or a later one. In those versions no call works
/// without a CUDA driver: 13.2 overflows the stack, and later ones answer with error 999.
const SIGN_OF_13_2: &str = "cuptiProfilerHostGetSinglePassSets";
/// What `cuDriverGetVersion` gives for the first driver of CUDA 13.
const DRIVER_13_0: c_int = 13_000;

/// Libraries that CUPTI opens by file name alone, without a path. CUPTI finds the copies in its own folder only if they
/// are already loaded, so we load them for it.
const HELPER_LIBRARIES: [&str; 2] = ["libnvperf_host.so", "libnvperf_target.so"];

/// A loaded CUPTI. It is never unloaded, because the driver may keep pointers into it.
pub struct Cupti {
    library: Library,
    pub path: PathBuf,
    /// CUPTI's API version. It is `None` if this CUPTI cannot be called at all, because it needs a driver that is
    /// missing.
    pub(crate) version: Option<u32>,
}

/// Whether this machine has a driver for CUDA 13 or later that initialises, as CUPTI 13.2 and later need.
fn has_usable_driver() -> bool {
    // SAFETY: the driver is made to be loaded into a running process, and these are the signatures in cuda.h. The
    // driver is never unloaded, and a repeated `cuInit` changes nothing.
    unsafe {
        let Ok(driver) = Library::open(Some("libcuda.so.1"), RTLD_NOW | RTLD_LOCAL).map(ManuallyDrop::new) else {
            return false;
        };
        let init = driver.get::<unsafe extern "C" fn(u32) -> c_int>("cuInit");
        let get_version = driver.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("cuDriverGetVersion");
        let mut version = 0;
        get_version.is_ok_and(|get| get(&mut version) == 0)
            && version >= DRIVER_13_0
            && init.is_ok_and(|init| init(0) == 0)
    }
}

/// Lists the files in `folder` that are named like `libcupti.so.13`, with the newest version first.
fn copies_in_folder(folder: PathBuf) -> Vec<PathBuf> {
    let is_cupti = |name: &str| name.strip_prefix("libcupti.so.").is_some_and(|major| major.parse::<u8>().is_ok());
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_cupti)).collect();
    found.sort_by_key(|entry| std::cmp::Reverse(entry.file_name()));
    found.into_iter().map(|entry| entry.path()).collect()
}

/// Lists the copies of CUPTI that NVIDIA's wheels have installed under `packages`, a Python's `site-packages` folder.
pub fn in_wheels(packages: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(packages.join("nvidia")).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries.map(|entry| entry.path().join("lib")).collect();
    folders.sort();
    folders.into_iter().flat_map(copies_in_folder).collect()
}

/// The folders in which environment variables say to look for CUPTI. The variables are read ahead of the search and
/// kept, because the search may run on a thread of ours, and only the job's own threads may read the environment.
pub struct SearchPath {
    toolkits: Vec<PathBuf>,
    libraries: Vec<PathBuf>,
}

impl SearchPath {
    pub fn from_environment() -> SearchPath {
        let libraries = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default()).collect();
        SearchPath { toolkits: toolkit::named_folders().collect(), libraries }
    }

    /// Lists the copies of CUPTI in CUDA toolkits, then those on `LD_LIBRARY_PATH`, and then the system's.
    pub fn copies(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let toolkits = self.toolkits.clone().into_iter().chain(toolkit::usual_folders());
        let inside = toolkits.flat_map(|root| ["extras/CUPTI/lib64", "lib64", "lib"].map(|name| root.join(name)));
        let system = PathBuf::from(format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        inside.chain(self.libraries.clone()).chain([system]).flat_map(copies_in_folder)
    }
}

impl Cupti {
    /// Loads the CUPTI that the user has `given`, as a file or a folder. If none is given, loads the first usable
    /// library among the `usual` paths. If none of those is usable, the error says why each was refused.
    pub fn find(given: Option<&Path>, usual: impl Iterator<Item = PathBuf>) -> Result<&'static Cupti, Error> {
        if let Some(path) = given {
            let newest_inside = copies_in_folder(path.into()).into_iter().next();
            return Cupti::open(newest_inside.as_deref().unwrap_or(path));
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

    /// Loads the library at `path`, never to be unloaded, and checks that it is a CUPTI that is new enough. A CUPTI
    /// that needs a CUDA driver which this machine lacks is returned unchecked, since calling it could crash.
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
        // `version: None` is reserved for a CUPTI that lacks its driver, and makes every function lookup fail. So the
        // version is `Some(0)` until we have looked up and called `cuptiGetVersion`.
        let cupti = Box::leak(Box::new(Cupti { library, path: path.into(), version: Some(0) }));
        // `SIGN_OF_13_2` names a function that came with CUPTI 13.2. From that version on, no call works without a
        // driver, so even `cuptiGetVersion` cannot be asked.
        // SAFETY: the function is only looked up, and never called.
        let needs_driver = unsafe { cupti.function::<*const c_void>(SIGN_OF_13_2) }.is_ok();
        if needs_driver && !has_usable_driver() {
            cupti.version = None;
            return Ok(cupti);
        }
        let mut version = 0u32;
        // SAFETY: `cuptiGetVersion` takes one pointer, through which it writes a `u32`.
        unsafe { cupti.call("cuptiGetVersion", &mut version) }.map_err(|error| match error {
            Error::Call { code, .. } => refuse(&format!("does not start here: it answers with error {code}")),
            _ => refuse("is not CUPTI"),
        })?;
        if version < OLDEST_VERSION {
            return Err(refuse("is older than the CUPTI of CUDA 12.6, the oldest that works"));
        }
        cupti.version = Some(version);
        // CUPTI opens its `libnvperf` libraries by file name alone, and finds those in its own folder only if they are
        // already loaded. So they are loaded here, and `forget` keeps them loaded.
        HELPER_LIBRARIES.iter().filter_map(|name| load(&path.with_file_name(name)).ok()).for_each(std::mem::forget);
        Ok(cupti)
    }

    /// Fails if this CUPTI needs a driver that the machine lacks. Every call to CUPTI then fails with the same error.
    pub fn check_driver(&self) -> Result<(), Error> {
        self.version.map(drop).ok_or(Error::NoDriver)
    }

    /// Looks up CUPTI's function `name`.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to the function.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F, Error> {
        // This check fails if the library needs a CUDA driver that is missing, since any call could then crash.
        self.check_driver()?;
        // SAFETY: the caller vouches for the type `F`, and CUPTI is never unloaded.
        let found = unsafe { self.library.get::<F>(name) };
        found.map(|symbol| *symbol).map_err(|_| Error::Other(format!("this CUPTI lacks {name}")))
    }

    /// Looks up CUPTI's `function`, calls it with a pointer to `argument`, and turns a failure into an error.
    ///
    /// # Safety
    /// The function must take one pointer to a `T`, and any pointers inside `argument` must be valid for it.
    pub(crate) unsafe fn call<T>(&self, function: &'static str, argument: &mut T) -> Result<(), Error> {
        // SAFETY: the caller vouches for the signature and the argument. The `CUptiResult` is taken as a plain integer
        // and not as an enum, because a newer CUPTI may return values that the enum lacks.
        let code = unsafe {
            self.function::<unsafe extern "C" fn(*mut c_void) -> c_int>(function)?(std::ptr::from_mut(argument).cast())
        };
        if code == 0 { Ok(()) } else { Err(Error::Call { function, code }) }
    }
}
