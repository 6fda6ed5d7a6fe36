//! Defines a row of the table of kernels, and finds the row of a kernel.

use super::declaration::Declaration;
use super::facts::Computing;
use super::layout::Layout;
use crate::call::op::Op;
use crate::call::provider::Provider;

/// The kernels that one provider declares in the same namespaces.
pub struct Section {
    pub provider: Provider,
    /// A kernel must be directly in one of these. Anonymous namespaces do not count, and `""` is the global one.
    pub namespaces: &'static [&'static str],
    /// The first row that fits a kernel is that kernel's.
    pub rows: &'static [Row],
}

/// A family of kernels that do the same, and take the same arguments.
pub struct Row {
    /// The functions' own names. One `*` in a name stands for any text.
    names: &'static [&'static str],
    pub op: Op,
    pub computing: Computing,
    /// The known versions of the kernels' declaration. Empty if it tells neither size, element type nor ranks.
    pub layouts: &'static [Layout],
    /// The index of a template argument, and the value that it must have.
    template_argument: Option<(usize, u64)>,
    /// Text that must occur somewhere in the kernel's signature.
    mention: Option<&'static str>,
    /// Whether the kernel's name must give parameters, which must fit one of `layouts`.
    needs_known_parameters: bool,
}

pub const fn row(op: Op, computing: Computing, names: &'static [&'static str], layouts: &'static [Layout]) -> Row {
    Row { names, op, computing, layouts, template_argument: None, mention: None, needs_known_parameters: false }
}

impl Row {
    /// Limits the row to kernels whose template argument with this `index` has this `value`.
    pub const fn if_template_argument(self, index: usize, value: u64) -> Row {
        Row { template_argument: Some((index, value)), ..self }
    }

    /// Limits the row to kernels that have `text` somewhere in their signature.
    pub const fn if_it_mentions(self, text: &'static str) -> Row {
        Row { mention: Some(text), ..self }
    }

    /// Limits the row to kernels whose parameters fit one of its layouts. This is for kernels in no named namespace,
    /// whose names anybody may have used.
    pub const fn if_parameters_fit(self) -> Row {
        Row { needs_known_parameters: true, ..self }
    }

    fn fits(&self, signature: &str, declaration: &Declaration) -> bool {
        let has_known_parameters =
            || declaration.parameters.is_some() && self.layouts.iter().any(|layout| layout.fits(declaration));
        self.names.iter().any(|name| name_matches(name, declaration.name))
            && self.template_argument.is_none_or(|(index, value)| declaration.template_number(index) == Some(value))
            && self.mention.is_none_or(|text| signature.contains(text))
            && (!self.needs_known_parameters || has_known_parameters())
    }
}

impl Section {
    /// Returns the row of the kernel with this `signature`, of which `declaration` holds the parts.
    pub fn find(&self, signature: &str, declaration: &Declaration) -> Option<&'static Row> {
        if !self.namespaces.iter().any(|namespace| declaration.is_in(namespace)) {
            return None;
        }
        self.rows.iter().find(|row| row.fits(signature, declaration))
    }
}

fn name_matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    }
}
