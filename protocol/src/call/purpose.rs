//! Tells from a process group's name which kind of parallelism it serves.
//!
//! ```text
//! name                                  from                          purpose
//! mesh_tp, mesh_dp_shard, mesh_fsdp     PyTorch's device meshes       tp, dp, dp
//! PIPELINE_MODEL_PARALLEL_GROUP         Megatron-Core                 pp
//! tp:device                             vLLM and SGLang               tp
//! TENSOR_AND_DATA_PARALLEL_GROUP        Megatron-Core                 none, since it serves two
//! ```

/// The words by which names tell of one kind of parallelism.
struct Dimension {
    purpose: &'static str,
    /// These count in any name.
    abbreviations: &'static [&'static str],
    /// These count only in a name that also says `parallel` or `mesh`, since they have other meanings too.
    words: &'static [&'static str],
}

const DIMENSIONS: [Dimension; 5] = [
    Dimension { purpose: "tp", abbreviations: &["tp", "etp"], words: &["tensor"] },
    Dimension {
        purpose: "dp",
        abbreviations: &["dp", "edp", "ddp", "fsdp", "efsdp", "hsdp"],
        words: &["data", "replicate", "shard", "batch", "loss"],
    },
    Dimension { purpose: "pp", abbreviations: &["pp"], words: &["pipeline"] },
    Dimension { purpose: "cp", abbreviations: &["cp"], words: &["context"] },
    Dimension { purpose: "ep", abbreviations: &["ep"], words: &["expert"] },
];

/// Returns `tp`, `dp`, `pp`, `cp` or `ep` if the process group's `name` says that it serves just that.
pub fn purpose_of_group(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase();
    let words = Vec::from_iter(name.split(|c: char| !c.is_alphanumeric()));
    let has_one_of = |wanted: &[&str]| wanted.iter().any(|word| words.contains(word));
    let is_named =
        |it: &&Dimension| has_one_of(it.abbreviations) || (has_one_of(it.words) && has_one_of(&["parallel", "mesh"]));
    let mut purposes = Vec::from_iter(DIMENSIONS.iter().filter(is_named).map(|dimension| dimension.purpose));
    // The experts have groups of their own for each purpose, such as `EXPERT_DATA_PARALLEL_GROUP`.
    if purposes.len() > 1 && has_one_of(&["expert"]) {
        purposes.retain(|purpose| *purpose != "ep");
    }
    match purposes[..] {
        _ if has_one_of(&["and"]) => None,
        // Gradients are reduced over the ranks of context parallelism too, as in `mesh_dp_shard_cp`.
        [purpose] | [purpose @ "dp", "cp"] => Some(purpose),
        _ => None,
    }
}

/// Returns a process group's `name` with its purpose in front, as in `tp (mesh_tp)`.
pub fn group_with_purpose(name: &str) -> String {
    match purpose_of_group(name) {
        Some(purpose) if purpose != name => format!("{purpose} ({name})"),
        _ => name.into(),
    }
}

/// Returns each text by which `group=` knows the process group `name`: the name itself, the dimension of its mesh, its
/// purpose, and both as reports show them. Newer versions of PyTorch end a name with the group's number, as in
/// `mesh_fsdp:3`.
pub(crate) fn spellings_of_group(name: &str) -> impl Iterator<Item = String> {
    let description = name.split(':').next().unwrap_or(name);
    let parts = [name, description].into_iter().chain(description.strip_prefix("mesh_")).chain(purpose_of_group(name));
    parts.map(String::from).chain([group_with_purpose(name)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_frameworks_names_have_their_purpose() {
        for (purpose, names) in [
            (Some("tp"), "mesh_tp mesh_tp:7 tp:device TENSOR_MODEL_PARALLEL_GROUP EXPERT_TENSOR_PARALLEL_GROUP"),
            (
                Some("dp"),
                "mesh_fsdp mesh_dp_shard_cp mesh_batch DATA_PARALLEL_GROUP_WITH_CP EXPERT_DATA_PARALLEL_GROUP",
            ),
            (Some("pp"), "mesh_pp PIPELINE_MODEL_PARALLEL_GROUP"),
            (Some("cp"), "mesh_cp CONTEXT_PARALLEL_GROUP"),
            (Some("ep"), "mesh_ep ep:device EXPERT_MODEL_PARALLEL_GROUP"),
            (
                None,
                "default_pg mesh_dp_tp mesh_cp_tp mesh_ep_tp mesh_pp_cp http data_loader MODEL_PARALLEL_GROUP TENSOR_AND_CONTEXT_PARALLEL_GROUP",
            ),
        ] {
            names.split(' ').for_each(|name| assert_eq!(purpose_of_group(name), purpose, "{name}"));
        }
    }

    #[test]
    fn a_group_is_shown_and_selected_by_its_purpose_and_its_name() {
        assert_eq!(["mesh_fsdp", "tp", "default_pg"].map(group_with_purpose), ["dp (mesh_fsdp)", "tp", "default_pg"]);
        assert_eq!(
            Vec::from_iter(spellings_of_group("mesh_fsdp:3")),
            ["mesh_fsdp:3", "mesh_fsdp", "fsdp", "dp", "dp (mesh_fsdp:3)"]
        );
    }
}
