//! A catalog may give out credentials for S3 with each table.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use serde_json::Value;
use tailrace_change::{Result, TableName};

use super::client::{Client, refused, table_path};
use crate::catalog::LoadedTable;
use crate::store::{CredentialSource, Store, VendedCredentials};

/// From now on the store uses what the answer holds for the table's folders.
pub fn grant(client: &Arc<Client>, store: &Store, table: &LoadedTable, answer: &Value) {
    // A prefix may be as short as "s3" though its credentials serve this table alone, so they get only its folders.
    let home = table.metadata.location().trim_end_matches('/');
    let within = listed(answer)
        .map(|(prefix, _)| prefix)
        .filter(|prefix| prefix.starts_with(&format!("{home}/")));
    let mut folders = vec![home.to_owned(), table.folder("data"), table.folder("metadata")];
    folders.extend(within.map(|prefix| prefix.trim_end_matches('/').to_owned()));
    for folder in folders {
        if let Some(access) = access_to(&folder, answer) {
            let renewal = Renewer {
                client: client.clone(),
                table: table.name.clone(),
                folder: folder.clone(),
            };
            store.grant(&folder, access, Box::new(renewal));
        }
    }
}

fn listed(answer: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let entries = answer["storage-credentials"].as_array().into_iter().flatten();
    entries.filter_map(|entry| Some((entry["prefix"].as_str()?, &entry["config"])))
}

/// The entry with the longest matching prefix counts, and what it lacks comes from the table's `config`.
fn access_to(folder: &str, answer: &Value) -> Option<VendedCredentials> {
    let folder = format!("{folder}/");
    let general = &answer["config"];
    let longest = listed(answer)
        .filter(|(prefix, _)| folder.starts_with(prefix))
        .max_by_key(|(prefix, _)| prefix.len());
    let own = longest.map_or(general, |(_, config)| config);
    let text = |key: &str| own[key].as_str().map(String::from);
    let setting = |key: &str| text(key).or_else(|| general[key].as_str().map(String::from));
    let expires = text("s3.session-token-expires-at-ms").and_then(|millis| millis.parse().ok());
    Some(VendedCredentials {
        key_id: text("s3.access-key-id")?,
        secret: text("s3.secret-access-key")?,
        token: text("s3.session-token"),
        expires: expires.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis))),
        endpoint: setting("s3.endpoint"),
        region: setting("client.region").or_else(|| setting("s3.region")),
    })
}

struct Renewer {
    client: Arc<Client>,
    table: TableName,
    folder: String,
}

#[async_trait]
impl CredentialSource for Renewer {
    async fn renew(&self) -> Result<VendedCredentials> {
        let path = table_path(&self.table);
        let (_, answer) = self
            .client
            .get_with_credentials(&[&path[..], &["credentials"]].concat())
            .await?;
        if let Some(access) = access_to(&self.folder, &answer) {
            return Ok(access);
        }
        // An older catalog gives them only with the table.
        let (status, answer) = self.client.get_with_credentials(&path).await?;
        let doing = format!("renew the credentials for table {}", self.table);
        access_to(&self.folder, &answer).ok_or_else(|| refused(&doing, status, &answer))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_longest_matching_prefix_counts_and_the_table_s_config_is_the_last_resort() {
        let keys = |id: &str| json!({"s3.access-key-id": id, "s3.secret-access-key": "secret"});
        let entries = [
            ("s3://b/t/data/", "data"),
            ("s3://b", "bucket"),
            ("s3://b/t/database", "other"),
        ];
        let entries = entries.map(|(prefix, id)| json!({"prefix": prefix, "config": keys(id)}));
        let answer = json!({"storage-credentials": entries, "config": keys("general")});
        let chosen = ["s3://b/t/data", "s3://b/t", "s3://c/t"].map(|folder| access_to(folder, &answer).unwrap().key_id);
        assert_eq!(chosen, ["data", "bucket", "general"]);
        assert!(access_to("s3://b/t", &json!({"config": {}})).is_none());
    }
}
