//! Reads the symbol tables of the loaded objects.
//!
//! `dlsym` cannot be used instead. It does not see a library that was loaded with `RTLD_LOCAL`, as PyTorch's NCCL is.
//! And every `dl*` call discards any message that the job has yet to fetch from `dlerror`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;

use libc::{Elf64_Sym, dl_phdr_info};

use crate::base::forks;

const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_SONAME: u64 = 14;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const STT_OBJECT: u8 = 1;
const STT_FUNC: u8 = 2;
/// The bits of a symbol's `st_info` that hold its type.
const SYMBOL_TYPE_MASK: u8 = 0xf;
const SHN_UNDEF: u16 = 0;

/// An `Elf64_Dyn`: one entry of an object's dynamic section.
#[repr(C)]
struct DynamicEntry {
    tag: u64,
    value: u64,
}

/// The program or a shared library, as the dynamic loader has mapped it. A value of this type exists only inside
/// [`for_each`], while the loader's lock keeps the object mapped. That is what makes reading the object's tables sound.
pub struct LoadedObject<'a>(&'a dl_phdr_info);

/// Visits every loaded object in load order, the program first.
pub fn for_each(mut visit: impl FnMut(&LoadedObject)) {
    type Visit<'a> = &'a mut dyn FnMut(&LoadedObject);
    /// Passes one loaded object to the closure `visit`. Returning 0 tells `dl_iterate_phdr` to go on.
    unsafe extern "C" fn callback(info: *mut dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the dynamic loader passes a valid `info`. `visit` is the data pointer that `for_each` gave to
        // `dl_iterate_phdr`, and points to `for_each`'s closure.
        unsafe { (*visit.cast::<Visit>())(&LoadedObject(&*info)) };
        0
    }
    let mut visit: Visit = &mut visit;
    // `dl_iterate_phdr` holds the loader's lock, which a child that was forked meanwhile would find held for ever.
    // SAFETY: `callback` has the signature that the loader expects, and `visit` outlives the call.
    forks::without_forks(|| unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut visit).cast()) });
}

/// Returns the hash under which a GNU hash table files `name`. The ELF format fixes its constants.
fn gnu_hash(name: &CStr) -> u32 {
    name.to_bytes().iter().fold(5381, |hash: u32, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()))
}

