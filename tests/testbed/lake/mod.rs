//! Iceberg warehouses, and readers of them that are not ours.

mod audit;
mod proxy;
mod servers;
mod source;

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

pub use audit::LakeAudit;
use parking_lot::Mutex;
pub use proxy::{Lie, LyingProxy};
use serde_json::{Value, json};
pub(crate) use servers::listening;
pub use servers::{Gate, Glue, Seaweed};
pub use source::source_rows;

use crate::machine::{self, Jvm};
use crate::mysql::MySql;
use crate::pipeline::Pipeline;
use crate::wait;

/// Each value is text, or an object for a struct.
pub type Row = serde_json::Map<String, Value>;

#[derive(Clone)]
pub struct Lake {
    pub warehouse: String,
    /// pyiceberg needs these settings to reach the catalog. A folder has none.
    catalog: Option<Value>,
    settings: Vec<(&'static str, &'static str, String)>,
}

pub struct LakeTable {
    lake: Lake,
    database: String,
    name: String,
}

fn script(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("testbed/lake")
        .join(name)
}

fn python(program: &str) -> Command {
    let mut command = Command::new(machine::service("lake").join("venv/bin").join(program));
    command.envs(machine::AWS_ENVIRONMENT);
    command
}

impl Lake {
    pub fn folder() -> Self {
        Self {
            warehouse: machine::scratch("lake").display().to_string(),
            catalog: None,
            settings: Vec::new(),
        }
    }

    /// This method sends a pipeline here, with commits that are frequent enough for a test.
    pub fn take(&self, pipeline: Pipeline, mode: &str) -> Pipeline {
        let pipeline = pipeline
            .set("sink", "type", "iceberg")
            .set("sink", "warehouse", &*self.warehouse);
        let pipeline = pipeline
            .set("sink", "mode", mode)
            .set("sink", "commit_interval", "500ms");
        self.settings
            .iter()
            .fold(pipeline, |it, (section, key, value)| it.set(section, key, &**value))
    }

    pub fn table(&self, database: &str, name: &str) -> LakeTable {
        LakeTable {
            lake: self.clone(),
            database: database.into(),
            name: name.into(),
        }
    }
}

impl LakeTable {
    pub fn folder(&self) -> PathBuf {
        PathBuf::from(&self.lake.warehouse)
            .join(&self.database)
            .join(&self.name)
    }

