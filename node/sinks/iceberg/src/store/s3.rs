//! This module finds the address, the region and the credentials for a place in S3.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientOptions, CredentialProvider, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use tailrace_aws::{Aws, Service};
use tailrace_change::{Error, ErrorKind, Result};
use tokio::sync::OnceCell;

use super::failed;
use super::grants::Grants;
use crate::error::cannot;

/// The client follows no redirect, since that may turn a write into a read, whose success would count as the write's.
pub fn http_client() -> Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .http1_only()
        .no_gzip();
    let builder = builder
        .connect_timeout(Duration::from_secs(5))
        .timeout(Duration::from_secs(30));
    builder
        .user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")))
        .build()
        .map_err(cannot("make an HTTP client"))
}

pub struct S3 {
    aws: Arc<Aws>,
    endpoint: Option<String>,
    /// All buckets and credentials share its connections.
    client: OnceCell<reqwest::Client>,
    regions: Mutex<HashMap<String, String>>,
    /// These stores use the node's own credentials.
    buckets: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
    pub grants: Grants,
}

impl S3 {
    pub fn new(aws: Arc<Aws>, endpoint: Option<String>) -> Self {
        Self {
            aws,
            endpoint,
            client: OnceCell::new(),
            regions: Mutex::default(),
            buckets: Mutex::default(),
            grants: Grants::default(),
        }
    }

    pub async fn find(&self, bucket: &str, path: &str) -> Result<Arc<dyn ObjectStore>> {
        if let Some(grant) = self.grants.covering(bucket, path) {
            let connect = || {
                self.connect(
                    bucket,
                    grant.credentials.clone(),
                    grant.endpoint.clone(),
                    grant.region.clone(),
                )
            };
            return grant.store.get_or_try_init(connect).await.cloned();
        }
        if let Some(known) = self.buckets.lock().get(bucket) {
            return Ok(known.clone());
        }
        let store = self
            .connect(bucket, Arc::new(NodeCredentials(self.aws.clone())), None, None)
            .await?;
        self.buckets.lock().insert(bucket.to_owned(), store.clone());
        Ok(store)
    }

    /// A catalog may name the endpoint and the region.
    async fn connect(
        &self,
        bucket: &str,
        credentials: AwsCredentialProvider,
        endpoint: Option<String>,
        region: Option<String>,
    ) -> Result<Arc<dyn ObjectStore>> {
        let client = self.client.get_or_try_init(|| async { http_client() }).await?;
        let endpoint = self.endpoint.clone().or(endpoint);
        let endpoint_in = async |region: &str| match &endpoint {
            Some(endpoint) => endpoint.trim_end_matches('/').to_owned(),
            None => self.aws.endpoint(Service::S3, region).await,
        };
        let presumed = match region.filter(|region| is_region(region)) {
            Some(region) => region,
            None => self.aws.region().await?,
        };
        let region = self
            .region_of(client, bucket, &endpoint_in(&presumed).await)
            .await?
            .unwrap_or(presumed);
        let builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_endpoint(endpoint_in(&region).await)
            .with_region(region)
            .with_allow_http(true)
            .with_http_connector(SharedConnector(client.clone()))
            .with_retry(RetryConfig {
                max_retries: 4,
                ..RetryConfig::default()
            })
            .with_credentials(credentials);
        Ok(Arc::new(builder.build().map_err(failed("use bucket", bucket))?))
    }

    /// S3 tells a bucket's region to anyone, in any region. Other stores may not.
    async fn region_of(&self, client: &reqwest::Client, bucket: &str, endpoint: &str) -> Result<Option<String>> {
        if let Some(known) = self.regions.lock().get(bucket) {
            return Ok(Some(known.clone()));
        }
        let response = client
            .head(format!("{endpoint}/{bucket}"))
            .send()
            .await
            .map_err(failed("reach bucket", bucket))?;
        let named = response
            .headers()
            .get("x-amz-bucket-region")
            .and_then(|region| region.to_str().ok());
        match (named.filter(|region| is_region(region)), response.status()) {
            (Some(region), _) => {
                self.regions.lock().insert(bucket.to_owned(), region.to_owned());
                Ok(Some(region.to_owned()))
            }
            (None, status) if matches!(status.as_u16(), 429 | 500 | 502..=504) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("cannot reach bucket {bucket}: {status}"),
                "Check that the store is up.",
            )),
            (None, _) => Ok(None),
        }
    }
}

/// A region becomes part of a host's name.
fn is_region(text: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || letter == '-')
}

#[derive(Debug)]
struct SharedConnector(reqwest::Client);

impl HttpConnector for SharedConnector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

#[derive(Debug)]
struct NodeCredentials(Arc<Aws>);

#[async_trait]
impl CredentialProvider for NodeCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let found = self.0.credentials().await;
        let found = found.map_err(|error| object_store::Error::Generic {
            store: "S3",
            source: error.into(),
        })?;
        Ok(Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(Into::into),
        }))
    }
}
