//! These tests copy a table `(id, body)`, while a partial update moves its last row behind the cursor.

use std::sync::Mutex;

use async_trait::async_trait;
use tailrace_change::{BeforeImage, Change, Column, DataType, Op, SourceInfo, TableSchema, Value};
use tailrace_connector::{BatchSender, MemoryPool, TaskContext, TaskSettings};
use tokio::sync::{Semaphore, watch};

use super::*;
use crate::filter::including;
use crate::{Chunk, ChunkSize, CopyState, KeyPart, KeyRange, RowIndex, TablePatterns, Window};

fn empty_batch() -> Batch {
    let column = |name: &str| Column {
        name: name.into(),
        kind: DataType::Year,
        nullable: false,
    };
    let mut batch = Batch::default();
    batch.add_table(&TableSchema::new(
        TableName::new("d", "t"),
        vec![column("id"), column("body")],
        vec![0],
    ));
    batch.add_origin(SourceInfo::default());
    batch
}

fn key(id: i64) -> Key {
    vec![KeyPart::Number(id.to_string())]
}

fn id(key: &Key) -> i64 {
    match &key[..] {
        [KeyPart::Number(digits)] => digits.parse().unwrap(),
        _ => i64::MIN,
    }
}

struct Reader {
    rows: Mutex<BTreeMap<i64, i64>>,
    reads_keys: bool,
}

impl Reader {
    fn select(&self, is_wanted: impl Fn(i64) -> bool, limit: usize) -> (Batch, Option<i64>) {
        let mut batch = empty_batch();
        let mut last = None;
        for (id, body) in self
            .rows
            .lock()
            .unwrap()
            .iter()
            .filter(|(id, _)| is_wanted(**id))
            .take(limit)
        {
            batch
                .changes
                .push(Change::new(Op::Read, 0, 0, batch.cells.len() as u32));
            batch.add_value(Value::Int(*id));
            batch.add_value(Value::Int(*body));
            last = Some(*id);
        }
        (batch, last)
    }
}

#[async_trait]
impl TableReader<Log> for Reader {
    type Connection = ();
    type Details = ();

    async fn connect(&self, _: &Log) -> Result<()> {
        Ok(())
    }

    async fn list_tables(&self, _: &mut (), _: &Log) -> Result<Vec<(TableName, u64)>> {
        Ok(vec![(TableName::new("d", "t"), 4)])
    }

    async fn describe(&self, _: &mut (), _: &TableName) -> Result<Option<Table<()>>> {
        Ok(Some(Table {
            schema: empty_batch().tables.remove(0),
            key_signature: "id".into(),
            details: (),
        }))
    }

    async fn wait_until_visible(&self, _: &mut (), _: &Log) -> Result<()> {
        Ok(())
    }

    async fn last_key(&self, _: &mut (), _: &Table<()>) -> Result<Option<Key>> {
        Ok(self.rows.lock().unwrap().keys().next_back().copied().map(key))
    }

    async fn read_chunk(
        &self,
        _: &mut (),
        _: &Table<()>,
        range: &KeyRange,
        size: ChunkSize,
        _: Option<&str>,
        _: &Log,
    ) -> Result<Chunk> {
        let (batch, last) = self.select(
            |it| id(&range.after) < it && (range.upto.is_empty() || it <= id(&range.upto)),
            size.rows,
        );
        Ok(Chunk {
            batch,
            next: last.map(key),
        })
    }

    async fn read_keys(&self, _: &mut (), _: &Table<()>, keys: &[Key], _: &Log) -> Result<Option<Batch>> {
        Ok(self
            .reads_keys
            .then(|| self.select(|it| keys.contains(&key(it)), usize::MAX).0))
    }

    /// Row 4 becomes row 0 just after the first chunk was read.
    async fn log_end(&self, _: &mut ()) -> Result<LogOffset> {
        let mut rows = self.rows.lock().unwrap();
        if let Some(body) = rows.remove(&4) {
            rows.insert(0, body);
        }
        Ok(LogOffset(1))
    }
}

struct Log {
    sender: BatchSender,
    state: CopyState,
    window: Window,
    offset: u64,
    /// The copy has sent the rows with these ids, in this order.
    copied: Vec<i64>,
}

impl Log {
    fn new() -> Self {
        let task = TaskContext {
            task_settings: watch::channel(TaskSettings::default()).1,
            requirements: Arc::default(),
            cluster: String::new(),
            is_owner: true,
            is_transient: false,
            follows_cascades: false,
            schema_provider: None,
            progress: Arc::default(),
            memory: MemoryPool::new(1 << 20).share(),
            throttles: Default::default(),
            connecting: Arc::new(Semaphore::new(1)),
            spill_dir: std::env::temp_dir(),
        };
        let mut state = CopyState::default();
        state.select(including(&["d.*"]), false);
        state.copy_all(including(&["d.*"]), false);
        let sender = BatchSender::new(Arc::new(task)).0;
        Self {
            sender,
            state,
            window: Window::default(),
            offset: 0,
            copied: Vec::new(),
        }
    }
}

impl RowIndex for Log {}

impl ChangeLog for Log {
    type Filter = TablePatterns;

    fn sender(&self) -> &BatchSender {
        &self.sender
    }

    fn state(&self) -> &CopyState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut CopyState {
        &mut self.state
    }

    fn window(&mut self) -> &mut Window {
        &mut self.window
    }

    fn offset(&self) -> LogOffset {
        self.offset.into()
    }

    fn rank(&self) -> u64 {
        self.offset
    }

    async fn advance(&mut self, _: Option<Instant>) -> Result<()> {
        assert_eq!(self.offset, 0, "the copy waits though it has work");
        let mut batch = empty_batch();
        let update = Change::new(Op::Update, 0, 0, 0);
        batch.changes.push(Change {
            before: BeforeImage::KeyOnly,
            is_partial: true,
            ..update
        });
        for value in [Value::Int(4), Value::Unchanged, Value::Int(0), Value::Unchanged] {
            batch.add_value(value);
        }
        self.window.record_changes(&mut self.state, &batch, 0);
        self.offset = 1;
        Ok(())
    }

    async fn send(&mut self, batch: Batch) -> Result<()> {
        for change in &batch.changes {
            let Value::Int(id) = batch.after(change).unwrap().get(0) else {
                panic!("a key is no number")
            };
            self.copied.push(id);
        }
        Ok(())
    }
}

async fn copy(reads_keys: bool) -> Vec<i64> {
    let reader = Reader {
        rows: Mutex::new(BTreeMap::from([(1, 10), (2, 20), (3, 30), (4, 40)])),
        reads_keys,
    };
    let options = CopyOptions {
        connections: NonZeroU8::MIN,
        chunk_rows: NonZeroU32::new(2).unwrap(),
    };
    let mut copier = Copier::new(reader, options);
    let mut log = Log::new();
    for _ in 0..20 {
        copier.step(&mut log).await.unwrap();
        if !log.state.is_active() {
            return log.copied;
        }
    }
    panic!("the copy does not end");
}

#[tokio::test]
async fn a_row_that_a_partial_update_moves_behind_the_cursor_is_read_by_its_key() {
    assert_eq!(copy(true).await, [1, 2, 3, 0]);
}

#[tokio::test]
async fn a_source_that_cannot_read_keys_has_the_table_read_again() {
    assert_eq!(copy(false).await, [1, 2, 3, 0, 1, 2, 3]);
}
