//! A span's reference to its allocation.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use super::allocation::Allocation;

/// An `Arc<Allocation>` that is not counted if a buffer keeps the allocation anyway.
///
/// Counting takes two atomic instructions, which are a twentieth of a small GPU message's time. A clone is always counted.
pub(crate) struct AllocationRef {
    allocation: ManuallyDrop<Arc<Allocation>>,
    /// A whole word: moves that straddle fresh stores stall.
    count: usize,
}

impl AllocationRef {
    /// # Safety
    /// The allocation outlives every use of the result. Dropping that is no use.
    #[inline(always)]
    pub unsafe fn uncounted(allocation: &Arc<Allocation>) -> Self {
        // SAFETY: the copy is never dropped, and the caller vouches for its uses.
        Self { allocation: ManuallyDrop::new(unsafe { std::ptr::read(allocation) }), count: 0 }
    }

    #[inline(always)]
    pub fn into_arc(mut self) -> Arc<Allocation> {
        match std::mem::take(&mut self.count) {
            0 => Arc::clone(&self),
            // SAFETY: its count passes to the result, so the drop leaves the field alone.
            _ => unsafe { ManuallyDrop::take(&mut self.allocation) },
        }
    }
}

impl From<Arc<Allocation>> for AllocationRef {
    #[inline(always)]
    fn from(allocation: Arc<Allocation>) -> Self {
        Self { allocation: ManuallyDrop::new(allocation), count: 1 }
    }
}

impl Clone for AllocationRef {
    #[inline]
    fn clone(&self) -> Self {
        Arc::clone(self).into()
    }
}

impl Deref for AllocationRef {
    type Target = Arc<Allocation>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Allocation> {
        &self.allocation
    }
}

impl Drop for AllocationRef {
    #[inline(always)]
    fn drop(&mut self) {
        if self.count != 0 {
            // SAFETY: it is counted, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.allocation) }
        }
    }
}

#[test]
fn an_uncounted_reference_adds_no_count_and_what_is_made_from_it_does() {
    let class = crate::cuda::pointer::Class::Pageable;
    // SAFETY: it has no bytes.
    let allocation = Arc::new(unsafe { Allocation::mapped(None, class, 0, (0, Box::new(|| {}))) });
    // SAFETY: the allocation lives to the end.
    let uncounted = || unsafe { AllocationRef::uncounted(&allocation) };
    let first = uncounted();
    assert_eq!(Arc::strong_count(&allocation), 1);
    let made = (first.clone(), first.clone().into_arc(), uncounted().into_arc());
    assert_eq!(Arc::strong_count(&allocation), 4);
    drop((first, made));
    assert_eq!(Arc::strong_count(&allocation), 1);
}
