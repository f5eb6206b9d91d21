//! Layouts.

use gpulane::Layout;

use crate::arguments::{array, create};
use crate::status::{Result, call, destroy, gpulane_status_t, invalid};

/// An ordered list of byte ranges within a buffer or a region. The two ends may cut the same bytes differently.
pub struct gpulane_layout_t(pub(crate) Layout);

/// The ranges that two arrays describe.
///
/// # Safety
/// Unless it is null, each has `count` items that last for `'a`.
pub(crate) unsafe fn ranges<'a>(
    offsets: *const usize,
    sizes: *const usize,
    count: usize,
) -> Result<impl Iterator<Item = std::ops::Range<usize>> + 'a> {
    // SAFETY: the caller vouches for them.
    let pairs = unsafe {
        array(offsets, count, "offsets", Layout::MAX_PIECES)?.iter().zip(array(
            sizes,
            count,
            "sizes",
            Layout::MAX_PIECES,
        )?)
    };
    if let Some(nth) = pairs.clone().position(|(offset, &size)| offset.checked_add(size).is_none()) {
        return Err(invalid(format_args!("range {nth} ends past the largest address")));
    }
    Ok(pairs.map(|(&offset, &size)| offset..offset + size))
}

/// Makes `rows` ranges of `width` bytes, the first at `offset` and each `pitch` bytes after the one before. All of them
/// come `planes` times, `plane_pitch` bytes apart: give 1 and 0 for two dimensions.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_layout_strided(
    offset: usize,
    width: usize,
    rows: usize,
    pitch: usize,
    planes: usize,
    plane_pitch: usize,
    layout: Option<&mut *mut gpulane_layout_t>,
) -> gpulane_status_t {
    call(|| {
        create(layout, "layout", || {
            if (rows > 1 && pitch < width) || (planes > 1 && plane_pitch < width) {
                return Err(invalid(
                    "the ranges would overlap: a pitch, which counts bytes, is less than `width`",
                ));
            }
            Ok(gpulane_layout_t(Layout::strided(offset, width, rows, pitch)?.repeated(planes, plane_pitch)?))
        })
    })
}

/// Makes a layout of any ranges, up to 1,048,576.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_layout_pieces(
    offsets: *const usize,
    sizes: *const usize,
    count: usize,
    layout: Option<&mut *mut gpulane_layout_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    let make = || Ok(gpulane_layout_t(Layout::pieces(unsafe { ranges(offsets, sizes, count) }?)?));
    call(|| create(layout, "layout", make))
}

/// The requests and plans that use it go on.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_layout_destroy(layout: Option<Box<gpulane_layout_t>>) -> gpulane_status_t {
    destroy(layout)
}
