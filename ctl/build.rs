//! Builds what the binary embeds: the `LD_PRELOAD` library, and the stand-ins that imitate CUDA, NCCL and a job on the
//! CPU.
//!
//! Cargo cannot yet depend on another package's `cdylib`, so the library is built by a second Cargo.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A change in any of these paths makes Cargo build the embedded files again.
const SOURCES: [&str; 8] = [
    "../interposer",
    "../cupti",
    "../protocol",
    "../timeline",
    "../include",
    "../Cargo.toml",
    "../Cargo.lock",
    "standin",
];

/// The environment variable that names a target directory for the library. With it, several builds of this package can
/// share one build of the library.
const SHARED_DIRECTORY: &str = "EMBEDDED_TARGET_DIR";

fn main() {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    let out = PathBuf::from(variable("OUT_DIR"));
    println!("cargo::rerun-if-env-changed={SHARED_DIRECTORY}");
    if cfg!(clippy) {
        // An empty file will do under Clippy: nothing that it builds is ever run, and it lints the library separately.
        std::fs::write(out.join("librangeshim.so"), "").expect("Cargo has made this folder");
    } else {
        build_library(&out);
    }
    build_standins(&out);
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo did not set {name}"))
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("could not run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}

/// Builds `librangeshim.so` with a second Cargo, and copies it into the folder `out`.
fn build_library(out: &Path) {
    let target = variable("TARGET");
    assert!(target.ends_with("-linux-gnu"), "rangeshim needs Linux with glibc, and {target} is not that");
    // The second Cargo needs a target directory of its own, because the outer Cargo has locked the usual one.
    let directory = env::var_os(SHARED_DIRECTORY).map_or_else(|| out.join("library"), PathBuf::from);
    run(Command::new(variable("CARGO"))
        .args(["build", "--locked", "--profile=embedded", "--package=rangeshim-interposer", "--target", &target])
        .arg("--target-dir")
        .arg(&directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        // The fuzzers' build instruments the workspace's crates through this variable. The library must stay plain.
        .env_remove("RUSTC_WORKSPACE_WRAPPER"));
    let built = directory.join(target).join("embedded/librangeshim.so");
    std::fs::copy(built, out.join("librangeshim.so")).expect("the library was just built");
}

/// Compiles the CPU imitations of the CUDA driver, NCCL, CUPTI and a job into the folder `out`.
fn build_standins(out: &Path) {
    let compiler = cc::Build::new().opt_level(1).debug(false).get_compiler();
    println!("cargo::rustc-env=STANDIN_CC={}", compiler.path().display());
    let compile = |source: &str, product: &str| {
        let mut command = compiler.to_command();
        command.args(["-std=gnu11", "-pthread", "-Wl,-rpath,$ORIGIN", source, "-o"]).arg(out.join(product));
        command
    };
    // With `-Bsymbolic`, the stand-in's `cuGetProcAddress` returns its own functions whatever is preloaded, as the real
    // driver's does.
    run(compile("standin/cuda.c", "libcuda.so.1").args(["-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]));
    run(compile("standin/nccl.c", "libnccl.so.2").args(["-shared", "-Wl,-soname,libnccl.so.2", "-ldl", "-lrt"]));
    run(compile("standin/cupti_trace.c", "standin-cupti.so").arg(out.join("libcuda.so.1")).args(["-shared", "-ldl"]));
    run(compile("standin/job.c", "standin-job")
        .args([out.join("libnccl.so.2"), out.join("libcuda.so.1")])
        .args(["-ldl", "-lrt"]));
}
