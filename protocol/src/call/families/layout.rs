//! Describes where a kernel has its size, element type and ranks, and reads them from its name and its launches.
//!
//! vLLM declares `template <typename T, int ngpus> cross_device_reduce_1stage(RankData*, RankSignals, Signal*, T*,
//! int rank, int size)`, where `size` counts units of 16 bytes. Its [`Layout`] follows that declaration:
//!
//! ```text
//! layout(&[ElementType, RankCount], Bytes(16), &[Pointer, Any(1), Pointer, Pointer, Int(Member), Int(Count)])
//! ```
//!
//! Libraries change their kernels, and copy each other's, without renaming them. A layout is therefore believed only
//! as far as it passes three checks: the kernel's name has parameters that fit it, the launch's arguments have the
//! number and sizes that it expects, and the values agree with each other.

use std::iter::repeat_n;

use super::declaration::Declaration;
use super::facts::{KernelArguments, LaunchFacts};
use crate::call::dtype::Dtype;

/// A greater number of ranks is taken for a misread argument.
const MOST_RANKS: u64 = 1 << 20;

/// A greater size is taken for a misread argument, such as a pointer. No GPU has a terabyte of memory.
const MOST_BYTES: u64 = 1 << 40;

/// The C++ names of element types, each with the name of its [`Dtype`].
const ELEMENT_TYPES: [(&str, &str); 14] = [
    ("float", "float32"),
    ("double", "float64"),
    ("__half", "float16"),
    ("c10::Half", "float16"),
    ("__nv_bfloat16", "bfloat16"),
    ("c10::BFloat16", "bfloat16"),
    ("__nv_fp8_e4m3", "float8e4m3"),
    ("__nv_fp8_e5m2", "float8e5m2"),
    ("signed char", "int8"),
    ("unsigned char", "uint8"),
    ("int", "int32"),
    ("unsigned int", "uint32"),
    ("long", "int64"),
    ("unsigned long", "uint64"),
];

/// One version of a kernel's declaration.
#[derive(Debug, PartialEq)]
pub struct Layout {
    template: &'static [TemplateParameter],
    unit: Unit,
    parameters: &'static [Parameter],
}

pub const fn layout(template: &'static [TemplateParameter], unit: Unit, parameters: &'static [Parameter]) -> Layout {
    Layout { template, unit, parameters }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TemplateParameter {
    ElementType,
    /// The number of ranks. If a template has several, such as nodes and ranks in a node, it is their product.
    RankCount,
    /// This many parameters that tell nothing.
    Others(usize),
    /// Any number of further parameters. This can only come last.
    AndMore,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parameter {
    Pointer,
    /// An integer of 4 bytes.
    Int(Role),
    /// An integer of 8 bytes.
    Long(Role),
    /// A struct, with a part of its type's name, and the integers in it by their offsets in bytes.
    Struct(&'static str, &'static [(usize, Parameter)]),
    /// This many parameters of any types.
    Any(usize),
    /// Any number of further parameters. This can only come last.
    Rest,
}

/// What an integer among a kernel's arguments means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The size in the layout's [`Unit`]. If there are several, such as tokens and their width, it is their product.
    Count,
    /// The length of a row of the buffer. A count that is not a multiple of it was misread.
    RowLength,
    Ranks,
    /// The launching rank's number among the ranks.
    Member,
    Unused,
}

/// What a kernel's [`Role::Count`] counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// The arguments do not tell the size.
    NoSize,
    /// Elements of the whole buffer.
    Elements,
    /// Pieces of this many bytes, of the whole buffer.
    Bytes(u64),
    /// Pieces of this many bytes, of one rank's share of the buffer.
    BytesPerRank(u64),
}

/// Reads the launches of one kernel. It holds what the kernel's name tells, so that no launch parses that again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reader {
    layout: &'static Layout,
    dtype: Option<Dtype>,
    nranks: Option<u32>,
}

/// The integers that were found in one launch's arguments.
#[derive(Default)]
struct Integers {
    count: Option<u64>,
    row_length: Option<u64>,
    nranks: Option<u64>,
    member: Option<u64>,
}

