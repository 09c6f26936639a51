//! A catalog's credentials hold for one folder in S3, and they expire.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use object_store::aws::AwsCredential;
use object_store::{CredentialProvider, ObjectStore};
use parking_lot::Mutex;
use tailrace_change::Result;
use tokio::sync::OnceCell;

const RENEW_BEFORE: Duration = Duration::from_secs(300);
/// Credentials that do not say when they expire are renewed after this time.
const PRESUMED_LIFE: Duration = Duration::from_secs(600);

pub struct VendedCredentials {
    pub key_id: String,
    pub secret: String,
    pub token: Option<String>,
    pub expires: Option<SystemTime>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

#[async_trait]
pub trait CredentialSource: Send + Sync {
    async fn renew(&self) -> Result<VendedCredentials>;
}

/// Grants are found by bucket and folder.
#[derive(Default)]
pub struct Grants(Mutex<HashMap<String, Arc<Grant>>>);

pub struct Grant {
    pub credentials: Arc<RenewingCredentials>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub store: OnceCell<Arc<dyn ObjectStore>>,
}

pub struct RenewingCredentials {
    keys: Mutex<Keys>,
    renewal: Box<dyn CredentialSource>,
}

#[derive(Clone)]
struct Keys {
    credential: Arc<AwsCredential>,
    due: SystemTime,
    expires: Option<SystemTime>,
}

impl From<VendedCredentials> for Keys {
    fn from(
        VendedCredentials {
            key_id,
            secret,
            token,
            expires,
            ..
        }: VendedCredentials,
    ) -> Self {
        let now = SystemTime::now();
        let due = expires.map_or(now + PRESUMED_LIFE, |expires| {
            let life = expires.duration_since(now).unwrap_or_default();
            expires - RENEW_BEFORE.min(life / 2)
        });
        Self {
            credential: Arc::new(AwsCredential {
                key_id,
                secret_key: secret,
                token,
            }),
            due,
            expires,
        }
    }
}

impl Grants {
    pub fn insert(&self, bucket: &str, folder: &str, access: VendedCredentials, renewal: Box<dyn CredentialSource>) {
        let mut grants = self.0.lock();
        let place = format!("{bucket}/{folder}").trim_end_matches('/').to_owned();
        let endpoint = access.endpoint.clone();
        let region = access.region.clone();
        match grants
            .get(&place)
            .filter(|known| known.endpoint == endpoint && known.region == region)
        {
            Some(known) => *known.credentials.keys.lock() = access.into(),
            None => {
                let credentials = Arc::new(RenewingCredentials {
                    keys: Mutex::new(access.into()),
                    renewal,
                });
                grants.insert(
                    place,
                    Arc::new(Grant {
                        credentials,
                        endpoint,
                        region,
                        store: OnceCell::new(),
                    }),
                );
            }
        }
    }

    /// This method returns the grant of the innermost folder.
    pub fn covering(&self, bucket: &str, path: &str) -> Option<Arc<Grant>> {
        let grants = self.0.lock();
        let place = format!("{bucket}/{path}");
        let mut folders = std::iter::successors(Some(&*place), |&place| Some(place.rsplit_once('/')?.0));
        folders.find_map(|folder| grants.get(folder).cloned())
    }
}

impl std::fmt::Debug for RenewingCredentials {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("vended credentials")
    }
}

#[async_trait]
impl CredentialProvider for RenewingCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys = self.keys.lock().clone();
        if SystemTime::now() < keys.due {
            return Ok(keys.credential);
        }
        match self.renewal.renew().await.map(Keys::from) {
            Ok(renewed) => {
                *self.keys.lock() = renewed.clone();
                Ok(renewed.credential)
            }
            Err(_) if keys.expires.is_none_or(|expires| SystemTime::now() < expires) => Ok(keys.credential),
            Err(error) => Err(object_store::Error::Generic {
                store: "S3",
                source: error.into(),
            }),
        }
    }
}
