//! This module says which versions of each request the client speaks.

use std::time::Duration;

use kafka_protocol::messages::{self, ApiKey};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, VersionRange};

/// A broker tells the two protocols for transactions apart by the versions of `Produce` and `EndTxn`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransactionVersion {
    /// The client adds each partition to its transaction, and keeps one epoch. Writes outside transactions use this too.
    One,
    /// The broker adds the partitions, and each transaction has a new epoch (KIP-890).
    Two,
}

pub trait Api: Encodable + HeaderVersion + Sync {
    const KEY: ApiKey;
    type Response: Decodable + HeaderVersion + Send;

    fn versions(transactions: TransactionVersion) -> VersionRange;

    /// This method returns the request without what that version lacks, if it lacks any.
    fn downgraded(&self, _version: i16) -> Option<Self> {
        None
    }

    /// A broker that enforces a quota reads no further request for this long.
    fn throttle(_: &Self::Response) -> Duration {
        Duration::ZERO
    }
}

/// The two ranges are the versions for each [`TransactionVersion`].
macro_rules! api {
    ($key:ident: $request:ident => $response:ident, $one:expr, $two:expr $(, $throttle:ident)?) => {
        impl Api for messages::$request {
            const KEY: ApiKey = ApiKey::$key;
            type Response = messages::$response;

            fn versions(transactions: TransactionVersion) -> VersionRange {
                let (min, max) = match transactions {
                    TransactionVersion::One => $one.into_inner(),
                    TransactionVersion::Two => $two.into_inner(),
                };
                VersionRange { min, max }
            }

            $(fn throttle(response: &Self::Response) -> Duration {
                Duration::from_millis(response.$throttle.max(0) as u64)
            })?
        }
    };
}

api! { ApiVersions: ApiVersionsRequest => ApiVersionsResponse, 0..=3, 0..=3 }
api! { SaslHandshake: SaslHandshakeRequest => SaslHandshakeResponse, 1..=1, 1..=1 }
api! { SaslAuthenticate: SaslAuthenticateRequest => SaslAuthenticateResponse, 0..=2, 0..=2 }
api! { DescribeConfigs: DescribeConfigsRequest => DescribeConfigsResponse, 1..=4, 1..=4, throttle_time_ms }
api! { FindCoordinator: FindCoordinatorRequest => FindCoordinatorResponse, 1..=3, 1..=3, throttle_time_ms }
api! { InitProducerId: InitProducerIdRequest => InitProducerIdResponse, 0..=4, 0..=4, throttle_time_ms }
api! { AddPartitionsToTxn: AddPartitionsToTxnRequest => AddPartitionsToTxnResponse, 0..=3, 0..=3, throttle_time_ms }
api! { Produce: ProduceRequest => ProduceResponse, 3..=11, 12..=12, throttle_time_ms }
api! { EndTxn: EndTxnRequest => EndTxnResponse, 0..=4, 5..=5, throttle_time_ms }

impl Api for messages::MetadataRequest {
    const KEY: ApiKey = ApiKey::Metadata;
    type Response = messages::MetadataResponse;

    /// Before version 4, asking about a topic could create it.
    fn versions(_: TransactionVersion) -> VersionRange {
        VersionRange { min: 4, max: 12 }
    }

    fn downgraded(&self, version: i16) -> Option<Self> {
        (version < 8).then(|| self.clone().with_include_topic_authorized_operations(false))
    }

    fn throttle(response: &Self::Response) -> Duration {
        Duration::from_millis(response.throttle_time_ms.max(0) as u64)
    }
}
