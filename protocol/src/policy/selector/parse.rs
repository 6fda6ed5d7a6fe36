//! Parses the selectors that users type, such as `op=allreduce,skip=2`, into a [`Selection`].

use std::str::FromStr;

use wildmatch::WildMatch;

use super::{Selection, Selector, Target};
use crate::call::{Dtype, LayerGlob, Op, Provider};
use crate::text::size;
use crate::text::spelling::{self, InputError};

const KEYS: [&str; 16] = [
    "op", "size", "dtype", "nranks", "peer", "comm", "group", "at", "kernel", "except", "skip", "count", "every",
    "span", "provider", "layer",
];

/// Keys from two of these sets cannot be in one selector, because they match different things: NCCL calls, kernels, or
/// the job's own calls to start the profiler. Beside `provider`, `kernel` is a filter on calls.
const KINDS: [&[&str]; 3] = [
    &["provider", "op", "size", "dtype", "nranks", "peer", "comm", "group", "at", "layer"],
    &["kernel", "except", "compute"],
    &["app"],
];

/// The selector keys whose values are globs, as in `kernel=gemm*`.
const GLOBS: [&str; 5] = ["kernel", "except", "group", "at", "layer"];

impl FromStr for Selection {
    type Err = InputError;

    /// Parses selectors that are separated by `;` or line ends. Each selector is a list of terms that are separated by
    /// commas, as in `op=allreduce,skip=2;kernel=gemm*`.
    fn from_str(text: &str) -> Result<Self, InputError> {
        let mut selectors = Vec::new();
        for part in text.split([';', '\n']) {
            let terms: Vec<_> = part.split(',').map(spelling::trim).filter(|term| !term.is_empty()).collect();
            if terms.is_empty() {
                continue;
            }
            // Parsing starts from the default selector, which picks the first NCCL call of any kind. Each term, such as
            // `skip=2`, then changes one of its settings. `given` collects the keys of the terms parsed so far.
            let has_provider = terms.iter().any(|term| matches!(split(term), Ok(("provider", ..))));
            let mut draft = Draft { selector: Selector::FIRST_CALL, given: Vec::new(), has_provider };
            for term in terms {
                draft.add(term).map_err(|why| InputError(format!("bad selector term `{term}`: {why}")))?;
            }
            if let Some(key) = draft.given.iter().find(|key| ["except", "compute"].contains(key))
                && !draft.given.contains(&"kernel")
            {
                return Err(InputError(format!("bad selector `{}`: `{key}` needs a `kernel` term", part.trim())));
            }
            if !draft.selector.provider_kernels.is_empty() && !draft.selector.reaches_beyond_nccl() {
                let hint = "NCCL's kernels are selected by `kernel` alone, without `provider`";
                return Err(InputError(format!("bad selector `{}`: {hint}", part.trim())));
            }
            selectors.push(draft.selector);
        }
        let selection = Selection(selectors);
        if selection.is_empty() {
            Err(InputError("the selector is empty; write one like op=allreduce,skip=10".into()))
        } else if selection.0.len() > Self::MAX_SELECTORS || selection.to_string().len() > Self::MAX_TEXT {
            Err(InputError(format!(
                "too many selectors: the limit is {}, and {} characters in all",
                Self::MAX_SELECTORS,
                Self::MAX_TEXT
            )))
        } else {
            Ok(selection)
        }
    }
}

/// A selector that is being parsed, with the keys that it has been given so far.
struct Draft {
    selector: Selector,
    given: Vec<&'static str>,
    /// Whether any of the selector's terms is a `provider=`, also one that is still to come.
    has_provider: bool,
}

impl Draft {
    /// Parses one `term`, such as `skip=2`, into the selector. The error tells the user what to write instead.
    fn add(&mut self, term: &str) -> Result<(), String> {
        // Reports list layers with commas between them, and users paste that.
        let may_be_a_layer = self.given.last() == Some(&"layer") && !term.contains(['=', '<', '>']);
        let hint = if may_be_a_layer { ". To name several layers, join them with `+`" } else { "" };
        let (key, relation, value) = split(term).map_err(|why| why + hint)?;
        if value.is_empty() {
            return Err(format!("`{key}` needs a value"));
        }
        // Refuse a key that cannot be in one selector with the key of an earlier term. For example, `op=` selects NCCL
        // calls and `kernel=` selects kernel launches, and no selector does both.
        let kind_of = |key| if key == "kernel" && self.has_provider { "provider" } else { key };
        if let Some(other) = self.given.iter().find(|other| clash(kind_of(key), kind_of(other))) {
            return Err(format!("`{key}` cannot go with `{other}`; separate selectors with `;`"));
        }
        // An `=`, `<` or `>` inside a term's value suggests a missing comma. But the keys in `GLOBS` take name
        // patterns, in which `<` and `>` may be a C++ template's brackets.
        if value.contains('=') || (value.contains(['<', '>']) && !GLOBS.contains(&key)) {
            return Err("it holds more than one comparison; separate terms with a comma".into());
        }
        // Only `size` may be given more than once, as in `size>=1M,size<=8M`, so it skips the checks below.
        if key == "size" {
            self.given.push(key);
            return self.narrow_size(relation, value);
        }
        if relation != "=" {
            return Err(format!("only `size` can be compared; write {key}={value}"));
        }
        if self.given.contains(&key) {
            return Err(match key {
                "op" | "dtype" | "kernel" | "except" | "group" | "at" | "layer" | "provider" => {
                    format!("`{key}` is given twice; join alternatives with `+`, as in op=send+recv")
                }
                _ => format!("`{key}` is given twice; separate selectors with `;`"),
            });
        }
        self.given.push(key);
        self.set_term(key, value)
    }

