//! The kernels that wait for peers on the user's word: those of `--comm-kernel` and `RANGESHIM_COMM_KERNELS`.

use std::fmt;
use std::str::FromStr;

use crate::call::{KernelName, pasted};
use crate::text::spelling::{self, InputError};

/// Globs on the names of kernels. The default has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CommKernels(Vec<String>);

impl CommKernels {
    /// Demangles the name of a kernel, and marks it as one that waits for peers if a glob matches it.
    pub fn name_of(&self, mangled: &str) -> KernelName {
        let name = KernelName::new(mangled);
        if self.matches(&name) { name.declared_by_user() } else { name }
    }

    /// Whether any glob matches the kernel, even one that is known to communicate already.
    pub fn matches(&self, name: &KernelName) -> bool {
        self.0.iter().any(|glob| name.matches_as_pasted(glob))
    }

    pub fn globs(&self) -> &[String] {
        &self.0
    }
}

impl FromStr for CommKernels {
    type Err = InputError;

    /// Parses globs that are separated by `+`, `;`, `|`, commas or line ends. A comma inside brackets is part of a
    /// name. A glob may begin with `kernel=`, as it does in a selector.
    fn from_str(text: &str) -> Result<CommKernels, InputError> {
        let mut depth = 0u32;
        let is_separator = |character: char| {
            match character {
                '<' | '(' => depth += 1,
                '>' | ')' => depth = depth.saturating_sub(1),
                _ => {}
            }
            matches!(character, '+' | ';' | '|' | '\n') || (character == ',' && depth == 0)
        };
        let words = text.split(is_separator).map(spelling::trim);
        let globs = words.map(|word| spelling::trim(word.strip_prefix("kernel=").unwrap_or(word)));
        let globs = Vec::from_iter(globs.filter(|glob| !glob.is_empty()));
        if globs.is_empty() || globs.iter().any(|glob| glob.contains(char::is_control)) {
            return Err(InputError("name a kernel by a glob such as my_allreduce*".into()));
        }
        let is_term = |glob: &str| glob.split_once('=').is_some_and(|(key, _)| key.chars().all(char::is_alphabetic));
        if let Some(term) = globs.iter().find(|glob| is_term(glob)) {
            return Err(InputError(format!(
                "`{term}` is a term of a selector, which goes after --select; give only the kernel's name here"
            )));
        }
        let matches_any_name = |glob: &str| pasted::plain_glob(glob).chars().all(|character| "*?".contains(character));
        if let Some(glob) = globs.iter().find(|glob| matches_any_name(glob)) {
            return Err(InputError(format!(
                "`{glob}` matches compute kernels too; name only the kernels that wait for other ranks"
            )));
        }
        Ok(CommKernels(globs.into_iter().map(Into::into).collect()))
    }
}

impl fmt::Display for CommKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("+"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::Provider;

    #[test]
    fn globs_are_split_as_people_type_them_and_read_back() {
        let kernels: CommKernels = " a*, b<float, 8>;c+d\r\n".parse().unwrap();
        assert_eq!(kernels.globs(), ["a*", "b<float, 8>", "c", "d"]);
        assert_eq!(kernels.to_string().parse::<CommKernels>().unwrap(), kernels);
        assert!(["", " , ", "*", "a+**"].iter().all(|text| text.parse::<CommKernels>().is_err()));
        assert!(["*()", "void *", "kernel=", "kernel=*"].iter().all(|text| text.parse::<CommKernels>().is_err()));
    }

    #[test]
    fn a_selectors_kernel_term_is_taken_and_its_other_terms_are_refused_by_name() {
        assert_eq!("kernel=spin+wait*".parse::<CommKernels>().unwrap().globs(), ["spin", "wait*"]);
        let error = "kernel=spin,skip=2".parse::<CommKernels>().unwrap_err();
        assert!(error.0.starts_with("`skip=2` is a term of a selector"), "{error}");
    }

    #[test]
    fn a_named_kernel_is_the_users_unless_it_is_known_already() {
        let kernels: CommKernels = "ours::SPIN+cross_device*+nccl*".parse().unwrap();
        let provider = |name: &str| kernels.name_of(name).family.map(|family| family.provider);
        assert_eq!(provider("_ZN4ours4spinIfEEvPT_"), Some(Provider::User));
        assert_eq!(provider("vllm::cross_device_reduce_1stage"), Some(Provider::Vllm));
        assert_eq!([provider("ncclDevKernel_SendRecv"), provider("spin"), provider("ours::spinach")], [None; 3]);
    }
}
