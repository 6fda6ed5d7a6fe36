//! The table of the kernels that communicate and are not NCCL's.

use super::Computing::{self, *};
use super::declaration::Declaration;
use super::layout::Layout;
use super::layout::Parameter::*;
use super::layout::Role::*;
use super::layout::TemplateParameter::*;
use super::layout::Unit::*;
use crate::call::Op::{self, *};
use crate::call::Provider;

/// The kernels that one provider declares in the same namespaces.
pub struct Library {
    pub provider: Provider,
    /// A kernel must be directly in one of these. Anonymous namespaces do not count, and `""` is the global one.
    pub namespaces: &'static [&'static str],
    pub rows: &'static [Row],
}

/// A family of kernels that do the same and take the same arguments.
pub struct Row {
    /// The functions' own names, whole.
    pub names: &'static [&'static str],
    pub condition: Condition,
    pub op: Op,
    pub computing: Computing,
    /// The known versions of the kernels' declaration. Empty if that tells neither size nor ranks.
    pub layouts: &'static [Layout],
}

/// What a kernel must have besides its name, to belong to a row. The first row that fits counts.
pub enum Condition {
    Always,
    /// The template argument with this index has this value.
    TemplateIs(usize, u64),
    /// The name that the driver gives contains this text.
    Mentions(&'static str),
}

const fn row(names: &'static [&'static str], op: Op, computing: Computing, layouts: &'static [Layout]) -> Row {
    Row { names, condition: Condition::Always, op, computing, layouts }
}

impl Row {
    const fn if_template_is(self, index: usize, value: u64) -> Row {
        Row { condition: Condition::TemplateIs(index, value), ..self }
    }

    const fn if_it_mentions(self, text: &'static str) -> Row {
        Row { condition: Condition::Mentions(text), ..self }
    }

    fn fits(&self, mangled: &str, declaration: &Declaration) -> bool {
        self.names.contains(&declaration.name)
            && match self.condition {
                Condition::Always => true,
                Condition::TemplateIs(index, value) => declaration.template_number(index) == Some(value),
                Condition::Mentions(text) => mangled.contains(text),
            }
    }
}

/// Returns the row of the kernel that the driver calls `mangled`, and its provider.
pub fn find(mangled: &str, declaration: &Declaration) -> Option<(Provider, &'static Row)> {
    LIBRARIES
        .iter()
        .filter(|library| library.namespaces.iter().any(|namespace| declaration.is_in(namespace)))
        .find_map(|library| Some((library.provider, library.rows.iter().find(|row| row.fits(mangled, declaration))?)))
}

const TORCH_TWO_SHOT: &[Layout] = &[Layout {
    template: &[ElementType, Other, RankCount],
    parameters: &[Pointer, Pointer, Long(Unused), Long(Count), Pointer, Long(Member), Long(Ranks), Long(Unused)],
    unit: Elements,
}];

pub const LIBRARIES: &[Library] = &[
    Library {
        provider: Provider::Torch,
        namespaces: &[""],
        rows: &[
            row(
                &["one_shot_all_reduce_kernel"],
                AllReduce,
                Nothing,
                &[Layout {
                    template: &[ElementType, Other, RankCount],
                    parameters: &[
                        Pointer,
                        Pointer,
                        Pointer,
                        Long(Unused),
                        Long(Count),
                        Pointer,
                        Long(Member),
                        Long(Ranks),
                    ],
                    unit: Elements,
                }],
            ),
            row(&["two_shot_all_reduce_kernel"], ReduceScatter, Nothing, TORCH_TWO_SHOT).if_template_is(3, 1),
            row(&["two_shot_all_reduce_kernel"], AllReduce, Nothing, TORCH_TWO_SHOT),
            row(
                &["two_shot_all_reduce_kernel_inplace"],
                AllReduce,
                Nothing,
                &[Layout {
                    template: &[ElementType, Other, RankCount],
                    parameters: &[Pointer, Long(Unused), Long(Count), Pointer, Long(Member), Long(Ranks)],
                    unit: Elements,
                }],
            ),
            row(
                &["multimem_all_reduce_kernel"],
                AllReduce,
                Nothing,
                &[Layout {
                    template: &[ElementType],
                    parameters: &[Pointer, Long(Count), Pointer, Long(Member), Long(Ranks)],
                    unit: Elements,
                }],
            ),
            row(
                &["multimem_all_gather_kernel"],
                AllGather,
                Nothing,
                &[Layout {
                    template: &[],
                    parameters: &[Pointer, Pointer, Long(Count), Pointer, Long(Member), Long(Ranks)],
                    unit: BytesPerRank(1),
                }],
            ),
        ],
    },
    Library {
        provider: Provider::Torch,
        namespaces: &["c10d::symmetric_memory"],
        rows: &[row(
            &["barrier_kernel"],
            Barrier,
            Nothing,
            &[Layout {
                template: &[],
                parameters: &[Pointer, Int(Unused), Int(Member), Int(Ranks), Long(Unused)],
                unit: NoSize,
            }],
        )],
    },
    Library {
        provider: Provider::Torch,
        namespaces: &["cutlass"],
        rows: &[row(&["device_kernel"], WaitSignal, Mostly, &[]).if_it_mentions("PersistentAsyncInputScheduler")],
    },
    Library {
        provider: Provider::Vllm,
        namespaces: &["vllm"],
        rows: &[row(
            &["cross_device_reduce_1stage", "cross_device_reduce_2stage"],
            AllReduce,
            Nothing,
            &[Layout {
                template: &[ElementType, RankCount],
                parameters: &[Pointer, Any(1), Pointer, Pointer, Int(Member), Int(Count)],
                unit: Bytes(16),
            }],
        )],
    },
    Library {
        provider: Provider::DeepEp,
        namespaces: &["deep_ep::intranode"],
        rows: &[row(&["notify_dispatch"], AllToAll, Nothing, &[])],
    },
];
