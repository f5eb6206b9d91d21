//! Copying a few bytes without a call.

/// Copies `bytes` to `to`.
///
/// # Safety
/// `to` has room for them, and does not overlap them.
#[inline(always)]
pub(crate) unsafe fn copy_bytes(bytes: &[u8], to: *mut u8) {
    /// The first `N` bytes and the last, which overlap unless there are twice as many.
    ///
    /// # Safety
    /// As `copy_bytes`, and there are at least `N` bytes.
    #[inline(always)]
    unsafe fn ends<const N: usize>(bytes: &[u8], to: *mut u8) {
        let last = bytes.len() - N;
        // SAFETY: there are at least `N` bytes at both sides.
        unsafe {
            to.copy_from_nonoverlapping(bytes.as_ptr(), N);
            to.add(last).copy_from_nonoverlapping(bytes.as_ptr().add(last), N);
        }
    }
    // SAFETY: the caller vouches for `to`, and each arm has between one and two times its width.
    unsafe {
        match bytes.len() {
            8..=16 => ends::<8>(bytes, to),
            0 => {}
            17..=32 => ends::<16>(bytes, to),
            33..=64 => ends::<32>(bytes, to),
            4..8 => ends::<4>(bytes, to),
            len => to.copy_from_nonoverlapping(bytes.as_ptr(), len),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_and_no_more() {
        let bytes = Vec::from_iter(1..=100);
        for len in 0..100 {
            let mut to = [0; 102];
            // SAFETY: there is room.
            unsafe { super::copy_bytes(&bytes[..len], to[1..].as_mut_ptr()) };
            assert_eq!(to[..], [&[0], &bytes[..len], &vec![0; 101 - len]].concat());
        }
    }
}
