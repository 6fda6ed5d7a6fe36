//! The globs of a selector's `layer=` term.

use std::fmt;

use wildmatch::WildMatch;

use super::naming::{Layer, without_wrappers};
use super::sets::numbers_in;

/// A glob on a call's layer, or on a label that is open around the call. Case is ignored, and `0-31` stands for any
/// number from 0 to 31.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerGlob(String);

impl LayerGlob {
    pub fn new(glob: String) -> LayerGlob {
        LayerGlob(glob)
    }

    /// Whether the glob matches the whole of `label`.
    pub fn matches_label(&self, label: &str) -> bool {
        matches_one_of(&self.0, label, &[label])
    }

    /// Whether the glob matches `layer`, or a module that holds it. Leading parts of the name may be left out. So
    /// `layers.1` and `*.mlp` both match `model.layers.1.mlp.up_proj`, and `layers.1` does not match `layers.12`.
    pub fn matches_layer(&self, layer: &Layer) -> bool {
        // The user may have copied the name from PyTorch, which shows its wrappers in it.
        let Some(glob) = without_wrappers(&self.0) else { return false };
        layer.names().any(|name| {
            let dots = || name.match_indices('.').map(|(at, _)| at);
            let starts = dots().map(|at| at + 1).chain([0]);
            let ends_after = |start: usize| dots().chain([name.len()]).filter(move |end| *end > start);
            let stretches = starts.flat_map(|start| ends_after(start).map(move |end| &name[start..end]));
            matches_one_of(&glob, name, &Vec::from_iter(stretches))
        })
    }
}

/// Whether `glob` matches the whole of one of `stretches`, which are parts of `name`.
fn matches_one_of(glob: &str, name: &str, stretches: &[&str]) -> bool {
    let matches = |glob: &str| {
        let glob = WildMatch::new_case_insensitive(glob);
        stretches.iter().any(|stretch| glob.matches(stretch))
    };
    // For a range such as `0-31`, each number of the name that lies in the range is tried in its place.
    let numbers = Vec::from_iter(numbers_in(glob));
    let mut ranges =
        numbers.iter().zip(numbers.iter().skip(1)).filter(|(low, high)| &glob[low.0.end..high.0.start] == "-");
    matches(glob)
        || ranges.any(|((start, low), (end, high))| {
            let mut within = numbers_in(name).filter(|(_, number)| (low..=high).contains(&number));
            within.any(|(_, number)| matches(&format!("{}{number}{}", &glob[..start.start], &glob[end.end..])))
        })
}

impl fmt::Display for LayerGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_matches_whole_parts_of_a_layers_name() {
        let layer = Layer::of_module("model.layers.12.mlp.experts.3").unwrap();
        let matches = |glob: &str| LayerGlob::new(glob.into()).matches_layer(&layer);
        for glob in ["layers.12", "model.layers.12", "*.mlp", "MLP", "layers.*.mlp", "layers.8-15", "_orig_mod.model"] {
            assert!(matches(glob), "{glob}");
        }
        for glob in ["layers.1", "ayers.12", "layers.0-11", "layers.13-20", "layers.12.attention", "model.mlp"] {
            assert!(!matches(glob), "{glob}");
        }
    }

    #[test]
    fn a_label_must_match_whole() {
        let matches = |glob: &str, label: &str| LayerGlob::new(glob.into()).matches_label(label);
        assert!(!matches("layers.1", "FSDP::pre_backward (layers.1)"));
        assert!(matches("*pre_backward*", "FSDP::pre_backward (layers.1)"));
        assert!(matches("forward 0-3", "Forward 2") && !matches("forward 0-3", "Forward 20"));
        assert!(matches("tokens 0-3", "tokens 0-3"));
    }
}