impl Reader {
    /// Returns a reader for the first of `layouts` that fits the kernel's `declaration`.
    pub fn new(layouts: &'static [Layout], declaration: &Declaration) -> Option<Reader> {
        let layout = layouts.iter().find(|layout| layout.fits(declaration))?;
        Some(Reader { layout, dtype: layout.dtype(declaration), nranks: layout.nranks(declaration) })
    }

    /// Returns what the kernel's name and one launch's `arguments` tell. If the arguments are not as the layout says,
    /// that is only what the name tells.
    pub fn read(&self, arguments: &dyn KernelArguments) -> LaunchFacts {
        let from_name = LaunchFacts { dtype: self.dtype, nranks: self.nranks, ..LaunchFacts::default() };
        self.layout.integers(arguments).and_then(|integers| self.facts(&integers)).unwrap_or(from_name)
    }

    /// Returns `None` if the ranks among `integers` are implausible, since then no other integer can be trusted.
    fn facts(&self, integers: &Integers) -> Option<LaunchFacts> {
        let nranks = match integers.nranks {
            Some(argument) => Some(plausible_nranks(argument)?),
            None => self.nranks,
        };
        if self.nranks.is_some() && nranks != self.nranks {
            return None;
        }
        let member = match integers.member {
            Some(member) if member >= nranks.map_or(MOST_RANKS, u64::from) => return None,
            member => member.and_then(|member| u32::try_from(member).ok()),
        };
        Some(LaunchFacts { size: self.size(integers, nranks), dtype: self.dtype, nranks, member })
    }

    fn size(&self, integers: &Integers, nranks: Option<u32>) -> Option<u64> {
        let count = integers.count?;
        if integers.row_length.is_some_and(|length| count.checked_rem(length) != Some(0)) {
            return None;
        }
        let bytes_per_count = match self.layout.unit {
            Unit::NoSize => return None,
            Unit::Elements => self.dtype?.bytes(),
            Unit::Bytes(bytes) => bytes,
            Unit::BytesPerRank(bytes) => bytes * u64::from(nranks?),
        };
        // Kernels count nothing when a copy engine carries their data, so 0 is no size either.
        count.checked_mul(bytes_per_count).filter(|size| (1..=MOST_BYTES).contains(size))
    }
}

fn plausible_nranks(nranks: u64) -> Option<u32> {
    u32::try_from(nranks).ok().filter(|_| (1..=MOST_RANKS).contains(&nranks))
}

impl Layout {
    /// Whether the template arguments and parameters that `declaration` gives, if any, are this layout's.
    pub fn fits(&self, declaration: &Declaration) -> bool {
        let template_arguments = declaration.template_arguments.len();
        (template_arguments == 0 || self.has_template_parameters(template_arguments))
            && declaration.parameters.as_ref().is_none_or(|types| self.has_parameters(types))
    }

    fn has_template_parameters(&self, count: usize) -> bool {
        let listed = self.template.iter().map(TemplateParameter::count).sum();
        count == listed || (count > listed && self.template.last() == Some(&TemplateParameter::AndMore))
    }

    fn has_parameters(&self, types: &[&str]) -> bool {
        let mut types = types.iter();
        let mut listed = self.parameters.iter().flat_map(|parameter| repeat_n(parameter, parameter.count()));
        listed.all(|parameter| types.next().is_some_and(|name| parameter.accepts(name)))
            && (types.next().is_none() || self.allows_more_parameters())
    }

    fn allows_more_parameters(&self) -> bool {
        self.parameters.last() == Some(&Parameter::Rest)
    }

    /// Returns the indices of the template's parameters that are of the `wanted` kind.
    fn template_indices(&self, wanted: TemplateParameter) -> impl Iterator<Item = usize> {
        let kinds = self.template.iter().flat_map(|kind| repeat_n(*kind, kind.count()));
        kinds.enumerate().filter(move |(_, kind)| *kind == wanted).map(|(index, _)| index)
    }

