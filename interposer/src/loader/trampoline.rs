//! Trampolines: exported functions that choose their target by who called them, and leave no frame of their own on the
//! stack.
//!
//! glibc resolves `RTLD_NEXT` and `RTLD_DEFAULT` relative to `dlsym`'s return address, so forwarding `dlsym` by an
//! ordinary call would change its answer. A trampoline saves the argument registers, asks a Rust function (the router)
//! where to go, restores the registers, and jumps: the target sees the original caller and stack.

/// Tells a trampoline what to do with a call: jump to `target`, or return `result` if `target` is 0. The C ABI returns
/// the two fields in two registers, where the trampoline's assembly reads them.
#[repr(C)]
pub struct Route {
    target: usize,
    result: usize,
}

impl Route {
    /// Has the trampoline jump to `target` with the original arguments.
    pub fn jump(target: usize) -> Route {
        Route { target, result: 0 }
    }

    /// Has the trampoline return `result` to its caller.
    pub fn answer(result: usize) -> Route {
        Route { target: 0, result }
    }
}

/// Exports the function `$name` as a trampoline, which jumps to its target and leaves no stack frame. Its arguments
/// must all be integers, pointers or passed on the stack. `$router` is an
/// `extern "C" fn(first_argument, second_argument, return_address) -> Route`, and decides where each call goes. If
/// `$hook` is given, callers for which that hook has cached a target jump there without the router.
macro_rules! trampoline {
    ($name:ident, $router:path $(, $hook:path)?) => {
        /// The exported function. It saves the argument registers, asks `$router` where the call must go, and restores
        /// them. It then jumps there, so that the target sees the original caller, or returns the router's result if
        /// there is no target.
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[unsafe(export_name = stringify!($name))]
        unsafe extern "C" fn exported() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "endbr64",
                // Fast path: the first word of `$hook` points to a `CallerShortcut` (`start`, `length`, `target`),
                // which caches where one library's calls go. If the return address lies in `start..start + length`,
                // jump straight to `target`.
                $(concat!("/* ", stringify!($hook), " */ mov rax, [rip + {hook}]"),
                "mov r11, [rsp]", "sub r11, [rax]", "cmp r11, [rax + 8]", "jae 3f", "jmp [rax + 16]", "3:",)?
                // Room for the six argument registers, and one word of padding that aligns the stack for the call.
                "sub rsp, 56",
                ".cfi_adjust_cfa_offset 56",
                "mov [rsp], rdi", "mov [rsp + 8], rsi", "mov [rsp + 16], rdx",
                "mov [rsp + 24], rcx", "mov [rsp + 32], r8", "mov [rsp + 40], r9",
                // Call `$router`, the Rust function that decides where the call goes. Its first two arguments are the
                // caller's, still in rdi and rsi. Its third is the caller's return address, loaded here.
                "mov rdx, [rsp + 56]",
                "call {router}",
                // `$router` returns a `Route`: the address to jump to in rax, and the value to return instead in rdx.
                // Move them to r11 and rax, which restoring the argument registers does not overwrite.
                "mov r11, rax",
                "mov rax, rdx",
                "mov rdi, [rsp]", "mov rsi, [rsp + 8]", "mov rdx, [rsp + 16]",
                "mov rcx, [rsp + 24]", "mov r8, [rsp + 32]", "mov r9, [rsp + 40]",
                "add rsp, 56",
                ".cfi_adjust_cfa_offset -56",
                // r11 holds the address that `$router` chose to jump to. If it is 0, return the router's result, in
                // rax, to the caller instead.
                "test r11, r11",
                "jz 2f",
                "jmp r11",
                "2: ret",
                ".cfi_endproc",
                router = sym $router,
                $(hook = sym $hook,)?
            )
        }

        /// The exported function. It saves the argument registers, asks `$router` where the call must go, and restores
        /// them. It then jumps there, so that the target sees the original caller, or returns the router's result if
        /// there is no target.
        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[unsafe(export_name = stringify!($name))]
        unsafe extern "C" fn exported() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                // `hint #34` is the branch target marker `bti c`, spelt so that every assembler takes it.
                "hint #34",
                // Fast path: the first word of `$hook` points to a `CallerShortcut` (`start`, `length`, `target`),
                // which caches where one library's calls go. If the return address in x30 lies in
                // `start..start + length`, jump straight to `target`.
                $(concat!("/* ", stringify!($hook), " */ adrp x9, {hook}"), "ldr x9, [x9, :lo12:{hook}]",
                "ldp x10, x11, [x9]", "sub x10, x30, x10", "cmp x10, x11", "b.hs 3f", "ldr x16, [x9, #16]", "br x16", "3:",)?
                // The frame holds x29, x30, the eight argument registers, and x8, which may have a result's address.
                "stp x29, x30, [sp, #-96]!",
                ".cfi_def_cfa_offset 96", ".cfi_offset x29, -96", ".cfi_offset x30, -88",
                "str x8, [sp, #80]",
                "mov x29, sp",
                "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                // Call `$router`, the Rust function that decides where the call goes, with the caller's first two
                // arguments and return address. It returns the address to jump to in x0, or 0 there and the value to
                // return in x1.
                "mov x2, x30",
                "bl {router}",
                // The target goes in x16, since under BTI only a `br` through x16 or x17 may land on a function's
                // entry.
                "mov x16, x0",
                "mov x17, x1",
                "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
                "ldr x8, [sp, #80]",
                "ldp x29, x30, [sp], #96",
                ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30",
                // x16 holds the address that `$router` chose to jump to. If it is 0, return the router's result, in
                // x17, to the caller instead.
                "cbz x16, 2f",
                "br x16",
                "2: mov x0, x17",
                "ret",
                ".cfi_endproc",
                router = sym $router,
                $(hook = sym $hook,)?
            )
        }
    };
}
pub(crate) use trampoline;