    /// Parses the `value` of a term of the form `key=value`, and stores it in the selector.
    fn set_term(&mut self, key: &str, value: &str) -> Result<(), String> {
        let selector = &mut self.selector;
        match key {
            // The value may list several NCCL operations, as in `op=send+recv`. `any_of` returns them as a bit set.
            "op" => {
                selector.ops = any_of(value, op_bit)?;
                if !self.has_provider && selector.names(Op::Barrier) {
                    return Err("PyTorch's barrier is op=allreduce,size=4; a barrier kernel needs provider=".into());
                } else if !self.has_provider && selector.names(Op::Collective) {
                    return Err("NCCL has no such operation; add provider=*".into());
                }
            }
            "provider" => selector.providers = providers(value)?,
            "compute" => selector.is_compute_only = true,
            "whole_graph" => selector.whole_graph = true,
            "kernel" if self.has_provider => selector.provider_kernels = globs(value, "cross_device_reduce*")?,
            "dtype" => selector.dtypes = any_of(value, dtype_bit)?,
            "app" => selector.target = Target::App,
            "kernel" | "except" => self.add_globs(key, value)?,
            // `group=` takes globs for a communicator's name. If one is invalid, the error shows `*tp*` as an example.
            "group" => selector.groups = globs(value, "*tp*")?,
            "at" => selector.places = globs(value, "train.py:42")?,
            "layer" => selector.layers = globs(value, "layers.12")?.into_iter().map(LayerGlob::new).collect(),
            "nranks" => selector.nranks = Some(positive(value)?),
            "peer" => selector.peer = Some(spelling::whole(value)?),
            "comm" => selector.comm = Some(spelling::whole(value)?),
            "skip" => selector.skip = spelling::whole(value)?,
            "count" if value.eq_ignore_ascii_case("all") => selector.count = None,
            "count" => selector.count = Some(positive(value).map_err(|why| why + "; `all` also works")?),
            "every" => selector.every = positive(value)?,
            // Unknown keys were refused earlier, so this is `span=`, which says how many matching calls or kernels one
            // profiler range holds.
            _ => selector.span = positive(value)?,
        }
        Ok(())
    }

    /// Stores the globs of a `kernel=` or an `except=` term, and keeps those of the other term.
    fn add_globs(&mut self, key: &str, value: &str) -> Result<(), String> {
        // Split the value into its globs for kernel names. If one is invalid, the error shows `gemm*` as an example.
        let globs = globs(value, "gemm*")?;
        // An unclosed `<` suggests that a name such as `gemm<float, 8>` was cut at its comma when the selector was
        // split into terms. A glob that ends in `*` may leave the bracket open on purpose.
        if value.matches('<').count() > value.matches('>').count() && !value.ends_with('*') {
            return Err("a comma ends a term, so write `?` in place of a comma inside a kernel's name".into());
        }
        // A kernel must match one of the globs in `any`, which come from `kernel=`, and none of those in `except`.
        let (any, except) = match std::mem::replace(&mut self.selector.target, Target::Calls) {
            Target::Kernels { any, except } => (any, except),
            _ => Default::default(),
        };
        let (any, except) = if key == "kernel" { (globs, except) } else { (any, globs) };
        self.selector.target = Target::Kernels { any, except };
        Ok(())
    }

