//! Finds the layer of the call that the calling thread is making. The first of these that is known names it:
//!
//! 1. A label of FSDP2's, or DDP's bucket.
//! 2. The module that is running, by the thread's Python frames.
//! 3. The innermost other label, such as one of the user's.

use std::collections::HashSet;
use std::hash::Hash;

use parking_lot::Mutex;
use rangeshim_protocol::{Call, Layer};

use super::labels::{Label, LabelThread, with_labels};

/// At most this many layers of the model are remembered, and as many sets of labels, and as many kinds of call.
const MOST_KEPT: usize = 1 << 14;
/// At most this many other labels are remembered as layers. A job that labels each step with its number has new ones
/// without end, and they must not take the place of the model's, here or in a journal.
const MOST_LABELS_KEPT: usize = 1024;

/// One copy of each layer, and of each set of labels that a call was captured under. These are never freed.
#[derive(Default)]
pub struct Layers {
    of_the_model: Mutex<HashSet<&'static Layer>>,
    of_other_labels: Mutex<HashSet<&'static Layer>>,
    label_sets: Mutex<HashSet<&'static Vec<Label>>>,
    /// The calls that a running module has been seen to make.
    made_by_modules: Mutex<HashSet<&'static Call>>,
}

/// The labels that are open around what the calling thread does now, innermost first.
pub fn open_labels() -> Vec<Label> {
    let thread = LabelThread::current();
    with_labels(|labels| labels.around(thread))
}

impl Layers {
    /// Returns the layer of `call`, which has these `labels` around it. `running_module` reads the thread's frames,
    /// which is slow, so it is called only if no label of PyTorch's tells the layer.
    pub fn of(
        &self,
        call: &Call,
        labels: &[Label],
        running_module: impl FnOnce() -> Option<Layer>,
    ) -> Option<&'static Layer> {
        let of_module = || running_module().inspect(|_| _ = keep(&self.made_by_modules, MOST_KEPT, *call));
        match Layer::named_by_pytorch(texts(labels)).or_else(of_module) {
            Some(layer) => keep(&self.of_the_model, MOST_KEPT, layer),
            None => self.of_any_label(labels),
        }
    }

    /// Returns the layer of the `call` that this thread is making, if that can be told without reading its frames. It
    /// cannot if a module has made such a call before, unless PyTorch has a label for it.
    pub fn by_labels_alone(&self, call: &Call) -> Option<&'static Layer> {
        let labels = open_labels();
        match Layer::named_by_pytorch(texts(&labels)) {
            Some(layer) => keep(&self.of_the_model, MOST_KEPT, layer),
            None if labels.is_empty() || self.made_by_modules.lock().contains(call) => None,
            None => self.of_any_label(&labels),
        }
    }

    /// Returns the innermost of `labels` that says something, as a layer.
    pub fn of_any_label(&self, labels: &[Label]) -> Option<&'static Layer> {
        keep(&self.of_other_labels, MOST_LABELS_KEPT, Layer::named_by_any_label(texts(labels))?)
    }

    /// Returns a lasting copy of `labels`, for a call that is captured into a graph.
    pub fn keep_labels(&self, labels: Vec<Label>) -> &'static [Label] {
        keep(&self.label_sets, MOST_KEPT, labels).map_or(&[], Vec::as_slice)
    }
}

fn texts(labels: &[Label]) -> impl Iterator<Item = &str> {
    labels.iter().map(|label| &**label)
}

/// Returns the copy of `value` that is among the `kept` ones. A new value is added if they are fewer than `most`.
fn keep<T: Eq + Hash>(kept: &Mutex<HashSet<&'static T>>, most: usize, value: T) -> Option<&'static T> {
    let mut kept = kept.lock();
    if let Some(known) = kept.get(&value) {
        return Some(known);
    }
    let new: &'static T = (kept.len() < most).then(|| Box::leak(Box::new(value)))?;
    kept.insert(new);
    Some(new)
}
