//! JSON over HTTP, signed for AWS where asked.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_sigv4::http_request::{PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{Request, RequestBuilder, StatusCode};
use serde_json::Value;
use tailrace_aws::Aws;
use tailrace_change::{Error, Result, causes};

use crate::error::cannot;

pub struct Http {
    pub client: reqwest::Client,
    pub aws: Arc<Aws>,
}

impl Http {
    pub fn new(aws: Arc<Aws>) -> Result<Self> {
        let builder = reqwest::Client::builder().connect_timeout(Duration::from_secs(5));
        let client = builder.timeout(Duration::from_secs(30)).build().map_err(cannot("make an HTTP client"))?;
        Ok(Self { client, aws })
    }

    /// An answer that is not JSON comes as `null`.
    pub async fn send(&self, request: RequestBuilder, signed_for: Option<&str>) -> Result<(StatusCode, Value)> {
        let unreachable = |error: reqwest::Error| {
            let fix = "Check that the catalog is up and reachable at sink.catalog.uri.";
            Error::passing(format!("cannot reach the catalog: {}", causes(&error)), fix)
        };
        let mut request = request.build().map_err(unreachable)?;
        if let Some(service) = signed_for {
            self.sign(&mut request, service).await?;
        }
        let response = self.client.execute(request).await.map_err(unreachable)?;
        let status = response.status();
        Ok((status, serde_json::from_slice(&response.bytes().await.map_err(unreachable)?).unwrap_or_default()))
    }

    async fn sign(&self, request: &mut Request, service: &str) -> Result<()> {
        const DOING: &str = "sign a request";
        let (identity, region) = (self.aws.credentials().await?.into(), self.aws.region().await?);
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let params = SigningParams::builder().identity(&identity).region(&region).name(service);
        let params = params.time(SystemTime::now()).settings(settings).build().map_err(cannot(DOING))?.into();
        let headers = request.headers().iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let body = SignableBody::Bytes(request.body().and_then(|body| body.as_bytes()).unwrap_or_default());
        let signable = SignableRequest::new(request.method().as_str(), request.url().as_str(), headers, body);
        let signed = signable.and_then(|signable| sign(signable, &params)).map_err(cannot(DOING))?;
        let mut carrier = http::Request::new(());
        signed.into_parts().0.apply_to_request_http1x(&mut carrier);
        request.headers_mut().extend(carrier.into_parts().0.headers);
        Ok(())
    }
}