    /// Narrows the sizes that the selector accepts by one `size` term. There may be two, as in `size>=1M,size<=8M`.
    fn narrow_size(&mut self, relation: &str, value: &str) -> Result<(), String> {
        let (low, high) = match value.split_once("..") {
            Some((low, high)) if high.starts_with('.') => {
                return Err(format!("write a range with two dots: size={low}..{}", high.trim_start_matches('.')));
            }
            Some(_) if relation != "=" => return Err(format!("write a range as size={value}")),
            Some((low, high)) => sizes_between(low, high)?,
            None => sizes_compared_with(relation, value)?,
        };
        let (old_low, old_high) = self.selector.size.unwrap_or((0, u64::MAX));
        let low = low.max(old_low);
        let high = high.min(old_high);
        if low > high {
            return Err(format!("no size is at least {} and at most {}", size::format(low), size::format(high)));
        }
        self.selector.size = Some((low, high));
        Ok(())
    }
}

/// Returns the least and the greatest size in bytes that `size=low..high` accepts. An empty end is open, and a fraction
/// of a byte is rounded inwards.
fn sizes_between(low: &str, high: &str) -> Result<(u64, u64), String> {
    let (_, least) = if low.trim().is_empty() { (0, 0) } else { size::parse(low)? };
    let (greatest, _) = if high.trim().is_empty() { (u64::MAX, u64::MAX) } else { size::parse(high)? };
    Ok((least, greatest))
}

/// Returns the least and the greatest size in bytes that a comparison such as `size>=1M` accepts.
fn sizes_compared_with(relation: &str, value: &str) -> Result<(u64, u64), String> {
    if value.contains('-') && !value.starts_with('-') {
        return Err(format!("write a range with two dots: size={}", value.replace('-', "..")));
    }
    // A size such as 0.1K lies between two whole numbers of bytes.
    let (floor, ceiling) = size::parse(value)?;
    Ok(match relation {
        "=" if floor != ceiling => return Err(format!("`{value}` is not a whole number of bytes")),
        "=" => (floor, floor),
        ">=" => (ceiling, u64::MAX),
        "<=" => (0, floor),
        ">" => (floor.saturating_add(1), u64::MAX),
        // This is `size<N`, the only comparison that is left.
        _ => (0, ceiling.checked_sub(1).ok_or("no size is below 0")?),
    })
}

/// Splits `a+b` into globs. `example` is shown in the error if one of them is empty.
fn globs(value: &str, example: &str) -> Result<Vec<String>, String> {
    let globs: Vec<_> = value.split(['+', '|']).map(|glob| glob.trim().to_owned()).collect();
    if globs.iter().any(|glob| glob.is_empty() || glob.contains(char::is_control)) {
        return Err(format!("each name must be a glob such as {example}"));
    }
    Ok(globs)
}

/// Returns a bit for each provider that one of the globs in `value` matches.
fn providers(value: &str) -> Result<u32, String> {
    let mut set = 0;
    for glob in globs(value, "vllm")? {
        let word = match spelling::squash(&glob).as_str() {
            "all" | "any" => "*".into(),
            "pytorch" => "torch".into(),
            "tensorrtllm" => "trtllm".into(),
            "transformerengine" => "te".into(),
            "jax" => "xla".into(),
            word => word.to_owned(),
        };
        let matched = Provider::ALL.iter().filter(|provider| WildMatch::new(&word).matches(provider.name()));
        match matched.fold(0, |bits, provider| bits | 1 << *provider as u32) {
            0 => {
                let names = Vec::from_iter(Provider::ALL.iter().map(|provider| provider.name()));
                return Err(format!("`{glob}` is not a provider; {}", spelling::suggest(&word, &names)));
            }
            bits => set |= bits,
        }
    }
    Ok(set)
}

/// Whether two keys cannot be in one selector. Keys clash if they filter different things, as `op` and `kernel` do.
/// `span` and `whole_graph`, which set a range's length, also clash with `app`, whose ranges run from the job's own
/// start of the profiler to its own stop.
fn clash(one: &str, other: &str) -> bool {
    let kind = |key: &str| KINDS.iter().position(|keys| keys.contains(&key));
    kind(one).zip(kind(other)).is_some_and(|(one, other)| one != other)
        || matches!((one, other), ("app", "span" | "whole_graph") | ("span" | "whole_graph", "app"))
}

