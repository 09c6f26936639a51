//! A proxy in front of each node's port counts the bytes between nodes.

use std::{
    io,
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    task::JoinSet,
};

static BYTES: AtomicU64 = AtomicU64::new(0);

/// This function returns the bytes that have passed through all proxies, in both directions.
pub fn bytes() -> u64 {
    BYTES.load(Relaxed)
}

/// The proxy's connections end when it is dropped.
pub async fn proxy(listener: TcpListener, node: SocketAddr) {
    let mut connections = JoinSet::new();
    while let Ok((caller, _)) = listener.accept().await {
        connections.spawn(relay(caller, node));
        while connections.try_join_next().is_some() {}
    }
}

async fn relay(mut caller: TcpStream, node: SocketAddr) -> io::Result<()> {
    let mut callee = TcpStream::connect(node).await?;
    caller.set_nodelay(true).and(callee.set_nodelay(true))?;
    let ((from_caller, to_caller), (from_callee, to_callee)) = (caller.split(), callee.split());
    tokio::select! {
        ended = copy(from_caller, to_callee) => ended,
        ended = copy(from_callee, to_caller) => ended,
    }
}

async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(32 << 10);
    while from.read_buf(&mut buffer).await? > 0 {
        BYTES.fetch_add(buffer.len() as u64, Relaxed);
        to.write_all(&buffer).await?;
        buffer.clear();
    }
    Ok(())
}
