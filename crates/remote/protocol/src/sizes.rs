//! The table's expressions for sizes in bytes. One that overflows is larger than any memory.

/// `count` elements of `size` bytes.
pub fn times(count: impl TryInto<usize>, size: usize) -> usize {
    count.try_into().map_or(usize::MAX, |count| count.saturating_mul(size))
}

/// From the first byte of the first row to the last byte of the last.
pub fn extent(width: usize, height: usize, pitch: usize) -> usize {
    if width == 0 || height == 0 { 0 } else { times(height - 1, pitch).saturating_add(width) }
}

/// One value of a `cudaDataType`.
pub fn element(kind: u32) -> usize {
    match kind {
        2 | 14 => 2,     // half, bfloat16
        1 | 4 | 11 => 8, // double; complex float and integer
        5 => 16,         // complex double
        _ => 4,
    }
}

/// `alpha` or `beta` of a product with this `cublasComputeType_t`, whose result is of this `cudaDataType`.
pub fn scale(compute: u32, result: u32) -> usize {
    let real = match compute {
        // Before CUDA 11 it was a data type, and cuBLAS still takes one.
        ..64 => return element(compute),
        64 | 65 => 2,
        70 | 71 | 79 => 8,
        _ => 4,
    };
    if matches!(result, 4 | 5) { 2 * real } else { real }
}
