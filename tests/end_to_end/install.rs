//! Where the library goes, and shell completions. `ci/packages` tries the packages themselves.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::support::{LIBRARY, RANGESHIM, Sandbox};

#[test]
fn the_library_is_unpacked_privately_by_many_at_once_and_mended_if_damaged() {
    let sandbox = Sandbox::new();
    let racers: Vec<_> = (0..6).map(|_| sandbox.start(&mut sandbox.rangeshim_command("lib-path"))).collect();
    let paths: Vec<_> = racers.into_iter().map(|racer| PathBuf::from(racer.wait().succeeded().out.trim())).collect();
    let (path, folder) = (&paths[0], paths[0].parent().unwrap());
    assert!(paths.iter().all(|other| other == path) && path.starts_with(sandbox.path("cache")));
    assert_eq!(
        (folder.metadata().unwrap().permissions().mode() & 0o777, fs::read_dir(folder).unwrap().count()),
        (0o700, 1)
    );
    fs::remove_file(path).unwrap();
    fs::write(path, "damaged").unwrap();
    sandbox.rangeshim("lib-path").succeeded();
    assert!(fs::read(path).unwrap() == fs::read(LIBRARY).unwrap());
}

#[test]
fn a_folder_that_others_can_write_or_that_ld_preload_cannot_name_is_passed_over() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("open/rangeshim")).unwrap();
    fs::set_permissions(sandbox.path("open/rangeshim"), fs::Permissions::from_mode(0o777)).unwrap();
    for cache in ["open", "with space", "with:colon"] {
        let mut command = sandbox.rangeshim_command("lib-path");
        let done = sandbox.finish(command.env("XDG_CACHE_HOME", sandbox.path(cache)).env("HOME", sandbox.path("home")));
        assert!(PathBuf::from(done.succeeded().out).starts_with(sandbox.path("home/.cache/rangeshim")));
    }
}

#[test]
fn a_home_that_cannot_be_written_is_passed_over() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.rangeshim_command("run --select reduce -- JOB reduce");
    sandbox
        .finish(command.env_remove("XDG_CACHE_HOME").env("HOME", "/proc").env("TMPDIR", sandbox.path("tmp")))
        .succeeded();
    assert_eq!((sandbox.timeline(0).as_str(), fs::read_dir(sandbox.path("tmp")).unwrap().count()), ("[ Reduce ]", 1));
}

#[test]
fn a_chosen_folder_gets_a_library_that_anyone_can_read_and_jobs_use_it() {
    let sandbox = Sandbox::new();
    let script = "umask 077; $0 lib-path --dir shared; RANGESHIM_LIB_DIR=shared $0 run -- printenv LD_PRELOAD";
    let printed = sandbox.finish(sandbox.command("sh").args(["-c", script, RANGESHIM])).succeeded().out;
    let [path, preloaded] = printed.lines().map(Path::new).collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert!(path == preloaded && path.starts_with(sandbox.path("shared")) && !sandbox.path("cache").exists());
    let modes = [path, path.parent().unwrap()].map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
    assert!(modes == [0o555, 0o755] && fs::read(path).unwrap() == fs::read(LIBRARY).unwrap());

    fs::set_permissions(path.parent().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
    sandbox.rangeshim("lib-path --dir shared").failed_with("others can write to it");
}

#[test]
fn a_chosen_folder_that_will_not_do_is_an_error_and_nothing_is_launched() {
    let sandbox = Sandbox::new();
    for (folder, cause) in
        [("a:b", "a space or a colon"), ("/dev/null/lib", "cannot go in /dev/null/lib: Not a directory")]
    {
        let mut command = sandbox.rangeshim_command("run -- touch launched");
        sandbox.finish(command.env("RANGESHIM_LIB_DIR", folder)).failed_with(cause);
    }
    assert!(!sandbox.path("launched").exists());
}

#[test]
fn bash_completes_commands_and_flags() {
    let sandbox = Sandbox::new();
    let script = r#"source <($0 completions bash)
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _rangeshim rangeshim "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"; }
        try rangeshim p; try rangeshim ncu --sel"#;
    let done = sandbox.finish(sandbox.command("bash").args(["-c", script, RANGESHIM])).succeeded();
    assert_eq!(done.out, "policy\n--select\n");
}
