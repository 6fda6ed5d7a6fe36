//! Takes a kernel's name apart into its namespaces, its own name, its template arguments and its parameters' types.

/// How demanglers print an anonymous namespace.
const ANONYMOUS_NAMESPACE: &str = "(anonymous namespace)";

/// The inline namespace of TensorRT-LLM's ABI version, which only its newer releases have.
const ABI_NAMESPACE: &str = "_v1";

/// How the mangled name of an anonymous namespace starts. nvcc appends a hash and the source file's name.
const MANGLED_ANONYMOUS_NAMESPACE: &str = "_GLOBAL__N_";

/// How the mangled name of the namespace starts in which nvcc puts some symbols of internal linkage.
const MANGLED_INTERNAL_NAMESPACE: &str = "_INTERNAL_";

/// The parts of `void vllm::reduce<float, 8>(float*, int)`.
#[derive(Debug, Default, PartialEq)]
pub struct Declaration<'a> {
    /// The named namespaces, outermost first: `["vllm"]`.
    pub namespaces: Vec<&'a str>,
    /// The function's own name: `reduce`.
    pub name: &'a str,
    /// `["float", "8"]`. Empty if the name does not give them.
    pub template_arguments: Vec<&'a str>,
    /// `["float*", "int"]`. `None` if the name does not give them.
    pub parameters: Option<Vec<&'a str>>,
}

