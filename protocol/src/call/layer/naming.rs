//! Makes a call's layer from the job's own words.
//!
//! Most layers come from *labels*, which are the ranges that a job opens with PyTorch's `record_function` or with NVTX.
//! This is how PyTorch's FSDP2 prefetches the parameters of layer 0 while it is about to work on layer 1:
//!
//! ```text
//! labels, outermost first
//! my training step                          the user's own
//! FSDP::pre_backward (layers.1)
//! FSDP::backward_prefetch for layers.0
//! FSDP::all_gather (layers.0)               the innermost of FSDP's labels names the layer: layers.0
//! ```

use serde::{Deserialize, Serialize};

use crate::call::site::one_line;

/// The layer of one call. It has several names if FSDP2 shards several modules as one, as in `norm, output`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Layer {
    #[serde(rename = "layers")]
    pub(super) names: Vec<String>,
}

/// The layer of the parameters that FSDP2 keeps in the outermost module, which has no name of its own.
const ROOT: &str = "root";
const FSDP_PREFIX: &str = "FSDP::";
/// DDP has no label for a bucket of gradients, so the library opens one that begins with this.
const BUCKET_PREFIX: &str = "DDP::";

/// PyTorch puts these parts into a module's name when it compiles, checkpoints or shards the module.
const WRAPPER_PARTS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];

/// Labels that begin with one of these are PyTorch's own, and are no layer as they stand.
const UNTELLING_PREFIXES: [&str; 9] = [
    FSDP_PREFIX,
    BUCKET_PREFIX,
    "DistributedDataParallel.",
    "FullyShardedDataParallel.",
    "Optimizer.",
    "ProfilerStep#",
    "Torch-Compiled Region",
    "## Call CompiledFxGraph",
    "enumerate(DataLoader)",
];
/// Under `torch.autograd.profiler.emit_nvtx`, every operator gets a label that holds this.
const OPERATOR_MARK: &str = ", op_id = ";

impl Layer {
    /// The layer of the module with this dotted `name`, or `None` if that is the outermost module.
    pub fn of_module(name: &str) -> Option<Layer> {
        without_wrappers(name).map(|name| Layer { names: vec![name] })
    }

    /// The layer that FSDP2 or DDP names in one of `labels`, which has the innermost label first.
    pub fn named_by_pytorch<'a>(mut labels: impl Iterator<Item = &'a str>) -> Option<Layer> {
        labels.find_map(|label| match label.strip_prefix(BUCKET_PREFIX) {
            Some(bucket) => Layer::of_module(bucket),
            None => Layer::of_fsdp_label(label),
        })
    }

    /// The layer of a call for which neither PyTorch nor a running module gives one: the innermost of `labels` that
    /// says something, such as a pipeline's `Forward 3` or a label of the user's.
    pub fn named_by_any_label<'a>(mut labels: impl Iterator<Item = &'a str>) -> Option<Layer> {
        let says_something = |label: &&str| {
            let is_pytorchs = UNTELLING_PREFIXES.iter().any(|prefix| label.starts_with(prefix));
            !is_pytorchs && !label.contains(OPERATOR_MARK) && !label.trim().is_empty()
        };
        labels.find(says_something).map(|label| Layer { names: vec![label.into()] })
    }

    /// The label that stands for the reduction of DDP's bucket with this `index`.
    pub fn label_of_bucket(index: usize) -> String {
        format!("{BUCKET_PREFIX}bucket.{index}")
    }

    /// Reads a label such as `FSDP::all_gather (norm, output) [pg=8]`.
    fn of_fsdp_label(label: &str) -> Option<Layer> {
        let action = label.strip_prefix(FSDP_PREFIX).filter(|_| !label.contains(OPERATOR_MARK))?;
        let in_brackets = || Some(action.split_once(" (")?.1.rsplit_once(')')?.0);
        let modules = in_brackets().or_else(|| Some(action.split_once(" for ")?.1)).unwrap_or("");
        let names = modules.split(", ").map(|module| without_wrappers(module).unwrap_or_else(|| ROOT.into()));
        Some(Layer { names: names.collect() })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }
}

/// A layer prints as one line, whatever characters the job has put into its names.
impl std::fmt::Display for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&one_line(&self.names.join(", ")))
    }
}

/// Returns the dotted name of a module without the parts that PyTorch's wrappers add, or `None` if nothing is left.
pub(super) fn without_wrappers(module: &str) -> Option<String> {
    let parts = Vec::from_iter(module.split('.').filter(|part| !WRAPPER_PARTS.contains(part)));
    Some(parts.join(".")).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_pytorch(innermost_first: &[&str]) -> Option<String> {
        Layer::named_by_pytorch(innermost_first.iter().copied()).map(|layer| layer.to_string())
    }

    #[test]
    fn a_prefetch_is_of_the_layer_that_it_gathers() {
        let labels =
            ["FSDP::all_gather (layers.0)", "FSDP::backward_prefetch for layers.0", "FSDP::pre_backward (layers.1)"];
        assert_eq!(by_pytorch(&labels).unwrap(), "layers.0");
        assert_eq!(by_pytorch(&labels[1..]).unwrap(), "layers.0");
    }

    #[test]
    fn each_form_of_pytorchs_labels_is_read() {
        for (label, layer) in [
            ("FSDP::all_gather", "root"),
            ("FSDP::all_gather [pg=8]", "root"),
            ("FSDP::all_gather (_orig_mod)", "root"),
            ("FSDP::post_backward_reduce (norm, output) [pg=8]", "norm, output"),
            ("FSDP::all_gather (_orig_mod.layers.3._checkpoint_wrapped_module.moe)", "layers.3.moe"),
            (&Layer::label_of_bucket(7), "bucket.7"),
        ] {
            assert_eq!(by_pytorch(&["my hook", label, "my step"]).unwrap(), layer);
        }
        assert_eq!(by_pytorch(&["Forward 3", "my step"]), None);
    }

    #[test]
    fn any_other_label_is_taken_whole_unless_it_is_pytorchs_bookkeeping() {
        let labels = ["nccl:all_reduce, op_id = 9", " ", "Optimizer.step#SGD.step", "a, b", "my step"];
        let layer = Layer::named_by_any_label(labels.into_iter()).unwrap();
        assert_eq!(Vec::from_iter(layer.names()), ["a, b"]);
        assert_eq!(Layer::named_by_any_label(labels[..3].iter().copied()), None);
    }
}