    fn ask(&self, mut request: Value) -> Result<Value, String> {
        static READERS: LazyLock<Mutex<Child>> = LazyLock::new(|| {
            let mut command = python("python");
            Mutex::new(
                command
                    .arg(script("readers.py"))
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .spawn()
                    .unwrap(),
            )
        });
        (request["name"], request["folder"]) = (json!([self.database, self.name]), json!(self.folder()));
        if let Some(catalog) = &self.lake.catalog {
            request["catalog"] = catalog.clone();
        }
        let (mut readers, mut line) = (READERS.lock(), String::new());
        writeln!(readers.stdin.as_mut().unwrap(), "{request}").unwrap();
        BufReader::new(readers.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let mut answer: Value = serde_json::from_str(&line).expect("the readers answer");
        answer["error"]
            .as_str()
            .map(String::from)
            .map_or_else(|| Ok(answer["answer"].take()), Err)
    }

    /// By pyiceberg, which prunes files by their statistics and partitions.
    pub fn scan(&self, filter: &str) -> Result<Vec<Row>, String> {
        self.ask(json!({"do": "pyiceberg", "filter": filter}))
            .map(|rows| serde_json::from_value(rows).unwrap())
    }

    /// DuckDB runs the query with the table as `t`. The result also says how many seconds it took.
    pub fn timed_query(&self, sql: &str) -> Result<(Vec<Row>, f64), String> {
        let mut answer = self.ask(json!({"do": "sql", "query": sql}))?;
        Ok((
            serde_json::from_value(answer["rows"].take()).unwrap(),
            answer["seconds"].as_f64().unwrap(),
        ))
    }

    pub fn query(&self, sql: &str) -> Result<Vec<Row>, String> {
        self.timed_query(sql).map(|(rows, _)| rows)
    }

    /// This method waits until a query gives these rows, each written as its values with a space between them.
    #[track_caller]
    pub fn wait_for(&self, sql: &str, expected: &[&str]) {
        wait::eventually(&format!("`{sql}` gives {expected:?}"), || {
            let text = |row: &Row| {
                row.values()
                    .map(|it| it.as_str().unwrap_or("NULL"))
                    .collect::<Vec<_>>()
                    .join(" ")
            };
            let rows: Vec<_> = self.query(sql)?.iter().map(text).collect();
            if rows == expected {
                Ok(())
            } else {
                Err(format!("{rows:?}"))
            }
        });
    }

    /// Iceberg's Java library reads these columns. The rows are sorted.
    pub fn read_in_java(&self, columns: &[&str]) -> Vec<Vec<String>> {
        let mut command = machine::java("iceberg-java", Jvm::QuickStart);
        let jars = ["iceberg-java", "kafka"].map(|name| machine::service(name).join("lib/*").display().to_string());
        let output = command
            .args(["-cp", &jars.join(":")])
            .arg(script("ReadTable.java"))
            .arg(self.folder())
            .args(columns);
        let output = output.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let lines = str::from_utf8(&output.stdout).unwrap().lines();
        let mut rows: Vec<Vec<_>> = lines.map(|line| line.split('\t').map(String::from).collect()).collect();
        rows.sort();
        rows
    }

    #[track_caller]
    pub fn metadata(&self) -> Value {
        wait::eventually("the table's metadata is read", || self.ask(json!({"do": "metadata"})))
    }

    /// This function returns how many rows died while their file was compacted, and so were deleted by the commit that
    /// added them.
    pub fn dead_in_compacted_files(&self) -> Result<u64, String> {
        self.ask(json!({"do": "dead_in_compacted_files"}))
            .map(|count| count.as_u64().unwrap())
    }

    /// Each snapshot's summary, oldest first.
    pub fn summaries(&self) -> Vec<Value> {
        let mut snapshots = self.metadata()["snapshots"].as_array().cloned().unwrap_or_default();
        snapshots.sort_by_key(|snapshot| snapshot["sequence-number"].as_i64());
        snapshots
            .iter_mut()
            .map(|snapshot| snapshot["summary"].take())
            .collect()
    }

    /// The current schema's fields, as in "2 price: decimal(9, 2)".
    pub fn fields(&self) -> Vec<String> {
        let schema = self.schema();
        let describe = |it: &Value| {
            format!(
                "{} {}: {}",
                it["id"],
                it["name"].as_str().unwrap(),
                it["type"].as_str().unwrap_or("struct")
            )
        };
        schema["fields"].as_array().unwrap().iter().map(describe).collect()
    }

    /// This method waits until the fields other than Tailrace's are these, each written as in "price: decimal(9, 2)".
    #[track_caller]
    pub fn wait_for_columns(&self, expected: &[&str]) {
        wait::eventually(&format!("table {} has the columns {expected:?}", self.name), || {
            let fields = self.fields();
            let named = fields.iter().filter_map(|field| Some(field.split_once(' ')?.1));
            let columns: Vec<_> = named.filter(|field| !field.starts_with('_')).collect();
            if columns == expected {
                Ok(())
            } else {
                Err(format!("{columns:?}"))
            }
        });
    }

    /// This method commits an edit of a folder's table metadata, as another engine would. Tailrace must not be changing
    /// the table.
    pub fn edit_metadata(&self, edit: impl FnOnce(&mut Value)) {
        let folder = self.folder().join("metadata");
        let hint = folder.join("version-hint.text");
        let version: u64 = std::fs::read_to_string(&hint).unwrap().trim().parse().unwrap();
        let file = |version: u64| folder.join(format!("v{version}.metadata.json"));
        let mut metadata = serde_json::from_slice(&std::fs::read(file(version)).unwrap()).unwrap();
        edit(&mut metadata);
        let draft = folder.join("draft");
        std::fs::write(&draft, metadata.to_string()).unwrap();
        std::fs::rename(draft, file(version + 1)).unwrap();
        std::fs::write(hint, (version + 1).to_string()).unwrap();
    }

    pub fn schema(&self) -> Value {
        let metadata = self.metadata();
        let mut schemas = metadata["schemas"].as_array().unwrap().iter();
        let mut schema = schemas
            .find(|schema| schema["schema-id"] == metadata["current-schema-id"])
            .unwrap()
            .clone();
        // These ids are a set, which each write of the metadata may put in another order.
        if let Some(Value::Array(ids)) = schema.get_mut("identifier-field-ids") {
            ids.sort_by_key(Value::as_i64);
        }
        schema
    }

    /// This method drops the table, as its owner might. A folder's table goes in one step.
    pub fn drop_table(&self) {
        match self.lake.catalog {
            Some(_) => self.change("catalog.drop_table(name)").unwrap(),
            None => std::fs::rename(self.folder(), machine::scratch("dropped").join("table")).unwrap(),
        }
    }

    /// This method runs Python as another writer, through the catalog.
    pub fn change(&self, code: &str) -> Result<(), String> {
        self.ask(json!({"do": "script", "code": code})).map(drop)
    }

    /// This method waits until each reader that can reach the table returns exactly what the shards' table of its name
    /// holds.
    #[track_caller]
    pub fn wait_until_mirrors(&self, shards: &[&MySql]) {
        let expected = source_rows(shards, &self.database, &self.name);
        wait::eventually(&format!("table {} equals its source", self.name), || {
            source::compare(&expected, self.scan("true")?).map_err(|it| format!("pyiceberg: {it}"))?;
            self.lake
                .catalog
                .as_ref()
                .map_or_else(|| self.equals(&expected, "SELECT * FROM t"), |_| Ok(()))
        });
    }

    pub fn equals(&self, expected: &[Row], sql: &str) -> Result<(), String> {
        source::compare(expected, self.query(sql)?).map_err(|it| format!("DuckDB: {it}"))
    }
}