impl<'a> Declaration<'a> {
    /// Parses a demangled signature, of which all but the function's own name may be missing. A name that could not be
    /// demangled gives its namespaces and own name alone.
    pub fn parse(signature: &'a str) -> Declaration<'a> {
        let mut declaration = match mangled_path(signature) {
            Some(path) => Declaration::with_path(path),
            None => Declaration::parse_demangled(signature),
        };
        declaration.namespaces.retain(|namespace| !is_transparent(namespace));
        declaration
    }

    fn parse_demangled(signature: &'a str) -> Declaration<'a> {
        let (rest, parameters) = split_trailing_list(signature.trim(), '(', ')');
        let (rest, template_arguments) = split_trailing_list(rest, '<', '>');
        // Kernels return nothing, and only the signatures of templates say so.
        let qualified = rest.strip_prefix("void ").unwrap_or(rest);
        Declaration {
            template_arguments: template_arguments.unwrap_or_default(),
            parameters,
            ..Declaration::with_path(qualified.split("::").collect())
        }
    }

    fn with_path(mut path: Vec<&'a str>) -> Declaration<'a> {
        let name = path.pop().unwrap_or_default();
        Declaration { namespaces: path, name, ..Declaration::default() }
    }

    /// Whether the function is directly in `namespace`, such as `deep_ep::intranode`. The global namespace is `""`.
    pub fn is_in(&self, namespace: &str) -> bool {
        namespace.split_terminator("::").eq(self.namespaces.iter().copied())
    }

    /// Returns the template argument with this `index` as a number. It may be printed as `8`, `8u` or `(unsigned)8`,
    /// and a `bool` counts as 0 or 1. Returns `None` for a negative number and for anything else.
    pub fn template_number(&self, index: usize) -> Option<u64> {
        let argument = self.template_arguments.get(index)?;
        match argument.rsplit(')').next()? {
            "false" => Some(0),
            "true" => Some(1),
            literal => literal.trim_end_matches(['u', 'l']).parse().ok(),
        }
    }
}

/// Whether `namespace` is one that the source does not name when it refers to what is inside.
fn is_transparent(namespace: &str) -> bool {
    [ANONYMOUS_NAMESPACE, ABI_NAMESPACE].contains(&namespace)
        || namespace.starts_with(MANGLED_ANONYMOUS_NAMESPACE)
        || namespace.starts_with(MANGLED_INTERNAL_NAMESPACE)
}

/// Removes the prefix that nvcc gives a static kernel in relocatable device code. The number in
/// `__nv_static_6__a_cu___Z1fv` is the length of the file's identifier that follows it, here `_a_cu_`.
pub fn without_static_prefix(mangled: &str) -> &str {
    let after_prefix = || {
        let (length, rest) = split_number(mangled.strip_prefix("__nv_static_")?)?;
        rest.strip_prefix('_')?.get(length..)?.strip_prefix('_')
    };
    after_prefix().unwrap_or(mangled)
}

/// Returns the qualified name at the start of a mangled name, as a demangler prints it, whatever follows there.
pub fn qualified_name_of_mangled(mangled: &str) -> Option<String> {
    let path = mangled_path(mangled).filter(|path| !path.is_empty())?;
    let readable = |part| if str::starts_with(part, MANGLED_ANONYMOUS_NAMESPACE) { ANONYMOUS_NAMESPACE } else { part };
    Some(path.into_iter().map(readable).collect::<Vec<_>>().join("::"))
}

/// Reads the namespaces and the function's own name from the start of a mangled name: `_ZN4vllm6reduceIfEEvPT_` gives
/// `["vllm", "reduce"]`. Returns `None` if the name is not mangled.
fn mangled_path(mangled: &str) -> Option<Vec<&str>> {
    let encoding = mangled.strip_prefix("_Z")?;
    let is_nested = encoding.starts_with('N');
    let mut rest = encoding.strip_prefix('N').unwrap_or(encoding);
    let mut path = Vec::new();
    // Each identifier follows its length. An `L` before that marks internal linkage.
    while let Some((length, after_length)) = split_number(rest.strip_prefix('L').unwrap_or(rest)) {
        path.push(after_length.get(..length)?);
        rest = after_length.get(length..)?;
        if !is_nested {
            break;
        }
    }
    Some(path)
}

/// Splits the decimal number at the start of `text` from what follows it.
fn split_number(text: &str) -> Option<(usize, &str)> {
    let rest = text.trim_start_matches(|character: char| character.is_ascii_digit());
    Some((text[..text.len() - rest.len()].parse().ok()?, rest))
}

/// Splits the list in brackets that ends `text` from what precedes it: `f<a<b, c>, d>` gives `f` and
/// `["a<b, c>", "d"]`. If `text` ends with no such list, it is returned whole.
fn split_trailing_list(text: &str, open: char, close: char) -> (&str, Option<Vec<&str>>) {
    let Some(inside) = text.strip_suffix(close) else { return (text, None) };
    let mut items = Vec::new();
    let mut item_end = inside.len();
    let mut depth = 0usize;
    for (position, character) in inside.char_indices().rev() {
        if depth == 0 && (character == ',' || character == open) {
            items.push(inside[position + 1..item_end].trim());
            item_end = position;
            if character == open {
                items.retain(|item| !item.is_empty());
                items.reverse();
                return (&inside[..position], Some(items));
            }
        } else if matches!(character, '>' | ')' | '}') {
            depth += 1;
        } else if matches!(character, '<' | '(' | '{') {
            depth = depth.saturating_sub(1);
        }
    }
    (text, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_is_split_only_outside_nested_brackets() {
        let parsed = Declaration::parse("void a::(anonymous namespace)::f<b<int, 2>, (c)1>(d<x, y> const*, int)");
        assert_eq!((parsed.namespaces, parsed.name), (vec!["a"], "f"));
        assert_eq!(parsed.template_arguments, ["b<int, 2>", "(c)1"]);
        assert_eq!(parsed.parameters, Some(vec!["d<x, y> const*", "int"]));
    }

    #[test]
    fn missing_parameters_differ_from_none_at_all() {
        assert_eq!(Declaration::parse("a::f").parameters, None);
        assert_eq!(Declaration::parse("a::f()").parameters, Some(vec![]));
    }

    #[test]
    fn a_mangled_name_gives_its_path_whatever_follows() {
        let parsed = Declaration::parse("_ZN1a18_GLOBAL__N__1_x_cuL6reduceI?");
        assert!(parsed.is_in("a") && !parsed.is_in("") && parsed.name == "reduce");
        // The parameter's type, `6Params`, is no part of the path.
        let parsed = Declaration::parse("_Z6reduce6Params");
        assert!(parsed.is_in("") && parsed.name == "reduce");
    }

    #[test]
    fn template_numbers_are_read_as_either_demangler_prints_them() {
        let parsed = Declaration::parse("f<8, 8u, (unsigned char)8, true, -1, float>");
        let numbers: Vec<_> = (0..7).map(|index| parsed.template_number(index)).collect();
        assert_eq!(numbers, [Some(8), Some(8), Some(8), Some(1), None, None, None]);
    }

    #[test]
    fn the_prefix_of_a_static_kernel_is_removed_only_if_it_is_whole() {
        assert_eq!(without_static_prefix("__nv_static_6__a_cu___Z1fv"), "_Z1fv");
        assert_eq!(without_static_prefix("__nv_static_60__a_cu___Z1fv"), "__nv_static_60__a_cu___Z1fv");
    }
}
