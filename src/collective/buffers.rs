//! What a collective can read and write.

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut};

use crate::memory::{Borrows, Description, Items, gpu_span, host_span, ready_to_read, ready_to_write};
use crate::{DeviceBuffer, Error, PinnedBuffer, RecvBuffer, Result, SendBuffer, SharedBuffer};

/// When a collective touches its memory. Like the other types here it is public only in name, which seals the traits.
pub enum Timing<'a> {
    /// Until it ends, which the caller sees.
    Request,
    Stream(Borrows<'a>),
    Graph,
}

pub struct Side {
    pub(super) memory: Description,
    pub(super) items: Items,
}

/// Whatever keeps a buffer's memory, unless that is borrowed.
pub type Owner = Option<Box<dyn Send>>;

/// Memory that a collective reads: any [`SendBuffer`], or a reference to a `Vec`, an array or one of cudarc's or gpulane's
/// buffers. Only gpulane can implement it.
pub trait CollectiveInput {
    #[doc(hidden)]
    fn input<'a>(&'a mut self, timing: &mut Timing<'a>) -> Result<Side>;
    #[doc(hidden)]
    fn into_owner(self) -> Owner;
}

/// Memory that a collective writes: any [`RecvBuffer`], or a mutable reference to a slice, a `Vec`, an array or one of
/// cudarc's or gpulane's buffers. Only gpulane can implement it.
pub trait CollectiveOutput {
    #[doc(hidden)]
    fn output<'a>(&'a mut self, timing: &mut Timing<'a>) -> Result<Side>;
    #[doc(hidden)]
    fn into_owner(self) -> Owner;
}

/// The memory of a collective: one [`CollectiveOutput`], to work in place, or a pair of a [`CollectiveInput`] and a
/// `CollectiveOutput`.
///
/// It must be contiguous, and either on the host at all ranks or on each rank's own GPU. Only gpulane can implement it.
pub trait Buffers {
    /// The input, unless it works in place, and the output.
    #[doc(hidden)]
    fn sides<'a>(&'a mut self, timing: &mut Timing<'a>) -> Result<(Option<Side>, Side)>;
    #[doc(hidden)]
    fn into_owners(self) -> [Owner; 2];
}

impl<O: CollectiveOutput> Buffers for O {
    fn sides<'a>(&'a mut self, timing: &mut Timing<'a>) -> Result<(Option<Side>, Side)> {
        Ok((None, self.output(timing)?))
    }

    fn into_owners(self) -> [Owner; 2] {
        [None, self.into_owner()]
    }
}

impl<I: CollectiveInput, O: CollectiveOutput> Buffers for (I, O) {
    fn sides<'a>(&'a mut self, timing: &mut Timing<'a>) -> Result<(Option<Side>, Side)> {
        Ok((Some(self.0.input(timing)?), self.1.output(timing)?))
    }

    fn into_owners(self) -> [Owner; 2] {
        [self.0.into_owner(), self.1.into_owner()]
    }
}

impl<B: SendBuffer> CollectiveInput for B {
    fn input<'a>(&'a mut self, _: &mut Timing<'a>) -> Result<Side> {
        Ok(Side { memory: self.source_exclusive()?, items: self.items() })
    }

    fn into_owner(self) -> Owner {
        Some(Box::new(self))
    }
}

impl<B: RecvBuffer> CollectiveOutput for B {
    fn output<'a>(&'a mut self, _: &mut Timing<'a>) -> Result<Side> {
        Ok(Side { memory: self.sink()?, items: self.items() })
    }

    fn into_owner(self) -> Owner {
        Some(Box::new(self))
    }
}

fn on_host<T: 'static>(items: *const T, count: usize, timing: &Timing) -> Result<Side> {
    let Timing::Request = timing else {
        return Err(Error::invalid(
            "a collective on a stream cannot borrow host memory; wait for it instead",
        ));
    };
    Ok(Side { memory: Description::borrowed(host_span(items, count)), items: Items::of::<T>(false) })
}

fn read_host<T: 'static>(items: &[T], timing: &Timing) -> Result<Side> {
    on_host(items.as_ptr(), items.len(), timing)
}

fn write_host<T: 'static>(items: &mut [T], timing: &Timing) -> Result<Side> {
    on_host(items.as_mut_ptr(), items.len(), timing)
}

fn outlived() -> Error {
    Error::invalid("a graph would outlive a borrowed buffer; register it, and capture a slice of the region")
}

fn read_gpu<'a, T: 'static>(slice: &'a impl DevicePtr<T>, timing: &mut Timing<'a>) -> Result<Side> {
    let span = match timing {
        Timing::Request => gpu_span(ready_to_read(slice)?, slice.num_bytes()),
        Timing::Stream(borrows) => borrows.add(slice.num_bytes(), |stream| slice.device_ptr(stream)),
        Timing::Graph => Err(outlived()),
    };
    Ok(Side { memory: Description::borrowed(span?), items: Items::of::<T>(true) })
}

fn write_gpu<'a, T: 'static>(slice: &'a mut impl DevicePtrMut<T>, timing: &mut Timing<'a>) -> Result<Side> {
    let span = match timing {
        Timing::Request => gpu_span(ready_to_write(slice)?, slice.num_bytes()),
        Timing::Stream(borrows) => borrows.add(slice.num_bytes(), |stream| slice.device_ptr_mut(stream)),
        Timing::Graph => Err(outlived()),
    };
    Ok(Side { memory: Description::borrowed(span?), items: Items::of::<T>(true) })
}

macro_rules! references {
    ($trait:ident::$method:ident, $describe:ident: $($(const $n:ident)? => $type:ty),*) => {$(
        impl<T: Pod $(, const $n: usize)?> $trait for $type {
            fn $method<'a>(&'a mut self, timing: &mut Timing<'a>) -> Result<Side> {
                $describe(*self, timing)
            }

            fn into_owner(self) -> Owner {
                None
            }
        }
    )*};
}

// `&'static [T]` is a `SendBuffer`, so no other `&[T]` can be here.
references!(CollectiveInput::input, read_host: => &Vec<T>, const N => &[T; N], => &PinnedBuffer<T>, => &SharedBuffer<T>);
references!(CollectiveInput::input, read_gpu: => &CudaSlice<T>, => &CudaView<'_, T>, => &DeviceBuffer<T>);
references!(CollectiveOutput::output, write_host:
    => &mut [T], => &mut Vec<T>, const N => &mut [T; N], => &mut PinnedBuffer<T>, => &mut SharedBuffer<T>);
references!(CollectiveOutput::output, write_gpu: => &mut CudaSlice<T>, => &mut CudaViewMut<'_, T>, => &mut DeviceBuffer<T>);
