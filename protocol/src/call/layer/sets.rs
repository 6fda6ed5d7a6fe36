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

/// A name that is split at its number: `layers.12.mlp` into `layers.`, `.mlp` and 12. The fields are in the order that
/// puts equal layers side by side.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct NumberedName {
    before: String,
    after: String,
    number: Option<u64>,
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
    /// Splits `name` at the first number that stands alone, as the 4 of `gpt2.h.4.fc1` does, or else at its first.
    fn of(name: &str) -> NumberedName {
        let stands_alone = |(place, _): &(Range<usize>, u64)| !name[..place.start].ends_with(char::is_alphabetic);
        match numbers_in(name).find(stands_alone).or_else(|| numbers_in(name).next()) {
            Some((place, number)) => NumberedName {
                before: name[..place.start].into(),
                after: name[place.end..].into(),
                number: Some(number),
            },
            None => NumberedName { before: name.into(), after: String::new(), number: None },
        }
    }

    fn is_followed_by(&self, next: &NumberedName) -> bool {
        let is_next_number = self.number.zip(next.number).is_some_and(|(own, next)| own.checked_add(1) == Some(next));
        self.before == next.before && self.after == next.after && is_next_number
    }

    /// The text of this name, or of the run of names from this one to `last`.
    fn text_through(&self, last: &NumberedName) -> String {
        let numbers = match self.number.zip(last.number) {
            None => String::new(),
            Some((first, last)) if first == last => first.to_string(),
            Some((first, last)) => format!("{first}-{last}"),
        };
        format!("{}{numbers}{}", self.before, self.after)
    }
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
        let runs = names.chunk_by(|one, next| one.is_followed_by(next));
        runs.map(|run| one_line(&run[0].text_through(run[run.len() - 1]))).collect()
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
