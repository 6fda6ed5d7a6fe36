//! The names of the kernels that the process has launched.

use std::collections::HashMap;

use parking_lot::Mutex;
use rangeshim_protocol::{CommKernels, KernelName};

/// The name of each distinct kernel, demangled once. The key is the mangled name, since the driver reuses function
/// handles after a module is unloaded.
#[derive(Default)]
pub struct KernelNames(Mutex<HashMap<&'static str, &'static KernelName>>);

impl KernelNames {
    /// Returns the kernel's name in all its forms, and whether this is the first time that the name is seen.
    pub fn get(&self, mangled: &str, users_kernels: &CommKernels) -> (&'static KernelName, bool) {
        let mut names = self.0.lock();
        if let Some(name) = names.get(mangled) {
            return (name, false);
        }
        let name: &'static KernelName = Box::leak(Box::new(users_kernels.name_of(mangled)));
        names.insert(&name.mangled, name);
        (name, true)
    }

    pub fn all(&self) -> Vec<&'static KernelName> {
        self.0.lock().values().copied().collect()
    }
}
