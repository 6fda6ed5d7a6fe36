//! The globs of a selector's `layer=` term.

use std::fmt;
use std::ops::Range;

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
        matches_with_ranges(&self.0, label)
    }

    /// Whether the glob matches `layer`, or a module that holds it. Leading parts of the name may be left out. So
    /// `layers.1` and `*.mlp` both match `model.layers.1.mlp.up_proj`, and `layers.1` does not match `layers.12`.
    pub fn matches_layer(&self, layer: &Layer) -> bool {
        // The user may have copied the name from PyTorch, which shows its wrappers in it.
        let Some(glob) = without_wrappers(&self.0) else { return false };
        layer.names().any(|name| {
            let dots = || name.match_indices('.').map(|(at, _)| at);
            // A number by itself stands for the name's first, so that `1` does not match `layers.3.experts.1`.
            let first_number = numbers_in(name).next().map(|(place, _)| place.start);
            let may_start =
                |at: &usize| !name[*at..].starts_with(|c: char| c.is_ascii_digit()) || first_number == Some(*at);
            let starts = dots().map(|at| at + 1).filter(may_start).chain([0]);
            let ends_after = |start: usize| dots().chain([name.len()]).filter(move |end| *end > start);
            let mut stretches = starts.flat_map(|start| ends_after(start).map(move |end| &name[start..end]));
            stretches.any(|stretch| matches_with_ranges(&glob, stretch))
        })
    }
}

/// Whether `glob` matches the whole of `text`.
///
/// A range and a number of the text that lies in it are replaced by the same mark, which nothing else in either has:
///
/// ```text
/// glob   layers.0-3*            layers.①*
/// text   layers.27.experts.2    layers.27.experts.①      no match
/// ```
fn matches_with_ranges(glob: &str, text: &str) -> bool {
    /// The marks are control characters, which a glob cannot have. A glob with more ranges than this matches nothing.
    const MARKS: [char; 3] = ['\x01', '\x02', '\x03'];
    if WildMatch::new_case_insensitive(glob).matches(text) {
        return true;
    }
    let numbers = Vec::from_iter(numbers_in(glob));
    let range = numbers.windows(2).find(|pair| &glob[pair[0].0.end..pair[1].0.start] == "-");
    let (Some([(start, low), (end, high)]), Some(mark)) = (range, MARKS.iter().find(|mark| !glob.contains(**mark)))
    else {
        return false;
    };
    let marked = |text: &str, place: Range<usize>| format!("{}{mark}{}", &text[..place.start], &text[place.end..]);
    let glob = marked(glob, start.start..end.end);
    let mut within = numbers_in(text).filter(|(_, number)| (low..=high).contains(&number));
    within.any(|(place, _)| matches_with_ranges(&glob, &marked(text, place)))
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
        for glob in [
            "layers.12",
            "model.layers.12",
            "*.mlp",
            "MLP",
            "layers.*.mlp",
            "layers.8-15",
            "_orig_mod.model",
            "12",
            "layers.9-12.mlp.experts.0-3",
        ] {
            assert!(matches(glob), "{glob}");
        }
        for glob in [
            "layers.1",
            "ayers.12",
            "layers.0-11",
            "layers.13-20",
            "layers.12.attention",
            "model.mlp",
            "3",
            "layers.0-3*",
            "layers.1-3.*.9-12",
        ] {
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
