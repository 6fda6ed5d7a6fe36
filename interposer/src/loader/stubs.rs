//! Stubs: the few instructions that begin each hook's entry points (thunks), and the functions that we export.
//!
//! A stub only chooses where to jump, so the arguments stay where the caller put them. Stubs are written in assembly
//! because Rust promises no tail call, and each ordinary call would copy the arguments that a kernel launch passes on
//! the stack.

/// Expands to the assembly of entry point (thunk) number `$index` of `$hook`. While the word that the hook's `busy`
/// field points to is 0, the thunk jumps straight to its real function. Otherwise it jumps to `$attend`, which runs the
/// hook's Rust code.
macro_rules! thunk_stub {
    ($hook:path, $index:expr, $attend:path) => {
        $crate::loader::stubs::per_architecture!(
            x86_64: [
                "mov rax, [rip + {hook} + {busy}]",
                "cmp qword ptr [rax], 0",
                "jne {attend}",
                "jmp [rip + {hook} + {real}]"
            ]
            aarch64: [
                "adrp x9, {hook}", "add x9, x9, :lo12:{hook}",
                "ldr x10, [x9, #{busy}]", "ldr x10, [x10]",
                "cbnz x10, 2f",
                "add x9, x9, #{real}", "ldar x16, [x9]", "br x16",
                "2: b {attend}"
            ]
            hook = sym $hook,
            busy = const $crate::loader::hooked::Hook::BUSY_OFFSET,
            real = const $crate::loader::hooked::Hook::real_offset($index),
            attend = sym $attend
        )
    };
}
pub(crate) use thunk_stub;

/// Expands to the assembly of an exported function. If `$hook` has cached a target for all callers, the export jumps
/// there. Otherwise it jumps to `$find`, which looks the target up.
macro_rules! export_stub {
    ($hook:path, $find:path) => {
        $crate::loader::stubs::per_architecture!(
            x86_64: ["mov rax, [rip + {hook} + {for_all}]", "test rax, rax", "jz {find}", "jmp rax"]
            aarch64: [
                "adrp x9, {hook} + {for_all}", "add x9, x9, :lo12:{hook} + {for_all}", "ldar x16, [x9]",
                "cbz x16, 2f", "br x16",
                "2: b {find}"
            ]
            hook = sym $hook,
            for_all = const $crate::loader::shortcuts::Shortcuts::FOR_ALL_OFFSET,
            find = sym $find
        )
    };
}
pub(crate) use export_stub;

#[cfg(target_arch = "x86_64")]
macro_rules! per_architecture {
    (x86_64: [$($line:literal),*] aarch64: $other:tt $($operands:tt)*) => {
        std::arch::naked_asm!(".cfi_startproc", "endbr64", $($line,)* ".cfi_endproc", $($operands)*)
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! per_architecture {
    (x86_64: $other:tt aarch64: [$($line:literal),*] $($operands:tt)*) => {
        std::arch::naked_asm!(".cfi_startproc", "hint #34", $($line,)* ".cfi_endproc", $($operands)*)
    };
}
pub(crate) use per_architecture;
