//! This module sets the producer up from the settings that librdkafka's clients get, under the same names.

use std::sync::Arc;
use std::time::Duration;

use tailrace_change::{Error, ErrorKind, Result};
use tailrace_producer::{Address, Client, Codec, Compression, Config, KeyHash, Partitioner, Sasl, ScramDigest};

use crate::revealed::{RevealedSettings, usual_name};
use crate::tls::tls_of;
use crate::tokens::Tokens;
use crate::{ClientSettings, REQUEST_TIMEOUT};

/// Kafka aborts a transaction that is open for longer, so this bounds how long a lost writer can hold readers back.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);
const RECONNECT_BACKOFF: Duration = Duration::from_millis(20);
const BATCH_BYTES: usize = 512 << 10;
const DEFAULT_PORT: u16 = 9092;

/// These settings tuned librdkafka's producer, and nothing reads them.
const WITHOUT_EFFECT: &[&str] = &[
    "batch.num.messages",
    "delivery.timeout.ms",
    "enable.gapless.guarantee",
    "linger.ms",
    "message.copy.max.bytes",
    "message.send.max.retries",
    "message.timeout.ms",
    "produce.offset.report",
    "queue.buffering.backpressure.threshold",
    "queue.buffering.max.kbytes",
    "queue.buffering.max.messages",
    "queue.buffering.max.ms",
    "queuing.strategy",
    "retries",
    "sticky.partitioning.linger.ms",
];

pub struct ProducerClient {
    pub client: Arc<Client>,
    pub compression: Compression,
    pub partitioner: Partitioner,
    /// A batch holds at most this many bytes before it is compressed.
    pub batch_bytes: usize,
    pub transaction_timeout: Duration,
}

impl ProducerClient {
    /// This function reads files, and so blocks.
    pub(crate) fn new(
        pipeline: &str,
        brokers: &str,
        settings: &RevealedSettings,
        tokens: Option<Arc<Tokens>>,
    ) -> Result<Self> {
        let millis = |key| Ok::<_, Error>(settings.number(key)?.map(Duration::from_millis));
        let protocol = settings.word("security.protocol").unwrap_or_default();
        let bootstrap = addresses(brokers).map_err(|cause| {
            let cause = format!("{}.brokers {cause}", settings.section);
            Error::new(ErrorKind::Config, cause, "Give \"host:port,host:port\".")
        })?;
        let request_timeout = millis("request.timeout.ms")?.or(millis("socket.timeout.ms")?);
        let config = Config {
            bootstrap,
            client_id: settings
                .get("client.id")
                .map_or(format!("tailrace-{pipeline}"), String::from),
            tls: protocol.ends_with("ssl").then(|| tls_of(settings)).transpose()?,
            sasl: protocol
                .starts_with("sasl")
                .then(|| sasl(settings, tokens))
                .transpose()?,
            request_timeout: request_timeout.unwrap_or(REQUEST_TIMEOUT),
            reconnect_backoff: millis("reconnect.backoff.ms")?.unwrap_or(RECONNECT_BACKOFF),
        };
        Ok(Self {
            client: Client::new(config),
            compression: compression(settings)?,
            partitioner: partitioner(settings)?,
            batch_bytes: settings.number("batch.size")?.unwrap_or(BATCH_BYTES),
            transaction_timeout: millis("transaction.timeout.ms")?.unwrap_or(TRANSACTION_TIMEOUT),
        })
    }
}

impl ClientSettings {
    /// This method returns a warning that names the settings which have no effect, if there are any.
    pub fn unused_warning(&self, section: &str) -> Option<Error> {
        let keys = self.iter().map(|(key, _)| key);
        let unused = Vec::from_iter(keys.filter(|key| WITHOUT_EFFECT.contains(&usual_name(key))));
        (!unused.is_empty()).then(|| {
            Error::new(
                ErrorKind::Config,
                format!(
                    "these settings of [{section}.client] have no effect: {}",
                    unused.join(", ")
                ),
                format!("Remove them. {section}.commit_interval says how long records are gathered."),
            )
        })
    }
}