impl LoadedObject<'_> {
    /// Returns the addresses that the object occupies, from the start of its first segment to the end of its last.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.segments(libc::PT_LOAD).map(|segment| segment.start).min();
        let end = self.segments(libc::PT_LOAD).map(|segment| segment.end).max();
        start.unwrap_or(0)..end.unwrap_or(0)
    }

    /// Returns the offset that the loader has added to the addresses in the object's file.
    pub fn bias(&self) -> usize {
        self.0.dlpi_addr as usize
    }

    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader's name for an object is a C string, empty for the program.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes()
    }

    /// Returns the names by which another object can depend on this object: its soname, its path and its file name.
    pub fn names(&self) -> Vec<Vec<u8>> {
        let path = self.path();
        let file = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
        self.strings(DT_SONAME).chain([path.to_vec(), file.to_vec()]).collect()
    }

    /// Returns the names of the libraries that the object is linked with.
    pub fn needed(&self) -> Vec<Vec<u8>> {
        self.strings(DT_NEEDED).collect()
    }

    /// The address of the function `name`, if this object exports one.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        self.symbol(name, STT_FUNC)
    }

    /// The address of the variable `name`, if this object exports one.
    pub fn variable(&self, name: &CStr) -> Option<usize> {
        self.symbol(name, STT_OBJECT)
    }

    fn symbol(&self, name: &CStr, symbol_type: u8) -> Option<usize> {
        let symbols = self.table::<Elf64_Sym>(DT_SYMTAB)?;
        let strings = self.table::<c_char>(DT_STRTAB)?;
        // The object's ELF hash table narrows the search to some indices of its symbol table.
        self.symbols_to_search(name)?.find_map(|index| {
            // SAFETY: the index comes from the object's own hash table, so it lies inside the symbol table.
            let symbol = unsafe { &*symbols.add(index) };
            // SAFETY: a symbol's `st_name` is the offset of a C string in the object's string table.
            let found = unsafe { CStr::from_ptr(strings.add(symbol.st_name as usize)) };
            let defined = symbol.st_shndx != SHN_UNDEF && symbol.st_info & SYMBOL_TYPE_MASK == symbol_type;
            // `dlpi_addr` is the offset at which the object was loaded.
            (defined && found == name).then(|| self.0.dlpi_addr.wrapping_add(symbol.st_value) as usize)
        })
    }

    /// Returns the indices of the symbol table among which `name` must be, if the object has it at all. With a GNU hash
    /// table those are the symbols of one bucket, and with an older System V table they are all symbols.
    ///
    /// ```text
    /// A GNU hash table, in 32-bit words:
    /// | bucket count | first hashed symbol | Bloom size n | shift | 2n of Bloom filter | buckets | chain |
    ///
    /// buckets[hash % bucket count] is the index of the bucket's first symbol. The chain has a word for each hashed symbol.
    /// ```
    fn symbols_to_search(&self, name: &CStr) -> Option<Range<usize>> {
        let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
            // SAFETY: a System V hash table starts with two words; the second counts the symbols.
            return Some(0..unsafe { *self.table::<u32>(DT_HASH)?.add(1) } as usize);
        };
        // SAFETY: a GNU hash table is four words of header, a Bloom filter of 64-bit words, the
        // buckets, and one word per hashed symbol. Each index below follows from those parts.
        let word = |index: usize| unsafe { *table.add(index) } as usize;
        const HEADER_WORDS: usize = 4;
        let bucket_count = word(0);
        let first_hashed = word(1);
        let buckets_start = HEADER_WORDS + 2 * word(2);
        let chain_start = buckets_start + bucket_count;
        let bucket = (gnu_hash(name) as usize).checked_rem(bucket_count)?;
        let first = word(buckets_start + bucket);
        // An empty bucket holds 0.
        if first == 0 || first < first_hashed {
            return None;
        }
        // The low bit of a symbol's word in the chain marks the last symbol of a bucket.
        let last = (first..).find(|symbol| word(chain_start + symbol - first_hashed) & 1 != 0)?;
        Some(first..last + 1)
    }

    /// Returns the addresses in memory of each of the object's segments whose ELF type is `kind`.
    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: the loader gives the program headers with their count.
        let headers = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.0.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        })
    }

    /// Returns the value of each entry of the object's dynamic section that has this `tag`.
    fn dynamic_entries(&self, tag: u64) -> impl Iterator<Item = u64> {
        let entries: &[DynamicEntry] = match self.segments(libc::PT_DYNAMIC).next() {
            // SAFETY: the dynamic segment is a mapped, aligned array of tags and values.
            Some(section) => unsafe {
                std::slice::from_raw_parts(section.start as _, section.len() / size_of::<DynamicEntry>())
            },
            None => &[],
        };
        let in_use = entries.iter().take_while(|entry| entry.tag != DT_NULL);
        in_use.filter(move |entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// Returns the address of the table that the dynamic section names under `tag`. glibc adds the load offset to such
    /// entries in place, except in a read-only section such as the vDSO's. So the value is used as it is if it points
    /// into the object, and otherwise with the load offset added.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let value = self.dynamic_entries(tag).next()?;
        let candidates = [value, value.wrapping_add(self.0.dlpi_addr)].map(|address| address as usize);
        let mapped = |address: &usize| self.segments(libc::PT_LOAD).any(|segment| segment.contains(address));
        candidates.into_iter().find(mapped).map(|address| address as *const T)
    }

    /// Returns the text of each entry of the dynamic section that has this `tag`, which must be `DT_NEEDED` or
    /// `DT_SONAME`.
    fn strings(&self, tag: u64) -> impl Iterator<Item = Vec<u8>> {
        let strings = self.table::<c_char>(DT_STRTAB);
        self.dynamic_entries(tag).filter_map(move |offset| {
            // SAFETY: for `DT_NEEDED` and `DT_SONAME`, the entry's value is the offset of a C string in the string
            // table.
            Some(unsafe { CStr::from_ptr(strings?.add(offset as usize)) }.to_bytes().to_vec())
        })
    }
}
