//! Reads the arguments of a kernel that the job is launching.

use rangeshim_protocol::KernelArguments;

use crate::cuda::driver::{Driver, Function};

/// The arguments of one launch of the kernel `function`.
pub struct LaunchArguments<'a> {
    driver: &'a Driver,
    function: Function,
    pointers: *const *const u8,
}

impl LaunchArguments<'_> {
    /// # Safety
    /// `parameters` must be 0, or the `kernelParams` of a launch of `function` that lasts as long as the result.
    pub unsafe fn new(driver: &Driver, function: Function, parameters: usize) -> LaunchArguments<'_> {
        LaunchArguments { driver, function, pointers: parameters as _ }
    }
}

impl KernelArguments for LaunchArguments<'_> {
    fn bytes(&self, index: usize) -> Option<&[u8]> {
        if self.pointers.is_null() {
            return None;
        }
        let size = self.driver.argument_size(self.function, index)?;
        // SAFETY: the driver has just said that the kernel has an argument of this size at `index`. The job has given a
        // pointer to each argument, from which the driver is about to copy the same bytes.
        unsafe {
            let argument = self.pointers.add(index).read();
            (!argument.is_null()).then(|| std::slice::from_raw_parts(argument, size))
        }
    }
}
