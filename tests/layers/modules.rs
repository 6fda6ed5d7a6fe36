//! Reads a crate's source as modules, and finds the modules that each of them imports.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The path of a module within its crate. That of the crate's root is empty.
pub type ModulePath = Vec<String>;

pub fn folder_of(crate_name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(crate_name)
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// `path` itself and everything below it.
pub fn tree(path: PathBuf) -> Vec<PathBuf> {
    let below = if path.is_dir() { entries(&path) } else { Vec::new() };
    [path].into_iter().chain(below.into_iter().flat_map(tree)).collect()
}

/// The code of each module of a library crate, without its comments and its tests.
pub fn modules(crate_name: &str) -> BTreeMap<ModulePath, String> {
    let modules = modules_with_tests(crate_name).into_iter();
    let outside_tests = modules.filter(|(path, _)| !path.iter().any(|part| part == "tests"));
    outside_tests.map(|(path, code)| (path, without_tests(code))).collect()
}

/// The code of each module of a library crate, without its comments.
pub fn modules_with_tests(crate_name: &str) -> BTreeMap<ModulePath, String> {
    let source = folder_of(crate_name).join("src");
    let mut modules = BTreeMap::new();
    for file in tree(source.clone()).iter().filter(|file| file.extension().is_some_and(|it| it == "rs")) {
        let relative = file.strip_prefix(&source).unwrap().with_extension("");
        let parts = relative.iter().map(|part| part.to_str().unwrap().to_owned());
        let path = Vec::from_iter(parts.filter(|part| part != "mod" && part != "lib"));
        if !path.iter().any(|part| part == "main") {
            modules.insert(path, without_comments(&fs::read_to_string(file).unwrap()));
        }
    }
    modules
}

fn without_tests(mut code: String) -> String {
    code.truncate(code.find("mod tests {").unwrap_or(code.len()));
    code
}

fn without_comments(code: &str) -> String {
    code.lines().flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect()
}

/// Every path of several segments in `code`. One with braces, as in a `use`, gives a path for each leaf.
pub fn paths_in(code: &str) -> Vec<Vec<String>> {
    let tokens = regex::Regex::new(r"[A-Za-z0-9_]+|::|[!-~]").unwrap();
    let mut paths = Vec::new();
    let mut path = Vec::<String>::new();
    // For each brace that is open within a path, the segments before it.
    let mut prefixes = Vec::<Vec<String>>::new();
    let mut expects_a_segment = false;
    for token in tokens.find_iter(code).map(|found| found.as_str()) {
        let is_a_word = token.starts_with(|first: char| first.is_alphanumeric() || first == '_');
        match token {
            "::" => {}
            "{" if expects_a_segment => prefixes.push(path.clone()),
            _ if is_a_word && expects_a_segment => path.push(token.into()),
            _ => {
                paths.push(std::mem::take(&mut path));
                match token {
                    "," => path = prefixes.last().cloned().unwrap_or_default(),
                    "}" => _ = prefixes.pop(),
                    _ if is_a_word => path.push(token.into()),
                    _ => {}
                }
            }
        }
        expects_a_segment = token == "::" || (!prefixes.is_empty() && ["{", ","].contains(&token));
    }
    paths.into_iter().chain([path]).filter(|path| path.len() > 1).collect()
}

/// For each of `modules`, the others that it names.
pub fn imports(modules: &BTreeMap<ModulePath, String>) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let resolve = |from: &ModulePath, segments: Vec<String>| {
        let mut at = from.clone();
        for segment in segments {
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if modules.contains_key(&[&at[..], std::slice::from_ref(&segment)].concat()) => at.push(segment),
                _ => break,
            }
        }
        at
    };
    let named_in = |from: &ModulePath, code: &str| {
        paths_in(code).into_iter().map(|path| resolve(from, path)).filter(|named| named != from).collect()
    };
    modules.iter().map(|(from, code)| (from.clone(), named_in(from, code))).collect()
}

#[test]
fn every_way_to_name_a_module_is_seen() {
    let code = "use crate::a::{x, y}; use crate::{b::{x, inner::y}, c}; // crate::no
                $crate::d::f(1, 2); super::super::e::g(); use super::sibling; other::no::h(); child::i();";
    let names = ["a", "b", "b/inner", "c", "d", "e", "no", "top", "top/here/child", "top/sibling"];
    let path = |name: &str| Vec::from_iter(name.split('/').map(String::from));
    let mut modules = BTreeMap::from(names.map(|name| (path(name), String::new())));
    modules.insert(path("top/here"), without_tests(without_comments(code)));
    let named = Vec::from_iter(imports(&modules)[&path("top/here")].iter().map(|module| module.join("/")));
    assert_eq!(named, ["a", "b", "b/inner", "c", "d", "e", "top/here/child", "top/sibling"]);
}
