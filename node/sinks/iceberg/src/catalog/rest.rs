//! Iceberg's REST catalog protocol.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};
use tailrace_change::{Error, Result, Secret, TableName};
use tokio::sync::{Mutex, OnceCell};

use super::http::Http;
use super::{Catalog, Loaded, NewTable};
use crate::config::CatalogConfig;
use crate::error::cannot;

pub struct Rest {
    config: CatalogConfig,
    warehouse: String,
    http: Http,
    /// With the prefix that the server asks for.
    base: OnceCell<Url>,
    /// With when to get another.
    oauth2_token: Mutex<Option<(String, Instant)>>,
}

fn refused(doing: &str, status: StatusCode, answer: &Value) -> Error {
    let said = [&answer["error"]["message"], &answer["error"], &answer["message"]].into_iter().find_map(Value::as_str);
    let fix = match status.as_u16() {
        401 | 403 => "Check the token, client_secret or sigv4 in [sink.catalog], and what it is allowed.",
        _ => "Check sink.catalog.uri and sink.warehouse, and the catalog's own log.",
    };
    Error::passing(format!("the catalog would not {doing}: {status} {}", said.unwrap_or_default()), fix)
}

impl Rest {
    pub fn new(config: CatalogConfig, warehouse: String, http: Http) -> Self {
        Self { config, warehouse, http, base: OnceCell::new(), oauth2_token: Mutex::default() }
    }

    fn url(&self, path: &str) -> Result<Url> {
        let uri = self.config.uri.as_deref().unwrap_or_default().trim_end_matches('/');
        Url::parse(&format!("{uri}/v1/{path}")).map_err(cannot("use sink.catalog.uri"))
    }

    async fn token(&self) -> Result<Option<String>> {
        let reveal = |secret: &Option<Secret>, key| secret.as_ref().map(|it| it.reveal(&format!("sink.catalog.{key}")));
        let Some(secret) = reveal(&self.config.client_secret, "client_secret").transpose()? else {
            return reveal(&self.config.token, "token").transpose();
        };
        let mut cached = self.oauth2_token.lock().await;
        if let Some((token, _)) = cached.as_ref().filter(|(_, due)| Instant::now() < *due) {
            return Ok(Some(token.clone()));
        }
        let id = reveal(&self.config.client_id, "client_id").transpose()?.unwrap_or_default();
        let scope = self.config.scope.as_deref().unwrap_or("catalog");
        let form =
            [("grant_type", "client_credentials"), ("client_id", &id), ("client_secret", &secret), ("scope", scope)];
        let uri = self.config.oauth2_uri.clone().unwrap_or(self.url("oauth/tokens")?.into());
        let (status, answer) = self.http.send(self.http.client.post(uri).form(&form), None).await?;
        let token = answer["access_token"].as_str().ok_or_else(|| refused("give an OAuth2 token", status, &answer))?;
        let life = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(3600).min(86_400));
        Ok(Some(cached.insert((token.to_owned(), Instant::now() + life / 2)).0.clone()))
    }

    async fn send(&self, url: Url, body: Option<Value>) -> Result<(StatusCode, Value)> {
        let mut request = self.http.client.request(if body.is_some() { Method::POST } else { Method::GET }, url);
        if let Some(body) = body {
            request = request.json(&body);
        }
        if let Some(token) = self.token().await? {
            request = request.bearer_auth(token);
        }
        let answer = self.http.send(request, self.config.sigv4.as_deref()).await?;
        if matches!(answer.0.as_u16(), 401 | 419) {
            self.oauth2_token.lock().await.take();
        }
        Ok(answer)
    }

    async fn call(&self, path: &[&str], body: Option<Value>) -> Result<(StatusCode, Value)> {
        let discover = async || {
            let mut url = self.url("config")?;
            if !self.warehouse.is_empty() {
                url.query_pairs_mut().append_pair("warehouse", &self.warehouse);
            }
            let (status, answer) = self.send(url, None).await?;
            if !status.is_success() || !answer.is_object() {
                return Err(refused("give its configuration", status, &answer));
            }
            let prefix = answer["overrides"]["prefix"].as_str().or(self.config.prefix.as_deref());
            self.url(prefix.or(answer["defaults"]["prefix"].as_str()).unwrap_or_default())
        };
        let mut url = self.base.get_or_try_init(discover).await?.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        self.send(url, body).await
    }
}

#[async_trait]
impl Catalog for Rest {
    async fn load(&self, name: &TableName) -> Result<Option<Loaded>> {
        match self.call(&["namespaces", &name.database, "tables", &name.table], None).await? {
            // A bare 404 may be a proxy's, and a table that seems gone loses its pending files.
            (StatusCode::NOT_FOUND, answer)
                if answer["error"]["type"].as_str().is_some_and(|it| it.starts_with("NoSuch")) =>
            {
                Ok(None)
            }
            (StatusCode::OK, Value::Object(mut answer)) => {
                let metadata = answer.remove("metadata").unwrap_or_default();
                Loaded::parse(name, metadata, String::new(), Value::Null).map(Some)
            }
            (status, answer) => Err(refused(&format!("load table {name}"), status, &answer)),
        }
    }

    async fn create(&self, name: &TableName, mut table: NewTable) -> Result<()> {
        let is_there = |status: StatusCode| status.is_success() || status == StatusCode::CONFLICT;
        if self.call(&["namespaces", &name.database], None).await?.0 == StatusCode::NOT_FOUND {
            let namespace = json!({"namespace": [name.database], "properties": {}});
            let (status, answer) = self.call(&["namespaces"], Some(namespace)).await?;
            if !is_there(status) {
                return Err(refused(&format!("create namespace {}", name.database), status, &answer));
            }
        }
        table.properties.insert("format-version".into(), "2".into());
        let spec = table.spec.bind(table.schema.clone()).map_err(cannot("partition the table"))?;
        let request =
            json!({"name": name.table, "schema": table.schema, "partition-spec": spec, "properties": table.properties});
        let (status, answer) = self.call(&["namespaces", &name.database, "tables"], Some(request)).await?;
        if is_there(status) { Ok(()) } else { Err(refused(&format!("create table {name}"), status, &answer)) }
    }

    async fn commit(&self, base: &Loaded, requires: Vec<TableRequirement>, updates: Vec<TableUpdate>) -> Result<bool> {
        let name = &base.name;
        let identifier = json!({"namespace": [name.database], "name": name.table});
        let request = json!({"identifier": identifier, "requirements": requires, "updates": updates});
        match self.call(&["namespaces", &name.database, "tables", &name.table], Some(request)).await? {
            (StatusCode::CONFLICT, _) => Ok(false),
            (status, _) if status.is_success() => Ok(true),
            (status, answer) => Err(refused(&format!("commit to table {name}"), status, &answer)),
        }
    }
}
