//! This module answers the server's requests for a password, until it is ready for queries.

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use tailrace_change::{Error, ErrorKind, Result};

use super::{Connection, Cursor};

const ACCEPTED: u32 = 0;
const CLEAR_TEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;
const OLDEST_VERSION: u32 = 14;

/// `binding` is the digest of the server's certificate.
pub async fn run(connection: &mut Connection, doing: &str, user: &str, binding: Option<Vec<u8>>) -> Result<()> {
    let host = connection.host.clone();
    let password = host.config().password.reveal("source.password")?;
    let unproven = |error| {
        host.unavailable(
            doing,
            format_args!("the server has not proven that it knows the password: {error}"),
        )
    };
    let mut scram = None::<ScramSha256>;
    loop {
        let frame = connection.next(doing).await?;
        let mut body = Cursor(&frame.body);
        match frame.tag {
            b'R' => {}
            b'S' => {
                if body.name() == Some("server_version") {
                    connection.version = major_version(body.name().unwrap_or_default());
                }
                continue;
            }
            b'Z' if scram.is_some() => return Err(host.unexpected(doing)),
            b'Z' if connection.version >= OLDEST_VERSION => return Ok(()),
            b'Z' => {
                let cause = format!("{} runs PostgreSQL {}", host.address, connection.version);
                return Err(Error::new(ErrorKind::Config, cause, "Upgrade it to 14 or later."));
            }
            b'E' => return Err(host.refused(doing, &frame.body).into()),
            _ => continue,
        }
        let writer = &mut connection.writer;
        match (body.u32(), &mut scram) {
            (Some(ACCEPTED), None) => {}
            (Some(CLEAR_TEXT), None) => {
                writer
                    .send(doing, |out| frontend::password_message(password.as_bytes(), out))
                    .await?
            }
            (Some(MD5), None) => {
                let salt = body.u32().ok_or_else(|| host.unexpected(doing))?.to_be_bytes();
                let hash = md5_hash(user.as_bytes(), password.as_bytes(), salt);
                writer
                    .send(doing, |out| frontend::password_message(hash.as_bytes(), out))
                    .await?;
            }
            (Some(SASL), None) => {
                let offers_binding = std::iter::from_fn(|| body.name()).any(|name| name == SCRAM_SHA_256_PLUS);
                let (mechanism, binding) = match binding.clone() {
                    Some(digest) if offers_binding => {
                        (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(digest))
                    }
                    Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                    None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                };
                let scram = scram.insert(ScramSha256::new(password.as_bytes(), binding));
                writer
                    .send(doing, |out| {
                        frontend::sasl_initial_response(mechanism, scram.message(), out)
                    })
                    .await?;
            }
            (Some(SASL_CONTINUE), Some(scram)) => {
                scram.update(body.0).map_err(unproven)?;
                writer
                    .send(doing, |out| frontend::sasl_response(scram.message(), out))
                    .await?;
            }
            (Some(SASL_FINAL), Some(begun)) => {
                begun.finish(body.0).map_err(unproven)?;
                scram = None;
            }
            _ => {
                let cause = host
                    .unavailable(doing, "it asks for a way to sign in that Tailrace lacks")
                    .cause;
                return Err(Error::new(
                    ErrorKind::Config,
                    cause,
                    "Give this role scram-sha-256 or cert in pg_hba.conf.",
                ));
            }
        }
    }
}

fn major_version(version: &str) -> u32 {
    let digits = version.split(|letter: char| !letter.is_ascii_digit()).next();
    digits.and_then(|digits| digits.parse().ok()).unwrap_or(0)
}
