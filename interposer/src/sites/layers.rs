//! Finds the layer of the call that the calling thread is making. The first of these that is known names it:
//!
//! 1. A label of FSDP2's, or DDP's bucket.
//! 2. The module that is running, by the thread's Python frames.
//! 3. The innermost other label, such as one of the user's.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::Layer;

use super::labels::{Label, LabelThread, with_labels};

/// At most this many different layers are remembered, and as many sets of labels. A job that labels each step with its
/// number has new ones without end, and its model's own come first.
const MOST_KEPT: usize = 4096;

/// One copy of each layer, and of each set of labels that a call was captured under. These are never freed.
#[derive(Default)]
pub struct Layers {
    layers: Mutex<HashSet<&'static Layer>>,
    label_sets: Mutex<HashSet<&'static Vec<Label>>>,
    has_seen_a_module: AtomicBool,
}

/// The labels that are open around what the calling thread does now, innermost first.
pub fn open_labels() -> Vec<Label> {
    let thread = LabelThread::current();
    with_labels(|labels| labels.around(thread))
}

impl Layers {
    /// Returns the layer of a call with these `labels` around it. `running_module` reads the thread's frames, which is slow,
    /// so it is called only if no label of PyTorch's tells the layer.
    pub fn of(&self, labels: &[Label], running_module: impl FnOnce() -> Option<Layer>) -> Option<&'static Layer> {
        let texts = || labels.iter().map(|label| &**label);
        let of_module = || running_module().inspect(|_| self.has_seen_a_module.store(true, Relaxed));
        let layer = Layer::named_by_pytorch(texts()).or_else(of_module).or_else(|| Layer::named_by_any_label(texts()));
        keep(&self.layers, layer?)
    }

    /// Returns the layer of the calling thread's call, if that can be told without reading its frames. In a job whose
    /// modules name some layers, only PyTorch's labels can tell it.
    pub fn by_labels_alone(&self) -> Option<&'static Layer> {
        let labels = open_labels();
        if self.has_seen_a_module.load(Relaxed) {
            keep(&self.layers, Layer::named_by_pytorch(labels.iter().map(|label| &**label))?)
        } else {
            self.of(&labels, || None)
        }
    }

    /// Returns a lasting copy of `labels`, for a call that is captured into a graph.
    pub fn keep_labels(&self, labels: Vec<Label>) -> &'static [Label] {
        keep(&self.label_sets, labels).map_or(&[], Vec::as_slice)
    }
}

/// Returns the copy of `value` that is among the `kept` ones. A new value is added if there is room.
fn keep<T: Eq + Hash>(kept: &Mutex<HashSet<&'static T>>, value: T) -> Option<&'static T> {
    let mut kept = kept.lock();
    if let Some(known) = kept.get(&value) {
        return Some(known);
    }
    let new: &'static T = (kept.len() < MOST_KEPT).then(|| Box::leak(Box::new(value)))?;
    kept.insert(new);
    Some(new)
}
