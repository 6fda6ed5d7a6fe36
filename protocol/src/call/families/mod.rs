//! The kernels that communicate and are not NCCL's: how to know them by name, and what a launch's arguments tell.
//!
//! `table.rs` lists the kernels. To add one, give it a row there, and an example in `examples.txt`.

mod declaration;
mod facts;
mod layout;
mod row;
mod table;
#[cfg(test)]
mod tests;

use self::declaration::Declaration;
pub(super) use self::declaration::{qualified_name_of_mangled, without_static_prefix};
pub use self::facts::{Computing, KernelArguments, LaunchFacts};
use self::layout::Reader;
use super::op::Op;
use super::provider::Provider;
use crate::text::spelling;

/// The words by which a kernel's name says its operation, in lower case and without separators.
const OP_WORDS: [(&str, Op); 6] = [
    ("allreduce", Op::AllReduce),
    ("allgather", Op::AllGather),
    ("reducescatter", Op::ReduceScatter),
    ("alltoall", Op::AllToAll),
    ("all2all", Op::AllToAll),
    ("barrier", Op::Barrier),
];

/// What is known of a kernel that communicates from its name alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Family {
    pub provider: Provider,
    /// A kernel that waits for all its peers has an op that [waits for all](Op::waits_for_all). One that waits for
    /// one peer, or for none, has a one-sided op.
    pub op: Op,
    pub computing: Computing,
    /// Set if the table says where this kernel has its size or its ranks, and the kernel's parameters fit that.
    reader: Option<Reader>,
}

impl Family {
    /// Returns the family of the kernel with this `signature`. That is its whole demangled name, or its mangled name
    /// if the demangler has failed.
    pub(super) fn of(signature: &str) -> Option<Family> {
        let declaration = Declaration::parse(signature);
        table::TABLE.iter().copied().flatten().find_map(|section| {
            let row = section.find(signature, &declaration)?;
            // The parameters of a name that is still mangled are unknown, and may well differ from any layout's.
            let reader = if signature.starts_with("_Z") { None } else { Reader::new(row.layouts, &declaration) };
            Some(Family { provider: section.provider, op: row.op, computing: row.computing, reader })
        })
    }

    /// Returns the family of a kernel that the user has named with `--comm-kernel`. Its op is the one that the
    /// function's own name says. A name that says none, or several, gives [`Op::Collective`].
    pub(super) fn of_users_kernel(signature: &str) -> Family {
        let name = Declaration::parse(signature).name;
        let mut ops = OP_WORDS.iter().filter(|(word, _)| has_word(name, word)).map(|(_, op)| *op);
        let op = match (ops.next(), ops.next()) {
            (Some(only), None) => only,
            _ => Op::Collective,
        };
        Family { provider: Provider::User, op, computing: Computing::Nothing, reader: None }
    }

    /// Reads what it can from the `arguments` of one launch of this family's kernel.
    pub(super) fn read_launch(&self, arguments: &dyn KernelArguments) -> LaunchFacts {
        self.reader.map_or_else(LaunchFacts::default, |reader| reader.read(arguments))
    }
}

/// Whether `word`, in any spelling, starts at the start of one of the words of `name`. So `oneShotAllReduce` has the
/// word `allreduce`, and `small_reduce` does not.
fn has_word(name: &str, word: &str) -> bool {
    let mut previous = '_';
    name.char_indices().any(|(position, character)| {
        // A capital starts a word after a small letter, and before one, as in `NVLSAllReduce`.
        let next_is_lowercase = name[position..].chars().nth(1).is_some_and(char::is_lowercase);
        let starts_word =
            !previous.is_alphabetic() || (character.is_uppercase() && (previous.is_lowercase() || next_is_lowercase));
        previous = character;
        starts_word && spelling::squash(&name[position..]).starts_with(word)
    })
}
