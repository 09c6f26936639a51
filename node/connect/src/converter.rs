//! A converter turns a key or a value into bytes.

use std::collections::HashMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tailrace_avro::{Part, Registered, Registry, SchemaId};
use tailrace_change::{Error, ErrorKind, Result};

use crate::data::{Data, Schema};
use crate::text::java_string;

/// The cache is cleared at this size, since expanded payloads may have any number of schemas.
const MOST_CACHED: usize = 10_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    #[default]
    Json,
    Avro,
    String,
    Bytes,
}

pub struct Converter {
    part: Part,
    encoding: Encoding,
    has_schemas: bool,
    registry: Option<Arc<Registry>>,
    registered: HashMap<(String, Arc<Schema>), Arc<Registered>>,
}

#[derive(Serialize)]
struct WithSchema<'a> {
    schema: &'a Schema,
    payload: &'a Value,
}

impl Converter {
    pub fn new(part: Part, encoding: Encoding, has_schemas: bool, registry: Option<Arc<Registry>>) -> Self {
        Self {
            part,
            encoding,
            has_schemas,
            registry: registry.filter(|_| encoding == Encoding::Avro),
            registered: HashMap::new(),
        }
    }

    /// Only JSON can tell a null value from none.
    pub fn writes(&self, data: &Data) -> bool {
        self.encoding == Encoding::Json || !data.value.is_null()
    }

    /// This method returns the id of the schema that it has written by, if any.
    pub async fn write(&mut self, topic: &str, data: &Data, out: &mut Vec<u8>) -> Result<Option<SchemaId>> {
        let Data { schema, value } = data;
        let part = self.part.name();
        if let Some(registered) = self.schema_for(topic, schema).await? {
            out.extend_from_slice(&registered.prefix);
            tailrace_avro::json::encode(&registered.kind, value, out).map_err(tailrace_avro::json::misfit)?;
            return Ok(Some(registered.id));
        }
        // Writing to a vector cannot fail.
        match self.encoding {
            Encoding::String => out.extend(java_string(schema, value).bytes()),
            Encoding::Bytes => {
                let encoded = value.as_str().filter(|_| schema.kind == "bytes");
                let written = encoded.and_then(|text| base64_simd::STANDARD.decode_append(text, out).ok());
                let cause = format!(
                    "its {part} is a {}, and the encoding \"bytes\" takes only bytes",
                    schema.kind
                );
                written.ok_or_else(|| Error::new(ErrorKind::Config, cause, "Choose another encoding in [format]."))?;
            }
            _ if self.has_schemas => _ = serde_json::to_writer(out, &WithSchema { schema, payload: value }),
            _ => _ = serde_json::to_writer(out, value),
        }
        Ok(None)
    }

    async fn schema_for(&mut self, topic: &str, schema: &Arc<Schema>) -> Result<Option<Arc<Registered>>> {
        let Some(registry) = &self.registry else {
            return Ok(None);
        };
        let key = (topic.to_owned(), schema.clone());
        if let Some(known) = self.registered.get(&key) {
            return Ok(Some(known.clone()));
        }
        let registered = registry.resolve(topic, self.part, &json!(schema)).await?;
        if self.registered.len() > MOST_CACHED {
            self.registered.clear();
        }
        Ok(Some(self.registered.entry(key).or_insert(registered).clone()))
    }
}
