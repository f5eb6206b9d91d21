//! Modules. CUDA's calls take one without its length, so both ends read that from the module itself.

use sha2::{Digest, Sha256};

/// What starts a fat binary. Its header's size follows at byte 6, and the size of the rest at byte 8.
const FATBIN: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
const ELF: &[u8] = b"\x7fELF";
/// `SHT_NOBITS`: a section that takes no room in the file.
const NO_BITS: u64 = 8;

/// The length of a fat binary or a cubin. `read` gives some bytes at an offset, if the module has them.
pub fn binary_len<'a>(read: impl Fn(usize, usize) -> Option<&'a [u8]>) -> Option<usize> {
    let number = |at: u64, len| {
        read(at.try_into().ok()?, len)
            .map(|bytes| bytes.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    };
    let end = match read(0, 4)? {
        FATBIN => number(6, 2)?.checked_add(number(8, 8)?)?,
        ELF => {
            let (programs, sections) = (number(0x20, 8)?, number(0x28, 8)?);
            let (section_size, section_count) = (number(0x3A, 2)?, number(0x3C, 2)?);
            let mut end = programs.checked_add(number(0x36, 2)? * number(0x38, 2)?)?;
            end = end.max(sections.checked_add(section_size * section_count)?);
            for section in (0..section_count).map(|index| sections + index * section_size) {
                // NVIDIA's own kinds of section for shared and local memory have a size but no bytes either.
                let is_stored = !matches!(number(section.checked_add(4)?, 4)?, NO_BITS | 0x7000_0000..);
                let stop =
                    number(section.checked_add(24)?, 8)?.checked_add(number(section.checked_add(32)?, 8)?)?;
                end = if is_stored { end.max(stop) } else { end };
            }
            end
        }
        _ => return None,
    };
    end.try_into().ok()
}

/// Whether the driver will stay within `image`, with a zero after it, as far as its outer headers say.
pub fn is_whole(image: &[u8]) -> bool {
    let read = |at: usize, len| image.get(at..at.checked_add(len)?);
    match read(0, 4) {
        Some(FATBIN | ELF) => binary_len(read).is_some_and(|len| len <= image.len()),
        // A wrapper of a fat binary holds a pointer, which the driver would follow.
        _ => !is_wrapper(image),
    }
}

/// Whether it starts as nvcc's `__fatBinC_Wrapper_t`, which has the fat binary's address at byte 8.
pub fn is_wrapper(start: &[u8]) -> bool {
    start.starts_with(&0x4662_43B1_u32.to_le_bytes())
}

/// What a server knows a module by.
pub fn digest(image: &[u8]) -> [u8; 32] {
    Sha256::digest(image).into()
}
