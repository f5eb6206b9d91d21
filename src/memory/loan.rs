//! Lending borrowed memory to requests, for the length of a scope.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::buffer::{
    Description, RecvBuffer, SendBuffer, gpu_span, host_span, ready_to_read, ready_to_write,
};
use super::lender::Lender;
use super::span::Span;
use crate::Result;

/// Runs `work` with a [`Scope`] that lends slices and views to requests.
///
/// When `work` returns or panics, requests that still use a loan are cancelled, and this waits until nothing can
/// touch the memory. So it is safe to drop or forget them. Wait for those that matter inside the scope. A dropped
/// receive whose data is still moving gets up to 80 ms to keep that for the next, after which its sender fails.
///
/// ```
/// # let worker = gpulane::Context::host()?.worker()?;
/// # let endpoint = worker.connect(&worker.address()?)?;
/// let mut grid = [1u32, 2, 0, 0];
/// let (left, right) = grid.split_at_mut(2);
/// gpulane::scope(|scope| {
///     let received = worker.recv(7, scope.lend_mut(right));
///     endpoint.send(7, scope.lend(left)).wait()?;
///     received.wait()?;
///     Ok::<_, gpulane::Error>(())
/// })?;
/// assert_eq!(grid, [1, 2, 1, 2]);
/// # Ok::<(), gpulane::Error>(())
/// ```
///
/// Memory that may end before the scope cannot be lent:
///
/// ```compile_fail
/// # let worker = gpulane::Context::host().unwrap().worker().unwrap();
/// gpulane::scope(|scope| {
///     let mut short_lived = [0u8; 8];
///     std::mem::forget(worker.recv(7, scope.lend_mut(&mut short_lived)));
/// });
/// ```
pub fn scope<'env, R>(work: impl FnOnce(&Scope<'env>) -> R) -> R {
    work(&Scope { lender: Lender::scope(), _env: PhantomData })
}

/// Lends memory that outlives it. See [`scope`].
pub struct Scope<'env> {
    lender: Arc<Lender>,
    /// Invariant, so that the lifetime cannot shrink to that of a local.
    _env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'env> {
    fn loan(&self, span: Result<Span>) -> Loan {
        Loan { span, lender: self.lender.clone() }
    }

    /// Host memory to send from.
    pub fn lend<T: Pod>(&self, items: &'env [T]) -> Loan {
        self.loan(Ok(host_span(items.as_ptr(), items.len())))
    }

    /// Host memory to receive into.
    pub fn lend_mut<T: Pod>(&self, items: &'env mut [T]) -> LoanMut {
        LoanMut(self.loan(Ok(host_span(items.as_mut_ptr(), items.len()))))
    }

    /// A cudarc slice or view to send from, after the work that is now queued on its stream.
    pub fn lend_gpu<T>(&self, slice: &'env impl DevicePtr<T>) -> Loan {
        self.loan(ready_to_read(slice).and_then(|ready| gpu_span(ready, slice.num_bytes())))
    }

    /// A cudarc slice or view to receive into, after the work that is now queued on its stream.
    pub fn lend_gpu_mut<T: Pod>(&self, slice: &'env mut impl DevicePtrMut<T>) -> LoanMut {
        LoanMut(self.loan(ready_to_write(slice).and_then(|ready| gpu_span(ready, slice.num_bytes()))))
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.lender.close().into_iter().for_each(|borrower| borrower.give_back(&self.lender));
    }
}

/// Borrowed memory to send from. After its scope has ended, requests refuse it.
#[derive(Clone)]
pub struct Loan {
    span: Result<Span>,
    lender: Arc<Lender>,
}

/// Borrowed memory to receive into. After its scope has ended, requests refuse it.
#[derive(Debug)]
pub struct LoanMut(Loan);

impl SendBuffer for Loan {
    fn source(&self) -> Result<Description> {
        Ok(Description { lender: Some(self.lender.clone()), ..Description::borrowed(self.span.clone()?) })
    }
}

impl SendBuffer for LoanMut {
    fn source(&self) -> Result<Description> {
        self.0.source()
    }
}

impl RecvBuffer for LoanMut {
    fn sink(&mut self) -> Result<Description> {
        self.0.source()
    }
}

opaque_debug!(Loan, Scope<'_>);