    fn dtype(&self, declaration: &Declaration) -> Option<Dtype> {
        let index = self.template_indices(TemplateParameter::ElementType).next()?;
        let argument = declaration.template_arguments.get(index)?;
        let (_, dtype) = ELEMENT_TYPES.iter().find(|(cpp_name, _)| cpp_name == argument)?;
        Dtype::parse(dtype)
    }

    fn nranks(&self, declaration: &Declaration) -> Option<u32> {
        let mut product = None;
        for index in self.template_indices(TemplateParameter::RankCount) {
            product = Some(declaration.template_number(index)?.checked_mul(product.unwrap_or(1))?);
        }
        plausible_nranks(product?)
    }

    /// Collects the integers in `arguments`. Returns `None` if their number or their sizes are not this layout's.
    fn integers(&self, arguments: &dyn KernelArguments) -> Option<Integers> {
        let mut integers = Integers::default();
        let mut index = 0;
        for parameter in self.parameters {
            match parameter {
                Parameter::Any(_) | Parameter::Rest => {}
                Parameter::Struct(_, fields) => {
                    let bytes = arguments.bytes(index)?;
                    for (offset, field) in *fields {
                        integers.take(field, bytes.get(*offset..offset + field.bytes()?)?)?;
                    }
                }
                scalar => integers.take(scalar, arguments.bytes(index)?)?,
            }
            index += parameter.count();
        }
        let has_last_argument = arguments.bytes(index.checked_sub(1)?).is_some();
        (has_last_argument && (self.allows_more_parameters() || arguments.bytes(index).is_none())).then_some(integers)
    }
}

impl TemplateParameter {
    /// Returns how many of the template's parameters this stands for, at the least.
    fn count(&self) -> usize {
        match self {
            TemplateParameter::ElementType | TemplateParameter::RankCount => 1,
            TemplateParameter::Others(count) => *count,
            TemplateParameter::AndMore => 0,
        }
    }
}

impl Parameter {
    /// Returns how many of the function's parameters this stands for, at the least.
    fn count(&self) -> usize {
        match self {
            Parameter::Any(count) => *count,
            Parameter::Rest => 0,
            _ => 1,
        }
    }

    /// Returns the size of a pointer or an integer.
    fn bytes(&self) -> Option<usize> {
        match self {
            Parameter::Int(_) => Some(4),
            Parameter::Long(_) | Parameter::Pointer => Some(8),
            Parameter::Struct(..) | Parameter::Any(_) | Parameter::Rest => None,
        }
    }

    /// Whether a parameter whose type is demangled as `name` can be this one.
    fn accepts(&self, name: &str) -> bool {
        match self {
            Parameter::Pointer => name.contains('*'),
            Parameter::Int(_) => matches!(name, "int" | "unsigned int"),
            Parameter::Long(_) => matches!(name, "long" | "unsigned long" | "long long" | "unsigned long long"),
            Parameter::Struct(part, _) => name.contains(part) && !name.ends_with('*'),
            Parameter::Any(_) | Parameter::Rest => true,
        }
    }
}

impl Integers {
    /// Notes the value that a pointer or integer `parameter` has in `bytes`. Returns `None` if those are too many or
    /// too few for it.
    fn take(&mut self, parameter: &Parameter, bytes: &[u8]) -> Option<()> {
        // A negative integer becomes a huge one, which is implausible in every role.
        let (role, value) = match *parameter {
            Parameter::Int(role) => (role, i64::from(i32::from_ne_bytes(bytes.try_into().ok()?)) as u64),
            Parameter::Long(role) => (role, u64::from_ne_bytes(bytes.try_into().ok()?)),
            _ => return (parameter.bytes() == Some(bytes.len())).then_some(()),
        };
        match role {
            Role::Count => self.count = Some(self.count.unwrap_or(1).saturating_mul(value)),
            Role::RowLength => self.row_length = Some(value),
            Role::Ranks => self.nranks = Some(value),
            Role::Member => self.member = Some(value),
            Role::Unused => {}
        }
        Some(())
    }
}
