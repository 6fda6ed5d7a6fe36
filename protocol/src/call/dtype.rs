//! NCCL's element types.

use crate::text::spelling;

/// An `ncclDataType_t` that this version knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "i32")]
pub struct Dtype(u8);

impl TryFrom<i32> for Dtype {
    type Error = &'static str;

    fn try_from(code: i32) -> Result<Dtype, Self::Error> {
        Dtype::from_nccl(code).ok_or("an unknown element type")
    }
}

/// Name, bytes and other spellings, in the order of NCCL's enum. `char`, `int`, `half`, `float` and
/// `double` are NCCL's own aliases; `long` is PyTorch's.
const TYPES: [(&str, u8, &[&str]); 12] = [
    ("int8", 1, &["i8", "char"]),
    ("uint8", 1, &["u8", "byte"]),
    ("int32", 4, &["i32", "int"]),
    ("uint32", 4, &["u32"]),
    ("int64", 8, &["i64", "long"]),
    ("uint64", 8, &["u64"]),
    ("float16", 2, &["fp16", "f16", "half"]),
    ("float32", 4, &["fp32", "f32", "float"]),
    ("float64", 8, &["fp64", "f64", "double"]),
    ("bfloat16", 2, &["bf16"]),
    ("float8e4m3", 1, &["fp8e4m3", "e4m3", "float8e4m3fn"]),
    ("float8e5m2", 1, &["fp8e5m2", "e5m2"]),
];

impl Dtype {
    pub fn all() -> impl Iterator<Item = Dtype> {
        (0..TYPES.len() as u8).map(Dtype)
    }

    #[inline]
    pub fn from_nccl(value: i32) -> Option<Dtype> {
        (0..TYPES.len() as i32).contains(&value).then_some(Dtype(value as u8))
    }

    #[inline]
    pub fn code(self) -> u8 {
        self.0
    }

    pub fn name(self) -> &'static str {
        TYPES[usize::from(self.0)].0
    }

    #[inline]
    pub fn bytes(self) -> u64 {
        TYPES[usize::from(self.0)].1.into()
    }

    /// The name and its aliases.
    pub fn spellings(self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.name()).chain(TYPES[usize::from(self.0)].2.iter().copied())
    }

    /// Reads `fp32`, `float32`, `torch.float32`, `ncclFloat` and the like.
    pub fn parse(text: &str) -> Option<Dtype> {
        let word = spelling::squash(text);
        let bare = ["torch.", "jnp.", "np.", "nccl"].iter().find_map(|prefix| word.strip_prefix(prefix));
        Dtype::all().find(|dtype| dtype.spellings().any(|name| name == bare.unwrap_or(&word)))
    }
}
