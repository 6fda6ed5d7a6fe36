//! Sets of layers' names, in the order and the short form in which people read them.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use serde::{Serialize, Serializer};

use super::naming::Layer;
use crate::call::site::one_line;

/// The names of some layers. It prints with runs of equal layers joined, as in `layers.0-31.mlp, output`, and is a list
/// of single names in JSON.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayerNames(BTreeSet<NumberedName>);

/// A name that is split at its numbers: `layers.12.fc1` into the words `layers.`, `.fc` and nothing, and the numbers 12
/// and 1. Names with equal words sort side by side, by their numbers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct NumberedName {
    words: Vec<String>,
    numbers: Vec<u64>,
}

/// Returns where each run of digits lies in `name`, and its value. A run with a leading zero is left out, since its
/// value would not print as it is written.
pub(super) fn numbers_in(name: &str) -> impl Iterator<Item = (Range<usize>, u64)> {
    let runs = name.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
    let places = runs.scan(0, |end, run| {
        *end += run.len();
        Some(*end - run.len()..*end)
    });
    places.filter_map(|place| {
        let number: u64 = name.get(place.clone())?.parse().ok()?;
        (number.to_string() == name[place.clone()]).then_some((place, number))
    })
}

impl NumberedName {
    fn of(name: &str) -> NumberedName {
        let mut split = NumberedName { words: Vec::new(), numbers: Vec::new() };
        let mut word_start = 0;
        for (place, number) in numbers_in(name) {
            split.words.push(name[word_start..place.start].into());
            split.numbers.push(number);
            word_start = place.end;
        }
        split.words.push(name[word_start..].into());
        split
    }

    /// The text of this name, or of the run of names from this one to `last`, which has the same words.
    fn text_through(&self, last: &NumberedName) -> String {
        let numbers = self.numbers.iter().zip(&last.numbers);
        let numbers =
            numbers.map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") });
        self.words.iter().zip(numbers.chain([String::new()])).map(|(word, number)| word.clone() + &number).collect()
    }

    /// The name's numbers, without the one at `place`.
    fn numbers_but(&self, place: usize) -> Vec<u64> {
        self.numbers.iter().enumerate().filter(|(at, _)| *at != place).map(|(_, number)| *number).collect()
    }
}

/// Joins `names`, which have equal words, into runs along one of their numbers. That is the number with the most values
/// among those that stand alone, as the 4 of `h.4.fc1` does and the 1 does not.
fn runs_of(names: &[&NumberedName]) -> Vec<String> {
    let values = |place: usize| BTreeSet::from_iter(names.iter().map(|name| name.numbers[place])).len();
    let stands_alone = |place: usize| !names[0].words[place].ends_with(char::is_alphabetic);
    let places = (0..names[0].numbers.len()).rev();
    let Some(place) = places.max_by_key(|place| (values(*place) > 1 && stands_alone(*place), values(*place))) else {
        return vec![names[0].text_through(names[0])];
    };
    let mut names = names.to_vec();
    names.sort_by_key(|name| name.numbers_but(place));
    let follow = |one: &&NumberedName, next: &&NumberedName| {
        one.numbers_but(place) == next.numbers_but(place)
            && one.numbers[place].checked_add(1) == Some(next.numbers[place])
    };
    names.chunk_by(follow).map(|run| run[0].text_through(run[run.len() - 1])).collect()
}

impl LayerNames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn merge(&mut self, mut other: LayerNames) {
        self.0.append(&mut other.0);
    }

    /// Each name by itself.
    pub fn each(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|name| name.text_through(name))
    }

    /// One text for each run of equal layers, such as `layers.0-31`. Each is one line, and `layer=` selects by it.
    pub fn runs(&self) -> Vec<String> {
        let names = Vec::from_iter(&self.0);
        names.chunk_by(|one, next| one.words == next.words).flat_map(runs_of).map(|run| one_line(&run)).collect()
    }
}

impl<'a> FromIterator<&'a Layer> for LayerNames {
    fn from_iter<I: IntoIterator<Item = &'a Layer>>(layers: I) -> LayerNames {
        LayerNames(layers.into_iter().flat_map(Layer::names).map(NumberedName::of).collect())
    }
}

impl fmt::Display for LayerNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.runs().join(", "))
    }
}

impl Serialize for LayerNames {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.each())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::LayerGlob;
    use super::*;

    fn names<S: AsRef<str>>(all: impl IntoIterator<Item = S>) -> LayerNames {
        Vec::from_iter(all.into_iter().map(|name| Layer { names: vec![name.as_ref().into()] })).iter().collect()
    }

    #[test]
    fn equal_layers_are_one_run() {
        let blocks = (0..32).rev().map(|number| format!("layers.{number}"));
        assert_eq!(names(blocks.chain(["root".into()])).to_string(), "layers.0-31, root");
        let parts = ["gpt2.h.0.fc1", "gpt2.h.0.fc2", "gpt2.h.1.fc1", "gpt2.h.1.fc2", "gpt2.h.3.fc1"];
        assert_eq!(names(parts).to_string(), "gpt2.h.0-1.fc1, gpt2.h.3.fc1, gpt2.h.0-1.fc2");
        assert_eq!(names(["Forward 1", "Forward 0", "block2", "block1"]).to_string(), "Forward 0-1, block1-2");
        let steps = (8..12).map(|step| format!("epoch 0 step {step}"));
        assert_eq!(names(steps).to_string(), "epoch 0 step 8-11");
        assert_eq!(names(["step 007", "step 008", "é\n5"]).to_string(), "step 007, step 008, é?5");
    }

    #[test]
    fn json_has_each_name_in_the_order_of_the_numbers() {
        assert_eq!(serde_json::to_string(&names(["l.10", "l.9"])).unwrap(), r#"["l.9","l.10"]"#);
    }

    proptest! {
        #[test]
        fn no_name_is_lost_or_changed(all in prop::collection::btree_set("[aé+.0-2-]{1,5}", 0..20)) {
            prop_assert_eq!(BTreeSet::from_iter(names(&all).each()), all);
        }

        #[test]
        fn a_run_as_it_is_printed_selects_just_its_layers(numbers in prop::collection::btree_set(0..24u64, 1..20)) {
            let name = |number: &u64| format!("model.layers.{number}.mlp");
            let globs = Vec::from_iter(names(numbers.iter().map(name)).runs().into_iter().map(LayerGlob::new));
            for number in 0..120 {
                let layer = Layer::of_module(&name(&number)).unwrap();
                prop_assert_eq!(globs.iter().any(|glob| glob.matches_layer(&layer)), numbers.contains(&number));
            }
        }
    }
}
