//! The shape of the source: layers that import only downwards, no import circles, small folders, and a pure analysis.

mod modules;
mod purity;

use std::collections::BTreeSet;
use std::path::Path;

use crate::modules::{entries, folder_of, imports, modules, paths_in, tree};

/// The `lib.rs` of each of these lists its top modules as layers, lowest first.
const LAYERED_CRATES: [&str; 4] = ["protocol", "analysis", "interposer", "ctl"];
const FLAT_CRATES: [&str; 2] = ["timeline", "cupti"];

#[test]
fn no_layer_uses_one_above_it() {
    for name in LAYERED_CRATES {
        let modules = modules::modules_with_tests(name);
        let declared = modules[&Vec::new()].lines().filter_map(|it| it.trim_start_matches("pub ").strip_prefix("mod "));
        let layers = Vec::from_iter(declared.map(|rest| rest.trim_end_matches(';')));
        let height = |layer: &String| layers.iter().position(|it| it == layer).unwrap();
        for (from, used) in imports(&modules).iter().filter(|(from, _)| !from.is_empty()) {
            for layer in used.iter().filter_map(|module| module.first()) {
                assert!(height(layer) <= height(&from[0]), "{name}::{} uses the higher `{layer}`", from.join("::"));
            }
        }
    }
}

/// The library's process, ranks and communicators point at each other. `interposer/src/state/mod.rs` says why.
const LINKED_STATE: [&str; 7] = ["backend", "choices", "comm", "graphs", "pending_comms", "process", "rank"];

#[test]
fn no_modules_import_each_other_in_a_circle_but_those_of_the_librarys_linked_state() {
    let mut in_circles = Vec::new();
    for name in LAYERED_CRATES.into_iter().chain(FLAT_CRATES) {
        let mut imports = imports(&modules(name));
        // A crate's root only passes its modules' names on.
        imports.remove(&Vec::new());
        for (start, used) in &imports {
            let mut reached = BTreeSet::new();
            let mut to_visit = Vec::from_iter(used);
            while let Some(module) = to_visit.pop() {
                if reached.insert(module) {
                    to_visit.extend(imports.get(module).into_iter().flatten());
                }
            }
            if reached.contains(start) {
                in_circles.push(format!("{name}::{}", start.join("::")));
            }
        }
    }
    assert_eq!(in_circles, LINKED_STATE.map(|module| format!("interposer::state::{module}")));
}

#[test]
fn one_module_of_the_library_reads_what_other_ranks_have_written() {
    let reads_a_peers_file = |path: &Vec<String>| match [&path[path.len() - 2][..], &path[path.len() - 1]] {
        ["journal", name] => name.starts_with("read") || name == "files_in",
        ["trace", "read"] | ["files", "with_extension"] | ["fs", "hard_link"] => true,
        _ => false,
    };
    let readers = modules("interposer").into_iter().filter(|(_, code)| paths_in(code).iter().any(reads_a_peers_file));
    assert_eq!(Vec::from_iter(readers.map(|(path, _)| path.join("::"))), ["files::peers"]);
}

/// How many source files lie directly in `folder`, besides the one that lists them.
fn loose_files(folder: &Path) -> usize {
    let is_a_root = |file: &Path| ["lib.rs", "main.rs", "mod.rs"].iter().any(|root| file.ends_with(root));
    entries(folder).iter().filter(|path| path.extension().is_some_and(|it| it == "rs") && !is_a_root(path)).count()
}

#[test]
fn few_files_lie_outside_a_layer_and_no_folder_of_views_is_large() {
    for name in LAYERED_CRATES {
        assert!(loose_files(&folder_of(name).join("src")) <= 4, "{name}");
    }
    for folder in tree(folder_of("ctl").join("src/views")).iter().filter(|path| path.is_dir()) {
        assert!(loose_files(folder) < 10, "{}", folder.display());
    }
}