/// Splits a selector's term into its key, its relation and its value: `size>=1M` into `size`, `>=` and `1M`.
///
/// `app`, `compute` and `whole_graph` need no relation, and `send+recv`, a list of operations, stands for
/// `op=send+recv`. Any other bare word, or an unknown key, gives an error with a hint.
fn split(term: &str) -> Result<(&'static str, &'static str, &str), String> {
    let Some(at) = term.find(['=', '<', '>']) else {
        // `any_of` is called only to check that the word names NCCL operations.
        return match any_of(term, op_bit) {
            _ if term.eq_ignore_ascii_case("app") => Ok(("app", "=", term)),
            _ if term.eq_ignore_ascii_case("compute") => Ok(("compute", "=", term)),
            _ if spelling::squash(term) == "wholegraph" => Ok(("whole_graph", "=", term)),
            Ok(_) => Ok(("op", "=", term)),
            Err(why) => Err(explain_bare_word(term).unwrap_or(why)),
        };
    };
    let (written, rest) = term.split_at(at);
    // Each pair is a comparison operator as typed and as meant. Those of two characters come first, so that `>=` is not
    // read as `>`. If none fits, the operator is a single `=`.
    let (relation, value) = [(">=", ">="), ("<=", "<="), ("==", "="), (">", ">"), ("<", "<")]
        .iter()
        .find_map(|(typed, meant)| Some((*meant, rest.strip_prefix(typed)?)))
        .unwrap_or(("=", &rest[1..]));
    // `written` is the key as typed. `squash` puts it in lower case and drops `_`, `-` and spaces.
    let key = match spelling::squash(written).as_str() {
        // A collective's root and the peer of a send or receive are stored in the same field.
        "root" => "peer",
        "layers" | "module" | "label" => "layer",
        "wholegraph" => return Err("write `whole_graph` alone, with no value".into()),
        "rank" | "ranks" => {
            return Err("ranks are chosen with --ranks or RANGESHIM_RANKS, and not in a selector; to match a \
                communicator's size, use `nranks`"
                .into());
        }
        word => KEYS
            .into_iter()
            .find(|key| *key == word)
            .ok_or_else(|| format!("`{}` is not a selector key; {}", written.trim(), spelling::suggest(word, &KEYS)))?,
    };
    Ok((key, relation, value.trim()))
}

/// Suggests what the user meant by a bare word that names no op.
fn explain_bare_word(term: &str) -> Option<String> {
    // The user may have written `skip:2`, `skip 2` or just `skip` for `skip=2`. `VALUE` stands in for a missing value.
    let (first, rest) = term.split_once([':', ' ']).unwrap_or((term, "VALUE"));
    if KEYS.contains(&spelling::squash(first).as_str()) {
        Some(format!("did you mean `{first}={}`?", rest.trim()))
    } else if providers(term).is_ok() {
        Some(format!("did you mean `provider={term}`?"))
    } else if Dtype::parse(term).is_some() {
        Some(format!("did you mean `dtype={term}`?"))
    } else if term.starts_with(|c: char| c.is_ascii_digit()) {
        // A bare number may be the tail of one with commas in it, such as `size=1,048,576`.
        Some("a number needs a key, and a comma ends a term: write size=1_048_576 or size=0.5MiB".into())
    } else {
        None
    }
}

/// Parses `a+b+c` into a set of bits, with `bit` giving each name's place. Returns `None` for `all`.
fn any_of(value: &str, bit: fn(&str) -> Result<u32, String>) -> Result<Option<u32>, String> {
    if matches!(spelling::squash(value).as_str(), "all" | "any" | "*") {
        return Ok(None);
    }
    value.split(['+', '|']).try_fold(0, |set, name| Ok(set | (1 << bit(name.trim())?))).map(Some)
}

/// Returns the bit position of the NCCL operation with this `name`, or an error that suggests the nearest name.
fn op_bit(name: &str) -> Result<u32, String> {
    Op::parse(name).map(|op| op as u32).ok_or_else(|| {
        let names: Vec<_> = Op::ALL.iter().map(|op| op.name()).collect();
        let word = spelling::squash(name);
        let hint = match word.as_str() {
            "sendrecv" | "p2p" => "did you mean `send+recv`?".into(),
            _ => spelling::suggest(word.strip_prefix("nccl").unwrap_or(&word), &names),
        };
        format!("`{name}` is not an NCCL operation; {hint}")
    })
}

/// Returns the code of the element type with this `name`, or an error that suggests the nearest name.
fn dtype_bit(name: &str) -> Result<u32, String> {
    Dtype::parse(name).map(|dtype| dtype.code().into()).ok_or_else(|| {
        // Drop a module's prefix, as in `torch.float32`.
        let bare = name.rsplit('.').next().unwrap_or(name);
        let hint = match spelling::nearest(bare, Dtype::all().flat_map(Dtype::spellings)) {
            _ if matches!(spelling::squash(bare).as_str(), "fp8" | "float8") => {
                "did you mean `float8e4m3+float8e5m2`?".into()
            }
            Some(near) => format!("did you mean `{near}`?"),
            None => spelling::suggest(bare, &Dtype::all().map(Dtype::name).collect::<Vec<_>>()),
        };
        format!("`{name}` is not an element type; {hint}")
    })
}

/// Parses a whole number that must not be 0.
fn positive<T: FromStr + Default + PartialEq>(value: &str) -> Result<T, String> {
    match spelling::whole::<T>(value)? {
        zero if zero == T::default() => Err("it must be 1 or more".into()),
        number => Ok(number),
    }
}
