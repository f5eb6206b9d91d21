//! Making connections: reaching a peer, proving the key, and handing the link to the core.

mod connect;
pub(super) mod handshake;
mod tcp_acceptor;

pub(super) use connect::connect;
pub(super) use tcp_acceptor::TcpAcceptor;
