//! Reads the symbol tables of the loaded objects.
//!
//! `dlsym` cannot do this job: it does not see a library in local scope, which is where PyTorch puts
//! NCCL, and every `dl*` call discards a message that the job has yet to fetch from `dlerror`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;

use libc::{Elf64_Sym, dl_phdr_info};

use crate::base::forks;

const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_SONAME: u64 = 14;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

/// The program or a shared library. One exists only inside [`for_each`], while the loader's lock
/// keeps it mapped: that is what makes reading its tables sound.
pub struct LoadedObject<'a>(&'a dl_phdr_info);

/// Visits every loaded object in load order, the program first.
pub fn for_each(mut visit: impl FnMut(&LoadedObject)) {
    type Visit<'a> = &'a mut dyn FnMut(&LoadedObject);
    unsafe extern "C" fn callback(info: *mut dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `visit` is the closure below.
        unsafe { (*visit.cast::<Visit>())(&LoadedObject(&*info)) };
        0
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `callback` has the signature that the loader expects, and `visit` outlives the call.
    forks::without_forks(|| unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut visit).cast()) });
}

impl LoadedObject<'_> {
    /// From the start of its first segment to the end of its last.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.segments(libc::PT_LOAD).map(|segment| segment.start).min();
        start.unwrap_or(0)..self.segments(libc::PT_LOAD).map(|segment| segment.end).max().unwrap_or(0)
    }

    /// What the loader has added to the addresses in its file.
    pub fn bias(&self) -> usize {
        self.0.dlpi_addr as usize
    }

    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader's name for an object is a C string, empty for the program.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes()
    }

    /// The names by which another object can ask for this one.
    pub fn names(&self) -> Vec<Vec<u8>> {
        let path = self.path();
        let file = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
        self.strings(DT_SONAME).chain([path.to_vec(), file.to_vec()]).collect()
    }

    /// The libraries that it is linked with.
    pub fn needed(&self) -> Vec<Vec<u8>> {
        self.strings(DT_NEEDED).collect()
    }

    /// The address of the function `name`, if this object exports one.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        let (symbols, strings) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        self.symbols_to_search(name)?.find_map(|index| {
            // SAFETY: the object's hash table gave the index, and its symbol gives the name's offset.
            let (symbol, found) = unsafe {
                let symbol = &*symbols.add(index);
                (symbol, CStr::from_ptr(strings.add(symbol.st_name as usize)))
            };
            let defined = symbol.st_shndx != 0 && symbol.st_info & 0xf == STT_FUNC;
            (defined && found == name).then(|| self.0.dlpi_addr.wrapping_add(symbol.st_value) as usize)
        })
    }

    /// The part of the symbol table in which `name` must be, if it is there at all.
    fn symbols_to_search(&self, name: &CStr) -> Option<Range<usize>> {
        let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
            // SAFETY: a System V hash table starts with two words; the second counts the symbols.
            return Some(0..unsafe { *self.table::<u32>(DT_HASH)?.add(1) } as usize);
        };
        // SAFETY: a GNU hash table is four words of header, a Bloom filter of 64-bit words, the
        // buckets, and one word per hashed symbol. Each index below follows from those parts.
        let word = |index: usize| unsafe { *table.add(index) } as usize;
        let (bucket_count, first_hashed, buckets) = (word(0), word(1), 4 + 2 * word(2));
        let hash =
            name.to_bytes().iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()));
        let first = word(buckets + (hash as usize).checked_rem(bucket_count)?);
        if first == 0 || first < first_hashed {
            return None;
        }
        // The low bit of a symbol's word marks the last one of its bucket.
        let last = (first..).find(|symbol| word(buckets + bucket_count + symbol - first_hashed) & 1 != 0)?;
        Some(first..last + 1)
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: the loader gives the program headers with their count.
        let headers = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.0.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        })
    }

    /// The values of the dynamic section's entries with this tag.
    fn dynamic_entries(&self, tag: u64) -> impl Iterator<Item = u64> {
        let entries: &[[u64; 2]] = match self.segments(libc::PT_DYNAMIC).next() {
            // SAFETY: this segment is a mapped, aligned array of tags and values.
            Some(section) => unsafe { std::slice::from_raw_parts(section.start as _, section.len() / 16) },
            None => &[],
        };
        entries.iter().take_while(|entry| entry[0] != 0).filter(move |entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc relocates these entries in place, except in a read-only section such as the vDSO's.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let value = self.dynamic_entries(tag).next()?;
        let candidates = [value, value.wrapping_add(self.0.dlpi_addr)].map(|address| address as usize);
        let mapped = |address: &usize| self.segments(libc::PT_LOAD).any(|segment| segment.contains(address));
        candidates.into_iter().find(mapped).map(|address| address as *const T)
    }

    fn strings(&self, tag: u64) -> impl Iterator<Item = Vec<u8>> {
        let strings = self.table::<c_char>(DT_STRTAB);
        self.dynamic_entries(tag).filter_map(move |offset| {
            // SAFETY: with these tags, the value is the offset of a C string in the string table.
            Some(unsafe { CStr::from_ptr(strings?.add(offset as usize)) }.to_bytes().to_vec())
        })
    }
}
