//! On a loopback port without TLS, each connection is marked with whether its user is trusted.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tonic::transport::server::{Connected, TcpIncoming};

use crate::{local_user, security::LocalCaller};

const CONCURRENT_LOOKUPS: usize = 64;

pub(super) fn identify(incoming: TcpIncoming) -> impl Stream<Item = io::Result<Identified>> {
    let identify = |connection: io::Result<TcpStream>| async move {
        let stream = connection?;
        let caller = local_user::caller(&stream).await;
        Ok(Identified { stream, caller })
    };
    incoming.map(identify).buffer_unordered(CONCURRENT_LOOKUPS)
}

pub(super) struct Identified {
    stream: TcpStream,
    caller: LocalCaller,
}

impl Connected for Identified {
    type ConnectInfo = LocalCaller;

    fn connect_info(&self) -> LocalCaller {
        self.caller
    }
}

impl AsyncRead for Identified {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Identified {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
