//! The analysis crate does no I/O and makes no sentences.

use std::fs;

use crate::modules::{folder_of, modules, paths_in};

/// The crates that it may depend on. None of these does I/O unless it is handed a file.
const DEPENDENCIES: [&str; 6] =
    ["petgraph", "rangeshim-protocol", "rangeshim-timeline", "rustc-hash", "serde", "serde_json"];
/// The modules of the standard library that it may use.
const PURE_MODULES: [&str; 10] =
    ["array", "borrow", "cmp", "collections", "hash", "iter", "mem", "ops", "ptr", "slice"];
/// The types that it may use from other modules of the standard library.
const PURE_TYPES: [&str; 3] = ["Arc", "Duration", "PathBuf"];
/// What does I/O or reads a clock among the functions of a `PathBuf` and of the protocol crate.
const IMPURE_FUNCTIONS: &str = r"(::|\.)(read|read_[a-z]+|exists|metadata|is_file|is_dir|canonicalize|now|files_in|this|uptime)\(|\b(files|policy_file|toolkit|vars)::|\bMachine\b|\bLife::of\b";
/// What formats or prints.
const WORDING: &str = r#"\b(format|format_args|write|writeln|e?print|e?println|dbg)!|\.to_string\(|\bDisplay\b"#;

/// What `code` does that the analysis must not.
fn offences(code: &str) -> Vec<String> {
    let mut found = Vec::new();
    for path in paths_in(code).into_iter().filter(|path| path[0] == "std") {
        let is_a_pure_type = path.get(2).is_some_and(|name| PURE_TYPES.contains(&name.as_str()));
        if !PURE_MODULES.contains(&path[1].as_str()) && !is_a_pure_type {
            found.push(path.join("::"));
        }
    }
    for pattern in [IMPURE_FUNCTIONS, WORDING] {
        let pattern = regex::Regex::new(&format!("(?-u){pattern}")).unwrap();
        found.extend(pattern.find_iter(code).map(|it| it.as_str().to_owned()));
    }
    let strings = code.split('"').skip(1).step_by(2);
    found.extend(strings.filter(|string| string.contains(' ')).map(String::from));
    found
}

#[test]
fn the_analysis_does_no_io_and_makes_no_sentences() {
    let modules = modules("analysis");
    assert!(modules.len() > 40);
    for (path, code) in modules {
        assert_eq!(offences(&code), [""; 0], "in {}", path.join("::"));
    }
}

#[test]
fn the_analysis_depends_on_nothing_that_could_do_io_for_it() {
    let manifest = fs::read_to_string(folder_of("analysis").join("Cargo.toml")).unwrap();
    let listed =
        manifest.lines().skip_while(|line| *line != "[dependencies]").skip(1).take_while(|line| !line.is_empty());
    assert_eq!(Vec::from_iter(listed.map(|line| line.split([' ', '.']).next().unwrap())), DEPENDENCIES);
}

#[test]
fn each_kind_of_offence_is_seen() {
    let offending = [
        "use std::{cmp, fs};",
        "std::time::Instant::from(x)",
        "std::env::var(NAME)",
        "rank.file.exists()",
        "journal::read_with(&rank.file, Calls::None)",
        "journal::now()",
        "Life::of(journal, here)",
        r#"format!("{rank}")"#,
        "call.to_string()",
        "impl Display for Verdict",
        r#"String::from("the job ended")"#,
    ];
    for code in offending {
        assert_eq!(offences(code).len(), 1, "{code}");
    }
    assert_eq!(offences(r#"use std::time::Duration; ["dram__bytes.sum", "ns"]; std::mem::take(x)"#), [""; 0]);
}
