//! The top modules of the protocol, the library and the command are layers. Each `lib.rs` lists them, lowest first, and none may
//! use one that comes later.

use std::fs;
use std::path::{Path, PathBuf};

const CRATES: [&str; 3] = ["protocol", "interposer", "ctl"];

fn source_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src")
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match path.is_dir() {
        true => entries(&path).into_iter().flat_map(rust_files).collect(),
        false => Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then_some(path)),
    }
}

/// The top modules that `code` names, in a module that lies `depth` below the crate's root.
fn top_modules_used(code: &str, depth: usize) -> Vec<String> {
    let code: String = code.lines().map(|line| line.split("//").next().unwrap()).collect();
    let mut used = Vec::new();
    for root in ["crate::".to_owned(), "super::".repeat(depth)] {
        for path in code.split(&root).skip(1) {
            let (mut braces, mut is_first_segment) = (0, true);
            for token in path.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
                let word = token.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
                if is_first_segment && !word.is_empty() {
                    used.push(word.to_owned());
                    is_first_segment = false;
                }
                braces += i32::from(token.ends_with('{')) - i32::from(token.ends_with('}'));
                is_first_segment |= braces == 1 && token.ends_with(',');
                if braces == 0 {
                    break;
                }
            }
        }
    }
    used
}

#[test]
fn no_layer_uses_one_above_it() {
    for source in CRATES.map(source_folder) {
        let root = fs::read_to_string(source.join("lib.rs")).unwrap();
        let declared = root.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod "));
        let layers: Vec<_> = declared.map(|rest| rest.trim_end_matches(';')).collect();
        for file in rust_files(source.clone()) {
            let module = file.strip_prefix(&source).unwrap().with_extension("");
            let parts: Vec<_> =
                module.iter().map(|part| part.to_str().unwrap()).filter(|part| *part != "mod").collect();
            if ["lib", "main"].contains(&parts[0]) {
                continue;
            }
            let above = &layers[layers.iter().position(|layer| *layer == parts[0]).unwrap() + 1..];
            for used in top_modules_used(&fs::read_to_string(&file).unwrap(), parts.len()) {
                assert!(!above.contains(&used.as_str()), "{} uses `{used}`, which is a higher layer", file.display());
            }
        }
    }
}

#[test]
fn few_files_lie_outside_a_folder() {
    for source in CRATES.map(source_folder) {
        let is_root = |file: &PathBuf| file.ends_with("lib.rs") || file.ends_with("main.rs");
        let loose: Vec<_> = entries(&source).into_iter().filter(|path| path.is_file() && !is_root(path)).collect();
        assert!(loose.len() <= 4, "{loose:?}");
    }
}

#[test]
fn every_way_to_name_a_top_module_is_seen() {
    let code = "use crate::a::{x, y};\nuse crate::{b::{x, y}, c}; // crate::no\n$crate::d::f(1, 2); super::super::e::g(); super::no;";
    assert_eq!(top_modules_used(code, 2), ["a", "b", "c", "d", "e"]);
}
