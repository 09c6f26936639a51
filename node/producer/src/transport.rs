//! This module opens a socket to a broker, with TLS if that is asked for.

use std::net::IpAddr;
use std::pin::Pin;

use openssl::error::ErrorStack;
use openssl::ssl::Ssl;
use openssl::x509::X509VerifyResult;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use crate::{Address, Error, Result, Tls};

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub async fn connect(broker: &Address, tls: Option<&Tls>) -> Result<Box<dyn Stream>> {
    let unreachable = |cause: String| Error::Unreachable {
        broker: broker.clone(),
        cause,
    };
    let failed = |cause: String| Error::Tls {
        broker: broker.clone(),
        cause,
    };
    let socket = TcpStream::connect((&*broker.host, broker.port)).await;
    let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
    let socket = socket.map_err(|error| unreachable(error.to_string()))?;
    let Some(tls) = tls else {
        return Ok(Box::new(socket));
    };
    let stream = session(tls, &broker.host).and_then(|session| SslStream::new(session, socket));
    let mut stream = stream.map_err(|error| failed(error.to_string()))?;
    match Pin::new(&mut stream).connect().await {
        Ok(()) => Ok(Box::new(stream)),
        Err(_) if stream.ssl().verify_result() != X509VerifyResult::OK => Err(failed(format!(
            "its certificate is not trusted: {}",
            stream.ssl().verify_result()
        ))),
        Err(error) if error.ssl_error().is_some() => Err(failed(error.to_string())),
        Err(error) => Err(unreachable(format!("the TLS handshake was cut off: {error}"))),
    }
}

fn session(tls: &Tls, host: &str) -> Result<Ssl, ErrorStack> {
    let mut session = Ssl::new(&tls.context)?;
    let ip = host.parse::<IpAddr>().ok();
    if ip.is_none() {
        session.set_hostname(host)?;
    }
    if tls.verifies_host {
        match ip {
            Some(ip) => session.param_mut().set_ip(ip)?,
            None => session.param_mut().set_host(host)?,
        }
    }
    Ok(session)
}
