//! The plan for each table id. A map comes before every statement's rows, and is nearly always the same as the last.

use std::collections::HashMap;
use std::sync::Arc;

use tailrace_change::{COPY_AGAIN, Error, Result, TableName};

use crate::decode::{Dictionary, Malformed, Reader, RowPlan, TableMap, read_name};
use crate::selection::Selection;
use crate::server::Host;
use crate::sql::text_literal;

/// A server hands out new ids as tables leave its cache, so old ones are let go when this many have gathered.
const MOST_MAPS: usize = 10_000;

struct Entry {
    body: Vec<u8>,
    /// `None` if the table is not captured.
    plan: Option<Arc<RowPlan>>,
}

pub struct Maps {
    pub selection: Selection,
    host: Host,
    dictionary: Arc<Dictionary>,
    by_id: HashMap<u64, Entry>,
}

impl Maps {
    pub fn new(host: Host, dictionary: Arc<Dictionary>) -> Self {
        Self { selection: host.login.config.selection(), host, dictionary, by_id: HashMap::new() }
    }

    pub fn plan(&self, table_id: u64) -> Result<Option<&Arc<RowPlan>>, Malformed> {
        self.by_id.get(&table_id).map(|entry| entry.plan.as_ref()).ok_or(Malformed("no table map came before it"))
    }

    /// Only between transactions.
    pub fn trim(&mut self) {
        if self.by_id.len() > MOST_MAPS {
            self.by_id.clear();
        }
    }

    pub async fn note(&mut self, event: &[u8]) -> Result<()> {
        let unreadable = |Malformed(why)| {
            Error::lasting(format!("cannot read a table map: {why}"), format!("Report it, or {COPY_AGAIN}."))
        };
        let mut input = Reader(event);
        let (id, _flags) = (input.little(6).map_err(unreadable)?, input.take(2).map_err(unreadable)?);
        let body = input.0;
        if self.by_id.get(&id).is_some_and(|entry| entry.body == body) {
            return Ok(());
        }
        let name = read_name(&mut input).map_err(unreadable)?;
        let mut plan = None;
        if self.selection.contains(&name) {
            let compiled = async {
                let map = TableMap::parse(body, self.dictionary.flavor).map_err(unreadable)?;
                if map.is_sequence() { Ok(None) } else { self.compile(&name, &map).await.map(Arc::new).map(Some) }
            };
            plan = Box::pin(compiled).await.map_err(|error| error.about(format_args!("table {name}")))?;
        }
        self.by_id.insert(id, Entry { body: body.to_vec(), plan });
        Ok(())
    }

    async fn compile(&self, name: &TableName, map: &TableMap<'_>) -> Result<RowPlan> {
        if !map.has_names() {
            let fix = format!("Keep binlog_row_metadata at FULL, and {COPY_AGAIN}.");
            return Err(Error::lasting("its rows were logged without column names", fix));
        }
        let mut charsets = HashMap::new();
        for id in map.collations() {
            charsets.insert(id, self.dictionary.by_collation(&self.host, id).await?);
        }
        let mut data_types = HashMap::new();
        if map.may_hide_addresses() {
            let (database, table) = (text_literal(&name.database), text_literal(&name.table));
            let sql = format!(
                "SELECT COLUMN_NAME, DATA_TYPE FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = {database} AND TABLE_NAME = {table}"
            );
            data_types.extend(
                self.host.connect().await?.query_patiently::<(String, String)>("read its column types", &sql).await?,
            );
        }
        map.compile(&charsets, &data_types).map_err(|cause| {
            Error::lasting(
                cause,
                format!("Leave the table out, or rebuild it with ALTER TABLE ... FORCE and {COPY_AGAIN}."),
            )
        })
    }
}
