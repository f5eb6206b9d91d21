//! The three kinds of message behind one interface.

use anyhow::Result;
use gpulane::{Endpoint, RecvBuffer, RecvRequest, Request};

use super::wait;

const TAG: u64 = 1;

pub trait Channel: 'static {
    type Receiving<B: RecvBuffer>;
    /// Whether `post` returns before its message has been sent.
    const POSTS_AHEAD: bool = true;

    fn send<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Request<B>;
    fn post<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Result<Self::Receiving<B>>;
    fn finish<B: RecvBuffer>(request: Self::Receiving<B>) -> Result<B>;
}

pub struct Tagged;

impl Channel for Tagged {
    type Receiving<B: RecvBuffer> = RecvRequest<B>;

    #[inline(always)]
    fn send<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Request<B> {
        peer.send(TAG, buffer)
    }

    #[inline(always)]
    fn post<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Result<RecvRequest<B>> {
        Ok(peer.recv(TAG, buffer))
    }

    #[inline(always)]
    fn finish<B: RecvBuffer>(request: RecvRequest<B>) -> Result<B> {
        Ok(wait(request)?.0)
    }
}

pub struct Active;

impl Channel for Active {
    type Receiving<B: RecvBuffer> = RecvRequest<B>;
    const POSTS_AHEAD: bool = false;

    #[inline(always)]
    fn send<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Request<B> {
        peer.send_am(TAG, &[], buffer)
    }

    #[inline(always)]
    fn post<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Result<RecvRequest<B>> {
        Ok(peer.recv_am(TAG).wait()?.receive(buffer))
    }

    #[inline(always)]
    fn finish<B: RecvBuffer>(request: RecvRequest<B>) -> Result<B> {
        Tagged::finish(request)
    }
}

pub struct Stream;

impl Channel for Stream {
    type Receiving<B: RecvBuffer> = Request<B>;

    #[inline]
    fn send<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Request<B> {
        peer.write(buffer)
    }

    #[inline]
    fn post<B: RecvBuffer>(peer: &Endpoint, buffer: B) -> Result<Request<B>> {
        Ok(peer.read_exact(buffer))
    }

    #[inline]
    fn finish<B: RecvBuffer>(request: Request<B>) -> Result<B> {
        wait(request)
    }
}
