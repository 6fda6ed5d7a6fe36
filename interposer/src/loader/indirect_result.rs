//! Hooks for C++ functions that take two pointers and return an object.
//!
//! Such a function writes its result to an address that its caller gives it. On x86_64 that address is a hidden first
//! argument. On aarch64 it travels in the register x8, which Rust cannot name. So there, a few instructions move it to
//! the front on the way in, and back on the way out.

/// The arguments of a C++ function that returns an object.
#[derive(Clone, Copy)]
pub struct Arguments {
    /// The address to which the function writes its result.
    pub result: usize,
    pub first: usize,
    pub second: usize,
}

/// The two registers in which a function can return integers. They are passed on unchanged, so that the job gets its
/// result even from a function that does not return what we expect.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Returned(usize, usize);

impl Arguments {
    /// Whether a function that has `returned` this may have written its result to `self.result`. On x86_64 it must then
    /// return that address.
    pub fn fits(&self, returned: Returned) -> bool {
        !cfg!(target_arch = "x86_64") || returned.0 == self.result
    }

    /// Calls the function at `target` with these arguments.
    ///
    /// # Safety
    /// The arguments must be those that the job has passed to that function.
    pub unsafe fn call(self, target: usize) -> Returned {
        /// Jumps to `target`, with the other arguments where the C++ function expects them.
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn jump(result: usize, first: usize, second: usize, target: usize) -> Returned {
            super::stubs::per_architecture!(
                x86_64: ["jmp rcx"]
                aarch64: ["mov x8, x0", "mov x0, x1", "mov x1, x2", "mov x16, x3", "br x16"]
            )
        }
        // SAFETY: this function's caller vouches for the target and its arguments.
        unsafe { jump(self.result, self.first, self.second, target) }
    }
}

/// Defines the static `HOOK` for the C++ function with the mangled `$name`, as `hook!` does for a C function. The body
/// gets the function's [`Arguments`] and a closure that forwards the call, and must return what that closure returns.
macro_rules! hook_with_indirect_result {
    ($name:ident; busy($busy:expr) |$arguments:ident, $forward:ident| $body:expr) => {
        pub static HOOK: $crate::loader::hooked::Hook = $crate::loader::hooked::Hook::new(
            concat!(stringify!($name), "\0"),
            $busy,
            || [thunk::<0> as _, thunk::<1> as _, thunk::<2> as _, thunk::<3> as _,
                thunk::<4> as _, thunk::<5> as _, thunk::<6> as _, thunk::<7> as _],
        );

        /// The entry point that the job gets in place of the real function `HOOK.real(INDEX)`.
        #[unsafe(naked)]
        unsafe extern "C" fn thunk<const INDEX: usize>() {
            $crate::loader::stubs::thunk_stub!(HOOK, INDEX, put_result_first::<INDEX>)
        }

        #[unsafe(naked)]
        unsafe extern "C" fn put_result_first<const INDEX: usize>() {
            $crate::loader::stubs::per_architecture!(
                x86_64: ["jmp {attend}"]
                aarch64: ["mov x2, x1", "mov x1, x0", "mov x0, x8", "b {attend}"]
                attend = sym attend::<INDEX>
            )
        }

        /// Runs the hook's body.
        unsafe extern "C-unwind" fn attend<const INDEX: usize>(
            result: usize,
            first: usize,
            second: usize,
        ) -> $crate::loader::indirect_result::Returned {
            let $arguments = $crate::loader::indirect_result::Arguments { result, first, second };
            // SAFETY: this function is reached only through `thunk::<INDEX>`, which is handed out only once
            // `HOOK.real(INDEX)` is a function with the hooked name. The arguments are the job's own.
            let $forward = move || unsafe { $arguments.call(HOOK.real(INDEX)) };
            $body
        }
    };
}
pub(crate) use hook_with_indirect_result;
