//! NCCL's element types.

use crate::text::spelling;

/// An `ncclDataType_t` that this version of rangeshim knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "i32")]
pub struct Dtype(u8);

impl TryFrom<i32> for Dtype {
    type Error = &'static str;

    fn try_from(code: i32) -> Result<Dtype, Self::Error> {
        Dtype::from_nccl(code).ok_or("an unknown element type")
    }
}

/// The description of one `ncclDataType_t`.
struct ElementType {
    name: &'static str,
    bytes: u8,
    /// Other names that users may type for this element type.
    aliases: &'static [&'static str],
}

/// NCCL's element types, in the order of `ncclDataType_t`. The aliases `char`, `int`, `half`, `float` and `double` are
/// NCCL's own, and `long` is PyTorch's.
const TYPES: [ElementType; 12] = [
    ElementType { name: "int8", bytes: 1, aliases: &["i8", "char"] },
    ElementType { name: "uint8", bytes: 1, aliases: &["u8", "byte"] },
    ElementType { name: "int32", bytes: 4, aliases: &["i32", "int"] },
    ElementType { name: "uint32", bytes: 4, aliases: &["u32"] },
    ElementType { name: "int64", bytes: 8, aliases: &["i64", "long"] },
    ElementType { name: "uint64", bytes: 8, aliases: &["u64"] },
    ElementType { name: "float16", bytes: 2, aliases: &["fp16", "f16", "half"] },
    ElementType { name: "float32", bytes: 4, aliases: &["fp32", "f32", "float"] },
    ElementType { name: "float64", bytes: 8, aliases: &["fp64", "f64", "double"] },
    ElementType { name: "bfloat16", bytes: 2, aliases: &["bf16"] },
    ElementType { name: "float8e4m3", bytes: 1, aliases: &["fp8e4m3", "e4m3", "float8e4m3fn"] },
    ElementType { name: "float8e5m2", bytes: 1, aliases: &["fp8e5m2", "e5m2"] },
];

impl Dtype {
    pub fn all() -> impl Iterator<Item = Dtype> {
        (0..TYPES.len() as u8).map(Dtype)
    }

    /// Converts an `ncclDataType_t`. Returns `None` for a type that is newer than this version of rangeshim.
    #[inline]
    pub fn from_nccl(value: i32) -> Option<Dtype> {
        (0..TYPES.len() as i32).contains(&value).then_some(Dtype(value as u8))
    }

    /// Returns the type's value in `ncclDataType_t`.
    #[inline]
    pub fn code(self) -> u8 {
        self.0
    }

    pub fn name(self) -> &'static str {
        TYPES[usize::from(self.0)].name
    }

    #[inline]
    pub fn bytes(self) -> u64 {
        TYPES[usize::from(self.0)].bytes.into()
    }

    /// Returns every name that users may type for this element type, with its usual name first.
    pub fn spellings(self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.name()).chain(TYPES[usize::from(self.0)].aliases.iter().copied())
    }

    /// Parses an element type as users write it: `fp32`, `float32`, `torch.float32`, `ncclFloat` and the like.
    pub fn parse(text: &str) -> Option<Dtype> {
        // `squash` puts the text in lower case and drops `_`, `-` and spaces.
        let word = spelling::squash(text);
        let without_prefix = ["torch.", "jnp.", "np.", "nccl"].iter().find_map(|prefix| word.strip_prefix(prefix));
        let typed = without_prefix.unwrap_or(&word);
        Dtype::all().find(|dtype| dtype.spellings().any(|name| name == typed))
    }
}