/// librdkafka also takes spaces between the addresses, a protocol before each, and a host without a port.
pub fn addresses(brokers: &str) -> Result<Vec<Address>, String> {
    let items = brokers.split([',', ' ']).map(str::trim).filter(|item| !item.is_empty());
    let parse = |item: &str| {
        let address = item.split_once("://").map_or(item, |(_, address)| address);
        let address = address.trim_end_matches('/');
        let (host, port) = match address.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, port.parse().ok()),
            _ => (address, Some(DEFAULT_PORT)),
        };
        let host = host.trim_matches(['[', ']']).to_owned();
        match port {
            Some(port) if !host.is_empty() => Ok(Address { host, port }),
            _ => Err(format!("holds {item:?}, which is no host and port")),
        }
    };
    let addresses = items.map(parse).collect::<Result<Vec<_>, _>>()?;
    if addresses.is_empty() {
        Err("is empty".into())
    } else {
        Ok(addresses)
    }
}

fn sasl(settings: &RevealedSettings, tokens: Option<Arc<Tokens>>) -> Result<Sasl> {
    let key = "sasl.mechanism";
    let account = || {
        Ok::<_, Error>((
            settings.required("sasl.username")?.into(),
            settings.required("sasl.password")?.into(),
        ))
    };
    let scram = |digest| account().map(|(user, password)| Sasl::Scram { digest, user, password });
    match settings.required(key)? {
        "PLAIN" => account().map(|(user, password)| Sasl::Plain { user, password }),
        "SCRAM-SHA-256" => scram(ScramDigest::Sha256),
        "SCRAM-SHA-512" => scram(ScramDigest::Sha512),
        "OAUTHBEARER" => match tokens {
            Some(tokens) => Ok(Sasl::OAuthBearer(tokens)),
            None => Err(settings.invalid("sasl.oauthbearer.token.endpoint.url", "is missing")),
        },
        _ => Err(settings.invalid(key, "must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER")),
    }
}

fn compression(settings: &RevealedSettings) -> Result<Compression> {
    let key = "compression.type";
    let codec = match settings.word(key).as_deref() {
        None | Some("lz4" | "inherit") => Codec::Lz4,
        Some("none") => Codec::None,
        Some("gzip") => Codec::Gzip,
        Some("snappy") => Codec::Snappy,
        Some("zstd") => Codec::Zstd,
        Some(_) => return Err(settings.invalid(key, "must be none, gzip, snappy, lz4 or zstd")),
    };
    // A level of -1 stands for the codec's default.
    let level = settings
        .number::<i32>("compression.level")?
        .and_then(|level| level.try_into().ok());
    Ok(Compression { codec, level })
}

fn partitioner(settings: &RevealedSettings) -> Result<Partitioner> {
    let key = "partitioner";
    let name = settings.word(key).unwrap_or("murmur2_random".into());
    let hash = match name.trim_end_matches("_random") {
        "murmur2" => KeyHash::Murmur2,
        "consistent" => KeyHash::Crc32,
        "fnv1a" => KeyHash::Fnv1a,
        _ => return Err(settings.invalid(key, "must hash the key, or a row's changes would lose their order")),
    };
    Ok(Partitioner {
        hash,
        hashes_missing_keys: !name.ends_with("_random"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brokers_are_read_in_each_form_that_librdkafka_takes() {
        let read = |text| addresses(text).map(|all| Vec::from_iter(all.iter().map(ToString::to_string)).join(" "));
        let text = "a:1, b SASL_SSL://c:3/,[::1]:4,[::2],::3,";
        assert_eq!(read(text).unwrap(), "a:1 b:9092 c:3 [::1]:4 [::2]:9092 [::3]:9092");
        for text in ["a:port", "a:70000", ":1", " , "] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
