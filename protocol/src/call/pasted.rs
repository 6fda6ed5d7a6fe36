//! Brings the spellings of a kernel's name to one plain form, so that a name pasted from any tool can be matched.
//!
//! ```text
//! PyTorch's profiler   void (anonymous namespace)::spin<float, 8u, true>(float const*)
//! Nsight Systems       void <unnamed>::spin<float, (unsigned int)8, (bool)1>(const T1 *)
//! plain                spin<float,8,1>
//! ```

const ANONYMOUS_NAMESPACES: [&str; 2] = ["(anonymous namespace)::", "<unnamed>::"];

/// Returns the plain form of a glob, which has no return type. Tools spell parameters too differently to compare them,
/// so those are dropped too, unless they narrow a wildcard as in `all*(Signal*)`.
pub fn plain_glob(glob: &str) -> String {
    let plain = plain_name(glob.strip_prefix("void ").unwrap_or(glob));
    let Some(at) = outside_templates(&plain).find(|at| plain[*at..].starts_with('(')) else { return plain };
    let (name, parameters) = plain.split_at(at);
    if parameters == "()" || names_one_function(name) { name.into() } else { plain }
}

/// Whether `glob` has no wildcard, except among its template arguments.
pub fn names_one_function(glob: &str) -> bool {
    !without_templates(glob).contains(['*', '?'])
}

/// Returns a demangled name without anonymous namespaces, spaces and `const`, and with its constants as bare numbers.
pub fn plain_name(demangled: &str) -> String {
    let name = ANONYMOUS_NAMESPACES.iter().fold(demangled.to_owned(), |name, namespace| name.replace(namespace, ""));
    let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
    let mut plain = String::new();
    for piece in name.split_inclusive(|character| !is_in_word(character)) {
        let (word, punctuation) = piece.split_at(piece.trim_end_matches(|character| !is_in_word(character)).len());
        let is_number = word.starts_with(|character: char| character.is_ascii_digit());
        // A number may follow a cast, as in `(unsigned int)8` or `(int)-1`.
        if (is_number || piece == "-")
            && plain.ends_with(')')
            && let Some(cast) = plain.rfind('(')
        {
            plain.truncate(cast);
        }
        plain += match word {
            "const" => "",
            "false" => "0",
            "true" => "1",
            _ if is_number => word.trim_end_matches(['u', 'l', 'U', 'L']),
            _ => word,
        };
        plain += punctuation.trim();
    }
    plain
}

/// Returns `name`, and what is left of it after each of its namespaces: `a::b::f<c::T>`, `b::f<c::T>` and `f<c::T>`.
pub fn with_fewer_namespaces(name: &str) -> impl Iterator<Item = &str> {
    std::iter::once(name).chain(outside_templates(name).filter_map(|at| name[at..].strip_prefix("::")))
}

/// Returns `name` without its template arguments: `a::f<c::T>` gives `a::f`.
pub fn without_templates(name: &str) -> String {
    outside_templates(name).filter_map(|at| name[at..].chars().next()).collect()
}

/// Returns the offsets of the characters of `name` that are no part of a list of template arguments.
fn outside_templates(name: &str) -> impl Iterator<Item = usize> {
    let mut depth = 0u32;
    name.char_indices().filter_map(move |(at, character)| {
        match character {
            '<' => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => return Some(at),
            _ => {}
        }
        None
    })
}
