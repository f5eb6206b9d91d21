//! Keeping requests in flight.

use std::collections::VecDeque;

use anyhow::Result;

/// A sliding window: as soon as the oldest request `R` ends, its buffer `B` is posted again.
pub struct Window<B, R> {
    /// Between rounds, all the buffers, in their first order.
    pub idle: VecDeque<B>,
    flying: VecDeque<R>,
}

impl<B, R> Window<B, R> {
    /// A window as wide as there are buffers.
    pub fn new(buffers: impl Into<VecDeque<B>>) -> Self {
        let idle = buffers.into();
        Self { flying: VecDeque::with_capacity(idle.len()), idle }
    }

    /// Posts `count` requests and finishes them in order. `post` also gets the buffer's index.
    #[inline]
    pub fn run(
        &mut self,
        count: u64,
        mut post: impl FnMut(B, usize) -> Result<R>,
        finish: impl FnMut(R) -> Result<B>,
    ) -> Result<()> {
        self.open(count, &mut post)?;
        self.slide(count, post, finish)
    }

    /// The first half of `run`, which fills the window.
    #[inline]
    pub(crate) fn open(&mut self, count: u64, mut post: impl FnMut(B, usize) -> Result<R>) -> Result<()> {
        for (index, buffer) in self.idle.drain(..self.idle.len().min(count as usize)).enumerate() {
            self.flying.push_back(post(buffer, index)?);
        }
        Ok(())
    }

    /// The second half of `run`.
    #[inline]
    pub(crate) fn slide(
        &mut self,
        count: u64,
        mut post: impl FnMut(B, usize) -> Result<R>,
        mut finish: impl FnMut(R) -> Result<B>,
    ) -> Result<()> {
        let width = self.flying.len() + self.idle.len();
        let (mut unposted, mut index) = (count - self.flying.len() as u64, 0);
        while let Some(request) = self.flying.pop_front() {
            let buffer = finish(request)?;
            if unposted == 0 {
                self.idle.push_back(buffer);
            } else {
                self.flying.push_back(post(buffer, index)?);
                (unposted, index) = (unposted - 1, if index + 1 == width { 0 } else { index + 1 });
            }
        }
        self.idle.rotate_right((count % width as u64) as usize);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_of_any_length_posts_each_buffer_under_its_index_and_restores_their_order() {
        for count in 0..10 {
            let (mut window, mut posted) = (Window::new([0, 1, 2, 3]), Vec::new());
            let post = |buffer, index| {
                posted.push((buffer, index));
                Ok(buffer)
            };
            window.run(count as u64, post, Ok).unwrap();
            assert_eq!(posted, (0..count).map(|n| (n % 4, n % 4)).collect::<Vec<_>>());
            assert_eq!(window.idle, [0, 1, 2, 3]);
        }
    }
}
