//! The macro that defines a hook for one C function: its entry points (thunks), each of which forwards to one real
//! function, and optionally an exported symbol of the function's name.

/// Defines, in the current module, the static `HOOK` for the C function `$name`, and the hook's entry points (thunks).
/// `$result` must be an integer, or wrap one.
///
/// ```text
/// hook!(cuProfilerStart() -> CudaResult;
///     busy(&SWITCH)                                    optional
///     exported(|hook, call| first_call(hook, call))    optional
///     |real, forward| { do_our_work(); forward() }
/// );
/// ```
///
/// - The last closure is the hook's body. `real` is the real function's address, and `forward` calls that function with
///   the job's arguments unchanged.
/// - `busy` names an `AtomicUsize`. While that is 0, the thunks skip the body and jump straight to the real function.
/// - `exported` also exports the function under its C name. Until the hook has cached a thunk for all callers, each
///   call runs this closure, which must find a thunk and pass it to `call`.
macro_rules! hook {
    (
        $name:ident($($argument:ident: $type:ty),*) -> $result:ty;
        $(busy($busy:expr))? $(exported(|$hook:ident, $call:ident| $find:expr))?
        |$real:pat_param, $forward:ident| $body:expr
    ) => {
        pub static HOOK: $crate::loader::hooked::Hook = $crate::loader::hooked::Hook::new(
            concat!(stringify!($name), "\0"),
            [$($busy,)? &$crate::loader::hooked::ALWAYS_BUSY][0],
            || [thunk::<0> as _, thunk::<1> as _, thunk::<2> as _, thunk::<3> as _,
                thunk::<4> as _, thunk::<5> as _, thunk::<6> as _, thunk::<7> as _],
        );

        /// Calls the function at the address `target` with these arguments.
        ///
        /// # Safety
        /// `target` must be a function with this signature, and the arguments must be valid for it.
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "the C function has them")]
        unsafe fn call(target: usize, $($argument: $type),*) -> $result {
            type Target = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: this function's caller vouches for the address and for the arguments.
            unsafe { std::mem::transmute::<usize, Target>(target)($($argument),*) }
        }

        /// The entry point that the job gets in place of the real function `HOOK.real(INDEX)`. `Hook::wrap` hands it
        /// out only after storing there the address of a real function with the hooked name.
        #[unsafe(naked)]
        unsafe extern "C" fn thunk<const INDEX: usize>() {
            $crate::loader::stubs::thunk_stub!(HOOK, INDEX, attend::<INDEX>)
        }

        /// Runs the hook's body. The entry point `thunk::<INDEX>` jumps here unless the hook's `busy` word is 0.
        unsafe extern "C-unwind" fn attend<const INDEX: usize>($($argument: $type),*) -> $result {
            let real = HOOK.real(INDEX);
            // Bind the two names that the user of `hook!` chose in `|real, forward| ...`, for use in `$body`. `forward`
            // calls the real function with the job's arguments, and `real` is that function's address.
            // SAFETY: this function is reached only through the entry point `thunk::<INDEX>`, which is handed out only
            // once `real` is the address of a real function with the hooked name. The arguments are the job's own.
            let $forward = move || unsafe { call(real, $($argument),*) };
            let $real = real;
            $body
        }

        $crate::loader::thunks::hook!(@export $name($($argument: $type),*) -> $result; $(|$hook, $call| $find)?);
    };
    (@export $name:ident $signature:tt -> $result:ty;) => {};
    (@export $name:ident($($argument:ident: $type:ty),*) -> $result:ty; |$hook:ident, $call:ident| $find:expr) => {
        #[unsafe(naked)]
        #[unsafe(export_name = stringify!($name))]
        unsafe extern "C" fn exported() {
            $crate::loader::stubs::export_stub!(HOOK, find_and_call)
        }

        /// Handles a call to the exported symbol while it has no cached jump target: finds the hook's entry point
        /// (thunk) that forwards to the real function, and calls that thunk.
        unsafe extern "C-unwind" fn find_and_call($($argument: $type),*) -> $result {
            // Bind the two names that the user of `hook!` chose in `exported(|hook, call| ...)`, for use in `$find`,
            // which is that closure's body.
            let $hook = &HOOK;
            // SAFETY: `$find` passes only an address from `HOOK.wrap`, which is one of the hook's entry points or the
            // real function, and so has the hooked function's signature. The arguments are the job's own.
            let $call = move |thunk| unsafe { call(thunk, $($argument),*) };
            $find
        }
    };
}
pub(crate) use hook;
