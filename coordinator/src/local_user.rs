//! This module finds out who is at the other end of a connection on loopback. Without TLS, a node trusts only its own
//! user and root: as callers, and as the nodes that it calls, since a false leader could give it any pipeline.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    os::{fd::AsFd, unix::fs::MetadataExt},
    time::Duration,
};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::sleep};
use tonic::transport::{Channel, Endpoint};
use tower::service_fn;

use crate::{blocking, security::LocalCaller};

const ROOT: u32 = 0;
/// The kernel lists its sockets in these files. The second is absent without IPv6.
const LISTS: [&str; 2] = ["/proc/self/net/tcp", "/proc/self/net/tcp6"];
/// A list that changes while it is read may leave a socket out, and a server's socket has no owner until it is accepted.
const PAUSES_MILLIS: [u64; 7] = [0, 2, 10, 50, 200, 500, 1000];

pub(crate) fn ensure_users_are_known() -> anyhow::Result<()> {
    fs::metadata(LISTS[0]).map(drop).with_context(|| {
        format!(
            "cannot read {}, which tells who calls this node; use --tls-dir, or pass --insecure",
            LISTS[0]
        )
    })
}

/// This function returns whether `HOST` or `HOST:PORT` is this machine, whatever DNS says.
pub fn is_loopback(address: &str) -> bool {
    let Ok(authority) = address.parse::<tonic::codegen::http::uri::Authority>() else {
        return false;
    };
    let host = authority.host().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// Any user can listen on the port of a node that is down. So on loopback this channel connects only to a port of this
/// process's user, of root, or of the user `also`.
pub fn channel_to_trusted_user(endpoint: &Endpoint, also: Option<u32>) -> Channel {
    let address = endpoint.uri().authority().map(ToString::to_string).unwrap_or_default();
    endpoint.connect_with_connector_lazy(service_fn(move |_| connect(address.clone(), also)))
}

async fn connect(address: String, also: Option<u32>) -> io::Result<TokioIo<TcpStream>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    if stream.peer_addr()?.ip().to_canonical().is_loopback() {
        let (own, other) = users(&stream).await?;
        let other = other.ok_or_else(|| io::Error::other("the process on that port takes no calls"))?;
        if !is_trusted(own, other) && Some(other) != also {
            return Err(io::Error::other(format!(
                "that port belongs to another user ({other}); without TLS, nodes must run as one user, who owns the token files"
            )));
        }
    }
    Ok(TokioIo::new(stream))
}

pub(crate) async fn caller(stream: &TcpStream) -> LocalCaller {
    let users = users(stream).await;
    LocalCaller {
        is_trusted: matches!(users, Ok((own, Some(other))) if is_trusted(own, other)),
        user: users.ok().and_then(|(_, other)| other),
    }
}

fn is_trusted(own: u32, other: u32) -> bool {
    other == own || other == ROOT
}

/// This function returns the owners of this end and of the other.
async fn users(stream: &TcpStream) -> io::Result<(u32, Option<u32>)> {
    let own = File::from(stream.as_fd().try_clone_to_owned()?).metadata()?.uid();
    let (here, there) = (canonical(stream.local_addr()?), canonical(stream.peer_addr()?));
    for pause in PAUSES_MILLIS {
        sleep(Duration::from_millis(pause)).await;
        match blocking::spawn(move || find(there, here)).await? {
            Some(socket) if socket.is_open => return Ok((own, Some(socket.user))),
            Some(socket) if !socket.is_established => break,
            _ => {}
        }
    }
    Ok((own, None))
}

#[derive(Debug, PartialEq)]
struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    user: u32,
    is_established: bool,
    /// A process holds the socket. The kernel lists any other as root's, such as one whose owner has written and closed
    /// it.
    is_open: bool,
}

fn find(local: SocketAddr, remote: SocketAddr) -> Option<Socket> {
    let lists = LISTS.into_iter().filter_map(|path| File::open(path).ok());
    let lines = lists.flat_map(|list| BufReader::new(list).lines().map_while(Result::ok));
    lines
        .filter_map(|line| parse_socket(&line))
        .find(|socket| socket.local == local && socket.remote == remote)
}

fn parse_socket(line: &str) -> Option<Socket> {
    const ESTABLISHED: &str = "01";
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, user, _, inode, ..] = fields[..] else {
        return None;
    };
    Some(Socket {
        local: parse_address(local)?,
        remote: parse_address(remote)?,
        user: user.parse().ok()?,
        is_established: state == ESTABLISHED,
        is_open: inode != "0",
    })
}

/// The address is written as words of 32 bits, each in the machine's own byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(
            u32::from_str_radix(words.get(start..start + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn each_end_knows_the_others_user_until_that_end_is_closed() {
        let me = tempfile::tempfile().unwrap().metadata().unwrap().uid();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        assert_eq!(users(&server).await.unwrap(), (me, Some(me)));
        assert_eq!(users(&client).await.unwrap(), (me, Some(me)));

        drop(client);
        assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
        assert!(
            !caller(&server).await.is_trusted,
            "a closed socket was taken for root's"
        );
    }

    #[test]
    fn a_socket_of_another_user_is_not_trusted_in_either_family() {
        let word = |bytes| format!("{:08X}", u32::from_ne_bytes(bytes));
        let plain = word([127, 0, 0, 1]);
        let mapped = format!("{:016}{}{plain}", 0, word([0, 0, 255, 255]));
        for ip in [plain, mapped] {
            let line = format!("7: {ip}:9C40 {ip}:1CE8 01 00000000:00000000 00:00000000 00000000  1001  0 368 1 0 20");
            let socket = parse_socket(&line).unwrap();
            assert_eq!(
                [socket.local, socket.remote].map(|it| it.to_string()),
                ["127.0.0.1:40000", "127.0.0.1:7400"]
            );
            assert!(is_trusted(1001, socket.user));
            assert!(!is_trusted(1000, socket.user) && !is_trusted(ROOT, socket.user));
        }
        assert!(is_trusted(1000, ROOT));
    }
}
